"""OME-Zarr images and plates, up to version 0.5, through zarr. Pixels are read window by window."""

import math
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from chvit.data.images.opened import OpenImage, in_metres
from chvit.errors import InputError, require

_METADATA = ("zarr.json", ".zattrs", ".zarray")


def is_zarr(path: str | Path) -> bool:
    return any(os.path.isfile(os.path.join(path, name)) for name in _METADATA)


def _open(path: str | Path) -> tuple[Any, Any]:
    """A group or an array, and OME's attributes, which version 0.5 keeps under a key of their own."""
    node = require("zarr", "data").open(Path(path), mode="r")
    return node, node.attrs.get("ome", node.attrs)


def fields(path: Path) -> list[tuple[str, str, str]]:
    """The folder, well and field of each image of a plate. A lone image is its own list."""
    try:
        attributes = _open(path)[1]
        if "plate" not in attributes:
            return [(".", "", "")]
        wells = [well["path"] for well in attributes["plate"]["wells"]]
        found = [(well, image["path"]) for well in wells for image in _open(path / well)[1]["well"]["images"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not a whole OME-Zarr plate ({error!r}); copy or convert it again") from None
    return [(f"{well}/{field}", well.replace("/", ""), field) for well, field in found]


@contextmanager
def open_zarr(path: str, index: int | None) -> Iterator[OpenImage]:
    group, attributes = _open(path)
    if isinstance(group, require("zarr", "data").Array):
        if group.ndim != 2:
            raise InputError("a plain Zarr array is unsupported unless it is one plane; save it as OME-Zarr")
        yield OpenImage(group.shape, "YX", group.__getitem__, lazy_type=group.dtype)
        return
    if "bioformats2raw.layout" in attributes and "plate" not in attributes:  # It numbers a file's images.
        if index is None and "1" in group:
            raise InputError("it holds several images; say which in a column `series`, counted from 0")
        group, attributes = _open(path := os.path.join(path, str(index or 0)))
    if "multiscales" not in attributes:
        kind = (
            "a plate; give it as the MANIFEST" if "plate" in attributes else "no OME-Zarr image; name an image's folder"
        )
        raise InputError(f"it is {kind}")
    scales = attributes["multiscales"][0]
    array = group[level := scales["datasets"][0]["path"]]  # the full resolution
    # Version 0.3 only names its axes, and those before it always have five.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in scales.get("axes", "tczyx")]
    steps = [*scales["datasets"][0].get("coordinateTransformations", ()), *scales.get("coordinateTransformations", ())]
    size = in_metres(math.prod(step["scale"][-1] for step in steps if "scale" in step), axes[-1].get("unit"))
    names = tuple(channel.get("label") or "" for channel in attributes.get("omero", {}).get("channels", ()))
    touched = tuple(os.path.join(path, folder, name) for folder in ("", level) for name in _METADATA)
    letters = "".join(map(_letter, axes))
    yield OpenImage(
        array.shape, letters, array.__getitem__, names, touched=touched, lazy_type=array.dtype, pixel_size=size
    )


def _letter(axis: Any) -> str:
    by_type = {"channel": "C", "time": "T"}.get(axis.get("type"))
    return by_type or (axis["name"].upper() if axis["name"].lower() in ("x", "y", "z", "c", "t") else "Q")


def chunk_checksum(path: str) -> int:
    """Of the names and sizes of an image's files. It stands for that of the pixels, which are never all read."""
    files = sorted(file for file in Path(path).rglob("*") if file.is_file())
    files = [file for file in files if not file.name.startswith(".") or file.name in _METADATA]
    return zlib.crc32(repr([(file.relative_to(path).as_posix(), file.stat().st_size) for file in files]).encode())
