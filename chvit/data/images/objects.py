"""Label images of numbered cells."""

from typing import Any, NamedTuple

import numpy as np

from chvit.data.images.axes import ReadOptions
from chvit.data.images.opened import Source
from chvit.data.images.reading import read_image
from chvit.data.images.values import NO_LABEL
from chvit.errors import InputError

_LINES = 256  # of a label image, at a time


class Cell(NamedTuple):
    """An object of the label image `source`. Without a number, it is the one under the row's centre."""

    source: Source
    number: int | None


def find_objects(source: Source) -> tuple[list[tuple[int, float, float]], tuple[int, ...]]:
    """Each number above 0, in rising order, with the x and y of its centroid; and the image's height and width."""
    labels, parts = read_image(source, ReadOptions(once=True))[1][0], []
    for top in range(0, labels.shape[0], _LINES):
        strip = labels[top : top + _LINES, :]
        rows, columns = np.nonzero((strip != 0) & (strip != NO_LABEL))
        parts.append(_totals(strip[rows, columns], np.ones(len(rows)), columns, rows + top))
    numbers, areas, xs, ys = _totals(*map(np.concatenate, zip(*parts, strict=True)))
    if len(numbers) and numbers[0] < 0:
        raise InputError(f"{source} has the value {numbers[0]}; cells are numbered from 1, on a background of 0")
    return list(zip(numbers.tolist(), (xs / areas).tolist(), (ys / areas).tolist(), strict=True)), labels.shape


def _totals(numbers: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    distinct, places = np.unique(numbers, return_inverse=True)
    return [distinct.astype(np.int64), *(np.bincount(places, own, len(distinct)) for own in values)]


def number_at(labels: Any, centre: tuple[float, float], source: object) -> int:
    x, y = (min(int(at + 0.5), length - 1) for at, length in zip(centre, labels.shape[::-1], strict=True))
    if (number := int(labels[y : y + 1, x : x + 1][0, 0])) <= 0:
        raise InputError(f"{source} has no cell at x={centre[0]:g}, y={centre[1]:g}; add a column `ObjectNumber`")
    return number
