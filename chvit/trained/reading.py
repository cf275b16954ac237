"""How a model's training read its files, so that later ones are read alike."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self


def is_same_scale(one: float, other: float) -> bool:
    return 0.8 < one / other < 1.25


@dataclass(frozen=True)
class Reading:
    """The options of these names, then what training found. None means: not given, or not known."""

    channel_names: list[str] | None = None
    channel_axis: str | None = None
    stack: str | None = None
    nodata: str | None = None  # as text, since JSON has no NaN
    rgb: bool | None = None
    x_column: str | None = None
    y_column: str | None = None
    label: str | None = None
    rename: dict[str, str] | None = None
    coordinates: str | None = None
    blank_outside: bool | None = None
    clip: float | None = None
    as_stored: bool | None = None
    literal: bool | None = None
    path_column: str | None = None
    objects_column: str | None = None
    normalize_by: str | None = None

    selected: bool | None = None  # files may hold channels that the model does not have
    own_names: dict[str, int] | None = None  # the files' names that `channel_names` replaced, with their places
    levels: list[list[float]] | None = None  # of each channel: the lowest, median and highest of its images
    plates: dict[str, dict[str, dict[str, float]]] | None = None  # by `normalize_by`, as `chvit measure` gives them
    extent: float | None = None  # in metres, of every image or crop that was resized
    flat_fields: list[str] | None = None  # the channels that were divided by one
    cells: bool | None = None  # the rows were crops round a centre
    pixel_size: float | None = None  # in metres
    side: int | None = None  # of the images before they were resized, which a window of a map must cover

    @property
    def is_literal(self) -> bool:
        return bool(self.literal or self.as_stored)

    def with_options(self, config: object) -> Self:
        """What `config` gives under the same names comes first."""
        given = {spec.name: value for spec in fields(self) if (value := getattr(config, spec.name, None)) is not None}
        if "nodata" in given:
            given["nodata"] = str(given["nodata"])
        return replace(self, **given)

    def stored(self) -> dict[str, Any]:
        """As a model's file holds it."""
        return {name: value for name, value in asdict(self).items() if value is not None}
