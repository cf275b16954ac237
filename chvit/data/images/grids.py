"""Georeference: which grid the files of a row share, points on it, and GeoTIFFs that lie on it."""

import errno
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from chvit.data.images import rasters
from chvit.data.images.opened import Grid
from chvit.data.images.rasters import gdal_settings, open_dataset
from chvit.errors import InputError, require

_SAME_PLACE = 0.01  # of a pixel
_MOST_ENLARGED = 8


def grid_of(path: str) -> Grid | None:
    """None for a file without a coordinate system and a transform, and for one that is no raster."""
    try:
        with gdal_settings(), open_dataset(path) as file:
            if not rasters.is_placed(file):
                return None
            return Grid(file.crs.to_wkt(), tuple(file.transform)[:6], file.height, file.width)
    except require("rasterio", "data").errors.RasterioError:
        return None


@lru_cache(maxsize=256)
def system(name: str) -> Any:
    """The coordinate system of an EPSG code or a WKT."""
    rasterio = require("rasterio", "data")
    try:
        with gdal_settings():
            return rasterio.CRS.from_wkt(name) if "[" in name else rasterio.CRS.from_authority(*name.upper().split(":"))
    except (rasterio.errors.CRSError, TypeError, ValueError):
        raise InputError(
            f"--coordinates is {name!r}; it must be pixels, map, or a coordinate system such as EPSG:4326"
        ) from None


@lru_cache(maxsize=256)
def pixel_size(grid: Grid) -> float:
    return rasters.pixel_size(system(grid.crs), grid.transform)


@lru_cache(maxsize=256)
def with_pixel_size(grid: Grid, metres: float) -> Grid:
    """The same ground in pixels of about that size."""
    if (zoom := pixel_size(grid) / metres) > _MOST_ENLARGED:
        raise InputError(
            f"its pixels are {pixel_size(grid):.3g} m wide, and the model was trained on {metres:.3g} m, which is too "
            "far to resample; --no-check-input takes them as they are"
        )
    height, width = max(1, round(grid.height * zoom)), max(1, round(grid.width * zoom))
    matrix = grid.matrix * [grid.width / width, grid.height / height, 1]
    return Grid(grid.crs, tuple(matrix[:2].ravel().tolist()), height, width)


def finest(grids: Iterable[Grid]) -> Grid:
    """The one with the smallest pixels; the largest among equals."""
    return min(grids, key=lambda grid: (float(f"{pixel_size(grid):.4g}"), -grid.height * grid.width))


def is_same(one: Grid, other: Grid) -> bool:
    if one == other:
        return True
    if one[2:] != other[2:] or system(one.crs) != system(other.crs):
        return False
    corners = np.array([[0, one.width, 0], [0, 0, one.height], [1, 1, 1]])
    return bool(np.abs(np.linalg.solve(other.matrix, one.matrix @ corners) - corners).max() < _SAME_PLACE)


def to_pixels(grid: Grid, point: tuple[float, float], crs: str | None = None) -> tuple[float, float]:
    """x and y in pixels, with the first pixel's centre at 0. `crs` is the point's system, if not the grid's."""
    if crs is not None:
        try:
            xs, ys = require("rasterio.warp", "data").transform(system(crs), system(grid.crs), point[:1], point[1:])
        except InputError:
            raise
        except Exception as error:  # rasterio exports no class for the errors of PROJ.
            raise InputError(f"x={point[0]:g}, y={point[1]:g} is no point of {crs} ({error}); check them") from None
        point = xs[0], ys[0]
    x, y, _ = np.linalg.solve(grid.matrix, [*point, 1]).tolist()
    return x - 0.5, y - 0.5


def georeference(path: str, grid: Grid | None, top: int, left: int) -> dict[str, Any]:
    """rasterio's keywords for a raster that starts at `top` and `left` of `grid`, or else of the raster `path`."""

    def shifted(matrix: np.ndarray) -> Any:
        return require("rasterio", "data").Affine(
            *(matrix @ [[1, 0, left], [0, 1, top], [0, 0, 1]])[:2].ravel().tolist()
        )

    if grid is not None:
        return {"crs": grid.crs, "transform": shifted(grid.matrix)}
    with gdal_settings(), open_dataset(path) as file:
        points, crs = file.gcps
        if points:
            return {"crs": crs, "gcps": [type(p)(p.row - top, p.col - left, p.x, p.y, p.z) for p in points]}
        return {"crs": file.crs, "transform": shifted(np.reshape(file.transform, (3, 3)))}


@contextmanager
def new_geotiff(path: Path, **profile: Any) -> Iterator[tuple[Any, Callable[[np.ndarray, int, int], None]]]:
    """An open, compressed GeoTIFF, and `write(values [bands, h, w], top, left)`.

    GDAL does not raise what fails as it closes a file, so all that was written is read back.
    """
    rasterio, checksums = require("rasterio", "data"), dict[object, int]()
    profile |= {"compress": "deflate", "tiled": min(profile["height"], profile["width"]) >= 256, "bigtiff": "if_safer"}

    def write(values: np.ndarray, top: int, left: int) -> None:
        window = (top, top + values.shape[1]), (left, left + values.shape[2])
        file.write(values, window=window)
        checksums[window] = zlib.crc32(values.tobytes())

    with gdal_settings(), suppress(rasterio.RasterioIOError):
        with rasterio.open(path, "w", "GTiff", **profile) as file:
            yield file, write
        with rasterio.open(path) as file:
            if all(zlib.crc32(file.read(window=window).tobytes()) == own for window, own in checksums.items()):
                return
    raise OSError(errno.EIO, "GDAL could not write the whole map, most often for lack of room; free some space")
