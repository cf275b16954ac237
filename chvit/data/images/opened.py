"""What every format gives for a file that it has opened as far as its header."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

RGB = ("red", "green", "blue")

_METRES = {
    **dict.fromkeys(("nm", "nanometer"), 1e-9),
    **dict.fromkeys(("µm", "μm", "\\u00b5m", "um", "micron", "microns", "micrometer"), 1e-6),
    **dict.fromkeys(("mm", "millimeter"), 1e-3),
}

Selection = tuple[slice, ...]


def in_metres(length: float, unit: str | None) -> float | None:
    """A microscope's pixel size. Writers that do not know it put exactly 1."""
    return None if length <= 0 or length == 1 else length * _METRES.get(str(unit).lower(), 0) or None


class Source(NamedTuple):
    """A file, or the image at `index` in one that holds several: a row of an HDF5 file, or a series of a TIFF."""

    path: str
    index: int | None = None  # type: ignore[assignment]
    is_mask: bool = False

    def __str__(self) -> str:
        return self.path if self.index is None else f"{self.path}[{self.index}]"


class Grid(NamedTuple):
    """Where an image's pixels lie on the map: its coordinate system as WKT, its affine transform, and its size."""

    crs: str
    transform: tuple[float, ...]
    height: int
    width: int

    @property
    def matrix(self) -> np.ndarray:
        """[3, 3]: from column, row and 1 to x, y and 1."""
        return np.array([*self.transform, 0, 0, 1]).reshape(3, 3)


class OpenImage(NamedTuple):
    """`axes` has a letter per dimension: Y, X, C (channels), Z, T, R (positions), or Q for pages of no stated kind.

    The three dimensions of an array in unknown order are PPP in a TIFF, and ??? in a format with no metadata.
    `decode` takes a slice per dimension. It gives a masked array where the file has a mask of its own.
    """

    shape: tuple[int, ...]
    axes: str
    decode: Callable[[Selection], np.ndarray]
    names: tuple[str, ...] | None = None
    nodata: float | None = None
    scaling: tuple[tuple[float, float], ...] | None = None  # each channel's scale and offset
    orientation: int = 1  # as TIFF and EXIF number them
    own: Selection | None = None  # what lies in this very file, where the image is spread over several
    touched: tuple[str, ...] = ()  # other files that its pixels depend on, or would if they existed
    lazy_type: np.dtype | None = None  # the pixels' type, in a format whose windows are read on their own
    is_raster: bool = False
    pixel_size: float | None = None  # in metres
    may_hide: bool = False  # read by windows, and `decode` may give a masked array
    alpha_hides: bool = False  # read by windows, and the last band is a mask
