"""Manifests that are not tables: a folder of classes, an OME-Zarr plate, and the HDF5 files of So2Sat."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from chvit.data.images.ngff import is_zarr
from chvit.data.splits import split_named
from chvit.data.tables.readers import Rows, Table
from chvit.errors import InputError, require

IMAGE_SUFFIXES = (".tif", ".tiff", ".btf", ".qptiff", ".png", ".jpg", ".jpeg", ".bmp", ".webp", ".npy", ".jp2")
HDF5_SUFFIXES = (".h5", ".hdf5")


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def walk_files(folder: Path) -> Iterator[str]:
    """Every visible file under `folder`, in a fixed order. Linked folders are followed, but not in circles.

    A folder whose name ends in .zarr counts as a file.
    """

    def walk(directory: str, above: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(directory)
        if real in above:
            return
        try:
            with os.scandir(directory) as listing:
                entries = sorted((entry.name, entry.is_dir()) for entry in listing if _is_visible(entry.name))
        except OSError as error:
            raise InputError(f"{directory} cannot be listed: {error.strerror}") from None
        for name, is_folder in entries:
            if is_folder and not name.lower().endswith(".zarr"):
                yield from walk(os.path.join(directory, name), above | {real})
            else:
                yield os.path.join(directory, name)

    return walk(str(folder), frozenset())


def of_folder(folder: Path) -> Table:
    """`CLASS/image`, `SPLIT/CLASS/image`, or images with no class at all."""
    top = [entry.name for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name)]
    top = [name for name in top if not name.lower().endswith(".zarr")]
    levels = 0 if not top else 2 if all(split_named(name) for name in top) else 1

    def rows() -> Rows:
        for file in walk_files(folder):
            if file.lower().endswith(IMAGE_SUFFIXES) or (file.lower().endswith(".zarr") and is_zarr(file)):
                path = Path(file).relative_to(folder)
                folders = [*path.parts[:-1], "", ""][:levels]
                yield None, [path.as_posix(), *reversed(folders)]

    return Table(["path", "label", "split"][: 1 + levels], rows)


def of_so2sat(files: list[Path]) -> Table:
    """One row per patch of each file. Several files are splits, by their names: training, validation, testing."""

    def rows() -> Rows:
        for path in files:
            for index, label in enumerate(_so2sat_labels(path)):
                yield None, [path.name, str(index), label, path.stem][: len(columns)]

    columns = ["path", "index", "label", *(["split"] if len(files) > 1 else [])]
    return Table(columns, rows)


def _so2sat_labels(path: Path) -> Iterator[str]:
    try:
        with require("h5py", "data").File(path, "r") as file:
            if "sen1" not in file and "sen2" not in file:
                raise InputError(
                    f"{path} has neither of So2Sat's datasets, sen1 and sen2; list its images in a table "
                    "with the columns `path` and `index`"
                )
            count = len(file["sen1" if "sen1" in file else "sen2"])
            labels = file["label"][:count] if "label" in file else np.zeros((count, 1))
    except OSError as error:
        raise InputError(f"{path} is not a whole HDF5 file: {error}") from None
    return (str(row.argmax() + 1) if row.any() else "" for row in labels)  # one-hot; the zones are numbered from 1
