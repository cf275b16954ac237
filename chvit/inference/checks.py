"""The one check that holds a manifest to what a run's model was trained on."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from chvit.data import statistics
from chvit.errors import InputError
from chvit.inference.normalising import Sample
from chvit.inference.reader import Item, Reader
from chvit.names import fold
from chvit.trained.inputs import Framing
from chvit.trained.model import TrainedModel
from chvit.trained.reading import is_same_scale

_ROWS = 32
_LARGEST_CUT_CROP = 1.5  # of the model's own crop
_UNKNOWN_SPREAD = 8  # of the levels of a model that has not recorded them
_WAY_OUT = "--no-check-input takes the images as they are"

Levels = dict[int, list[float]]  # by channel


class InputCheck:
    """`start` looks at a few rows of each plate. The reader then shows it every row, for what those could not tell.

    `keeps_range` says that pixels will be normalised by the statistics of training.
    """

    def __init__(self, model: TrainedModel, reader: Reader, framing: Framing, keeps_range: bool) -> None:
        self._model, self._reader, self._framing = model, reader, framing
        self._keeps_range = keeps_range and reader.blank == bool(model.reading.blank_outside)
        self._in_range: set[frozenset[np.dtype]] = set()  # the number types that have passed

    def start(self, rows: range | None) -> None:
        self._check_flat_fields()
        found: dict[tuple[str, frozenset[np.dtype]], Levels] = defaultdict(lambda: defaultdict(list))
        if self._keeps_range:  # A bad row is left to the pass that follows.
            by = None if self._reader.manifest.locate("plate") is None else "plate"
            sample = Sample(self._reader.apart(), self._framing, by, _ROWS, rows)
            for plate in sample.groups:
                for item in sample.items(plate):
                    for channel, level in self._levels(item):
                        found[plate, _types(item)][channel].append(level)
        for (plate, types), levels in found.items():
            where = f"{f'plate {plate} of ' if plate else ''}{self._reader.manifest.path}"
            self._check_range(levels, types, where)
        self._reader.check = self

    def __call__(self, item: Item) -> None:
        self._check_scale(item)
        if self._keeps_range and (types := _types(item)) not in self._in_range:
            self._check_range({channel: [level] for channel, level in self._levels(item)}, types, "this row")

    def _levels(self, item: Item) -> Iterator[tuple[int, float]]:
        return statistics.levels(item.window if item.row.centre else item.window.whole())

    def _check_flat_fields(self) -> None:
        manifest = self._reader.manifest
        then, now = ({*map(fold, own or ())} for own in (self._model.reading.flat_fields, manifest.files.flat_fields))
        for name in self._reader.wanted or manifest.channels:
            if fold(name) in then ^ now:
                raise InputError(
                    f"{manifest.path} has {'a' if fold(name) in now else 'no'} flat field for {name}, unlike the "
                    f"model's training. If the images of both are corrected alike in the end, {_WAY_OUT}"
                )

    def _check_scale(self, item: Item) -> None:
        """What the reader could not bring to the scale of training by itself."""
        trained, config, size, side = self._model.reading, self._reader.config, item.info.pixel_size, item.window.side
        if config.crop_size is not None or (item.row.centre and not self._model.segments):
            return
        crop = self._framing.crop_size or self._model.framing.img_size
        is_resized = self._framing.fit in ("pad", "resize") and not item.row.centre
        if trained.cells and is_resized and not getattr(config, "fit", None) and side > _LARGEST_CUT_CROP * crop:
            raise InputError(
                f"the model was trained on crops of {crop} px, and this row has no centre, so it would get an image of "
                f"{side} px. Name the centres with --x-column and --y-column, or average over it with --fit tiles"
            )
        if size and is_resized and trained.extent and not is_same_scale(size * side, trained.extent):
            raise InputError(
                f"its image is {_length(size * side)} wide, and those of training were {_length(trained.extent)}, so "
                f"resizing it gives another scale. Pass --fit tiles --crop-size {round(trained.extent / size)}, or "
                f"crop it; {_WAY_OUT}"
            )
        if size and not is_resized and trained.pixel_size and not is_same_scale(size, trained.pixel_size):
            raise InputError(
                f"its pixels are {_length(size)} wide, and those of training {_length(trained.pixel_size)}, so the "
                f"model would see another scale. Resample the images; {_WAY_OUT}"
            )

    def _check_range(self, levels: Levels, types: frozenset[np.dtype], where: str) -> None:
        """A stain may be absent, so dim channels pass while as many others are as usual, unless depths are mixed."""
        brighter, dimmer = {}, {}
        for channel, own in levels.items():
            level, (lowest, usual, highest) = float(np.median(own)), self._trained_levels(channel)
            if usual and level > max(highest, usual * statistics.OTHER_RANGE):
                brighter[channel] = level / usual
            elif level < min(lowest, usual / statistics.OTHER_RANGE):
                dimmer[channel] = level / usual
        if brighter or 2 * len(dimmer) > len(levels) or (dimmer and np.dtype(np.uint8) in types and len(types) > 1):
            channel, gain = next(iter((brighter or dimmer).items()))
            raise InputError(
                f"in {self._model.channel_names[channel]}, the {' and '.join(sorted(map(str, types)))} images of "
                f"{where} are {gain:.3g} times as bright as those of training, and outside their range. If the "
                f"specimens really differ so, {_WAY_OUT}. For another bit depth or exposure, pass --normalize-by "
                "with the column of the plate or batch, or --statistics with a file of `chvit measure`"
            )
        self._in_range.add(types)

    def _trained_levels(self, channel: int) -> Sequence[float]:
        if self._model.reading.levels:
            return self._model.reading.levels[channel]
        pooled = math.hypot(self._model.statistics.mean[channel], self._model.statistics.std[channel])
        return pooled / _UNKNOWN_SPREAD, pooled, pooled * _UNKNOWN_SPREAD


def _types(item: Item) -> frozenset[np.dtype]:
    return frozenset(plane.dtype for _, plane, _ in item.window.planes)


def _length(metres: float) -> str:
    return f"{metres:.3g} m" if metres >= 1e-3 else f"{metres * 1e6:.3g} µm"
