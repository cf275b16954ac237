"""What a run measures of its pixels: their statistics, in all or by plate, their brightness and their scale."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from chvit.data import statistics
from chvit.data.dataset import ImageSet
from chvit.data.splits import TRAIN
from chvit.data.tables.manifest import Manifest
from chvit.data.windows import Window
from chvit.errors import InputError
from chvit.trained.inputs import Framing, PixelStatistics
from chvit.trained.reading import is_same_scale

_ROWS_PER_PLATE, _ROWS_FOR_LEVELS = 512, 256


def _sample(
    images: ImageSet, rows: np.ndarray, framing: Framing, most: int
) -> tuple[Callable[[], Iterator[Window]], int]:
    """Up to `most` of the rows for each channel, and their count: crops where they have centres, else whole images."""
    rows = np.random.default_rng(0).permutation(rows)
    has = images.available(rows)
    keep = np.zeros_like(has)
    for channel in range(has.shape[1]):
        keep[np.flatnonzero(has[:, channel])[:most], channel] = True
    chosen = np.flatnonzero(keep.any(1))
    chosen = chosen[np.argsort(rows[chosen])]  # in the manifest's order, which is the cache's

    def windows() -> Iterator[Window]:
        for i in chosen:
            window = images.window(rows[i], framing, keep[i].tolist())
            yield window if images.has_centres else window.whole()

    return windows, len(chosen)


def of_training(images: ImageSet, framing: Framing, clip: float | None) -> PixelStatistics:
    sample = _sample(images, images.rows_of(TRAIN), framing, statistics.MAX_ROWS)
    return statistics.measure(*sample, images.channels, clip)


def by_plate(images: ImageSet, framing: Framing, clip: float | None) -> dict[str, PixelStatistics]:
    """Held-out rows count, as all rows of a new plate will."""
    assert images.plates is not None
    order = np.argsort(images.plates, kind="stable")
    members = zip(images.plate_names, np.split(order, np.cumsum(np.bincount(images.plates))[:-1]), strict=True)
    samples = ((plate, _sample(images, rows, framing, _ROWS_PER_PLATE)) for plate, rows in members)
    return {plate: statistics.measure(*sample, images.channels, clip) for plate, sample in samples}


def pixel_size(images: ImageSet) -> float | None:
    """That of all images, if they have one."""
    return images.pixel_sizes[0] if images.pixel_sizes and is_same_scale(*images.pixel_sizes) else None


def extent(images: ImageSet, framing: Framing) -> float | None:
    """`Reading.extent`."""
    sides, size = images.window_sides(framing), pixel_size(images)
    return size * min(sides) if size and is_same_scale(min(sides), max(sides)) else None


def check_one_scale(manifest: Manifest, images: ImageSet, framing: Framing) -> None:
    if images.pixel_sizes and not pixel_size(images) and (images.has_centres or framing.fit == "crop"):
        raise InputError(
            f"the pixels of some images in {manifest.path} are {images.pixel_sizes[1] / images.pixel_sizes[0]:.3g} "
            "times as wide as those of others, so their crops would differ in scale. Resample them, or pass --literal"
        )


def _levels(images: ImageSet, rows: np.ndarray, framing: Framing) -> dict[int, list[float]]:
    found = defaultdict(list)
    for window in _sample(images, rows, framing, _ROWS_FOR_LEVELS)[0]():
        for channel, level in statistics.levels(window):
            found[channel].append(level)
    return found


def levels(images: ImageSet, framing: Framing) -> list[list[float]]:
    """`Reading.levels`."""
    found = _levels(images, images.rows_of(TRAIN), framing)
    return [np.percentile(found[channel] or [0], [0, 50, 100]).tolist() for channel in range(len(images.channels))]


def check_one_range(manifest: Manifest, images: ImageSet, framing: Framing) -> None:
    """Refuse a channel that has another range in files of another number type."""
    kinds = list(images.kinds())
    usual: dict[int, list[tuple[float, str, int]]] = defaultdict(list)
    for types, rows in kinds if len(kinds) > 1 else ():
        for channel, own in _levels(images, rows, framing).items():
            usual[channel].append((float(np.median(own)), types, rows[0]))
    for channel, found in usual.items():
        (low, dim, one), (high, bright, other) = min(found), max(found)
        if high > statistics.OTHER_RANGE * low > 0:
            raise InputError(
                f"{manifest.path}: {images.channels[channel]} is {high / low:.3g} times as bright in its {bright} "
                f"images, such as row {manifest.number_of(other)}, as in its {dim} ones, such as row "
                f"{manifest.number_of(one)}. Even them out with --normalize-by COLUMN or --normalize image, or pass "
                "--literal"
            )
