"""Label images of numbered cells."""

from typing import Any, NamedTuple

import numpy as np

from chvit.data.images.axes import ReadOptions
from chvit.data.images.opened import Source
from chvit.data.images.reading import once, read_image
from chvit.errors import InputError
from chvit.trained.inputs import NO_LABEL

_LINES = 256  # of a label image, at a time
_REACH = 256  # how far from its centre a cell is looked for


class Cell(NamedTuple):
    """An object of the label image `source`. Where the table gives its centre, `number_at` has the last word."""

    source: Source
    options: ReadOptions
    number: int | None = None


def find_objects(cell: Cell) -> tuple[list[tuple[int, float, float]], tuple[int, ...]]:
    """Each number above 0, in rising order, with the x and y of its centroid; and the image's height and width."""
    source, labels, parts = cell.source, read_image(*once(cell))[1][0], []
    for top in range(0, labels.shape[0], _LINES):
        strip = labels[top : top + _LINES, :]
        rows, columns = np.nonzero((strip != 0) & (strip != NO_LABEL))
        parts.append(_totals(strip[rows, columns], np.ones(len(rows)), columns, rows + top))
    numbers, areas, xs, ys = _totals(*map(np.concatenate, zip(*parts, strict=True)))
    if len(numbers) and numbers[0] < 0:
        raise InputError(f"{source} has the value {numbers[0]}; cells are numbered from 1, on a background of 0")
    if len(numbers) == 1 and not (isinstance(labels, np.ndarray) or cell.options.literal):
        raise InputError(f"{source} is binary, and too large to have its cells numbered here; save it with numbers")
    return list(zip(numbers.tolist(), (xs / areas).tolist(), (ys / areas).tolist(), strict=True)), labels.shape


def _totals(numbers: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    distinct, places = np.unique(numbers, return_inverse=True)
    return [distinct.astype(np.int64), *(np.bincount(places, own, len(distinct)) for own in values)]


def number_at(labels: Any, centre: tuple[float, float], cell: Cell) -> int:
    """The object that a table means: the one under its centre, or the one that it numbers, whichever is centred nearer.

    The centre of a bent cell can lie outside it, and CellProfiler numbers objects anew when it filters them.
    """
    x, y = (min(int(at + 0.5), length - 1) for at, length in zip(centre, labels.shape[::-1], strict=True))
    if (under := int(labels[y : y + 1, x : x + 1][0, 0])) > 0 and cell.number in (None, under):
        return under
    top, left = max(0, y - _REACH), max(0, x - _REACH)
    near, distances = labels[top : y + _REACH, left : x + _REACH], {}
    for number in {under, cell.number or 0}:
        places = np.argwhere(near == number) - [y - top, x - left] if number > 0 else np.empty(0)
        if len(places) and (places.min(0) <= 0).all() and (places.max(0) >= 0).all():
            distances[number] = np.linalg.norm(places.mean(0))
    if not distances:
        raise InputError(
            f"{cell.source} has no cell at x={centre[0]:g}, y={centre[1]:g}; if that cell is bent round its centre, "
            "give its value in a column `ObjectNumber`"
        )
    return min(distances, key=distances.__getitem__)
