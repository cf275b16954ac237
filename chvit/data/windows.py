"""The square of an image that a model is shown."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chvit.errors import InputError

FITS = ("resize", "crop")


class Window(NamedTuple):
    """A square, which may reach past the image's edges, over planes that have not been copied yet."""

    planes: list[tuple[int, np.ndarray, float | None]]  # channel id, [H, W], no-data value
    top: int
    left: int
    side: int

    def inside(self, plane: np.ndarray) -> np.ndarray:
        """The part of the square that lies on the image."""
        return plane[max(self.top, 0) : self.top + self.side, max(self.left, 0) : self.left + self.side]

    def turned(self, down: int, across: int, transpose: bool) -> "Window":
        """Views of a square that lies wholly on its image, flipped and transposed."""
        views = [(channel, self.inside(plane)[::down, ::across], nodata) for channel, plane, nodata in self.planes]
        return Window(
            [(channel, view.T if transpose else view, nodata) for channel, view, nodata in views], 0, 0, self.side
        )

    def detached(self) -> "Window":
        """The same pixels, no longer holding the whole image in memory."""
        planes = [(channel, np.array(self.inside(plane)), nodata) for channel, plane, nodata in self.planes]
        return Window(planes, min(self.top, 0), min(self.left, 0), self.side)


@dataclass(frozen=True)
class Framing:
    """How images become squares of `img_size`.

    A row with a centre gives the `crop_size` square round it. Otherwise `fit` decides: "resize" takes the largest
    square and "crop" one of `img_size`, at the image's own scale.
    """

    img_size: int
    fit: str = "resize"
    crop_size: int | None = None

    def place(
        self, height: int, width: int, centre: tuple[float, float] | None, shift: tuple[float, float] | None = None
    ) -> tuple[int, int, int]:
        """Top, left and side. `shift`, in [0, 1) on each axis, moves the square from the middle of the image."""
        if centre is not None:
            side = self.crop_size or self.img_size
            return math.floor(centre[1] + 0.5) - side // 2, math.floor(centre[0] + 0.5) - side // 2, side
        side = min(height, width) if self.fit == "resize" else self.img_size
        top, left = (
            slack // 2 if shift is None or slack <= 0 else int(shift[axis] * (slack + 1))
            for axis, slack in enumerate((height - side, width - side))
        )
        return top, left, side


def check_centre(centre: tuple[float, float] | None, height: int, width: int, file: object) -> None:
    if centre is not None and not (-0.5 <= centre[0] <= width and -0.5 <= centre[1] <= height):
        raise InputError(
            f"x={centre[0]:g}, y={centre[1]:g} lies outside {file}, which is {width} wide and {height} high; give the "
            "centre in pixels from the top left, or rename the columns `x` and `y` if they mean something else"
        )
