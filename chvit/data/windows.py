"""The square of an image that a model is shown."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chvit.errors import InputError
from chvit.trained.inputs import IGNORE, Framing, MaskCoding

FITS = ("pad", "resize", "crop")

Planes = list[tuple[int, np.ndarray, float | None]]  # each with its channel id and its no-data value
Point = tuple[float, float]


class _Part:
    """A rectangle of a plane that is read by windows."""

    def __init__(self, plane: Any, box: Sequence[int]) -> None:
        top, left, height, width = box
        self._plane, self._ranges = plane, (range(top, top + height), range(left, left + width))
        self.shape, self.dtype = (height, width), plane.dtype

    def __getitem__(self, key: tuple[slice, slice]) -> np.ndarray:
        parts = (own[part] for own, part in zip(self._ranges, key, strict=True))
        return self._plane[tuple(slice(part.start, part.stop) for part in parts)]


def part_of(plane: Any, box: Sequence[int] | None) -> Any:
    """The rectangle top, left, height, width of a plane, without reading it."""
    if box is None:
        return plane
    top, left, height, width = box
    return plane[top : top + height, left : left + width] if isinstance(plane, np.ndarray) else _Part(plane, box)


class Window(NamedTuple):
    """A square, which may reach past the image's edges, over planes that have not been copied yet."""

    planes: Planes
    top: int
    left: int
    side: int

    def inside(self, plane: np.ndarray) -> np.ndarray:
        """The part of the square that lies on the image."""
        return plane[max(self.top, 0) : self.top + self.side, max(self.left, 0) : self.left + self.side]

    def whole(self) -> "Window":
        """A square that covers all of the image."""
        return Window(self.planes, 0, 0, max(self.planes[0][1].shape))

    def detached(self) -> "Window":
        """The same pixels, no longer holding the whole image in memory."""
        planes = [(channel, np.array(self.inside(plane)), nodata) for channel, plane, nodata in self.planes]
        return Window(planes, min(self.top, 0), min(self.left, 0), self.side)

    def blanked(self, labels: np.ndarray, number: int) -> "Window":
        """A copy that is 0 wherever the label image is not `number`."""
        outside, window = self.inside(labels) != number, self.detached()
        for _, pixels, _ in window.planes:
            pixels[outside] = 0
        return window

    def padded(self, inside: np.ndarray, fill: int) -> np.ndarray:
        """The whole square, from values for its part that lies on the image."""
        square = np.full((self.side, self.side), fill, inside.dtype)
        square[max(-self.top, 0) :, max(-self.left, 0) :][: inside.shape[0], : inside.shape[1]] = inside
        return square


def window_of(
    planes: Planes, framing: Framing, centre: Point | None, box: Sequence[int] | None, shift: Point | None = None
) -> Window:
    """A row's window: round its `centre`, or as `Framing.place` puts it on the image, or on the `box` of it."""
    planes = [(channel, part_of(plane, box), nodata) for channel, plane, nodata in planes]
    height, width = planes[0][1].shape
    return Window(planes, *framing.place(height, width, centre, shift))


def has_data(planes: Planes) -> np.ndarray:
    found = np.zeros(planes[0][1].shape, bool)
    for _, pixels, nodata in planes:
        found |= ~np.isnan(pixels) if pixels.dtype.kind == "f" else True if nodata is None else pixels != nodata
    return found


def tile_starts(length: int, size: int, overlap: float) -> list[int]:
    """The last tile ends at the edge. An image shorter than a tile lies in its middle, as it did in training."""
    if length <= size:
        return [(length - size) // 2]
    return [*range(0, length - size, max(1, round(size * (1 - overlap)))), length - size]


def check_centre(centre: Point | None, height: int, width: int, file: object) -> None:
    if centre is not None and not (-0.5 <= centre[0] <= width and -0.5 <= centre[1] <= height):
        raise InputError(
            f"x={centre[0]:g}, y={centre[1]:g} lies outside {file}, which is {width} wide and {height} high; give the "
            "centre in pixels from the top left, name its system with --coordinates, or rename the columns `x` and "
            "`y` if they mean something else"
        )


def window_ids(coding: MaskCoding, mask: np.ndarray, window: Window) -> np.ndarray:
    """The ids under a window, IGNORE past the image's edges."""
    return window.padded(coding.class_ids(window.inside(mask)), IGNORE)


def check_mask_size(own: Sequence[int], shape: Sequence[int], mask_file: object, image_file: object) -> None:
    if tuple(own) != tuple(shape):
        raise InputError(
            f"the mask {mask_file} is {own[1]} x {own[0]} pixels and {image_file} is "
            f"{shape[1]} x {shape[0]}; they must be of one size"
        )
