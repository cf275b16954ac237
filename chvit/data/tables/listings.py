"""Manifests that are not tables: a folder of classes, an OME-Zarr plate, and the HDF5 files of So2Sat."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from chvit.data.images.ngff import is_zarr
from chvit.data.splits import split_named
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


class FolderTable:
    """`CLASS/image`, `SPLIT/CLASS/image`, or images with no class at all."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        top = [entry.name for entry in folder.iterdir() if entry.is_dir() and _is_visible(entry.name)]
        top = [name for name in top if not name.lower().endswith(".zarr")]
        has_splits = bool(top) and all(split_named(name) for name in top)
        self.columns = ["path", "label", "split"] if has_splits else ["path", "label"] if top else ["path"]

    def rows(self) -> Iterator[tuple[int | None, list[str]]]:
        levels = len(self.columns) - 1
        for file in walk_files(self.folder):
            if file.lower().endswith(IMAGE_SUFFIXES) or (file.lower().endswith(".zarr") and is_zarr(file)):
                path = Path(file).relative_to(self.folder)
                folders = [*path.parts[:-1], "", ""][:levels]
                yield None, [path.as_posix(), *reversed(folders)]


class ListedTable:
    """Rows that are known already: the fields of an OME-Zarr plate, or one image."""

    def __init__(self, columns: list[str], rows: Sequence[Sequence[str]]) -> None:
        self.columns, self._rows = columns, rows

    def rows(self) -> Iterator[tuple[int | None, list[str]]]:
        return ((None, list(cells)) for cells in self._rows)


class So2SatTable:
    """One row per patch of each file. Several files are splits, by their names: training, validation, testing."""

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self.columns = ["path", "index", "label", *(["split"] if len(files) > 1 else [])]

    def rows(self) -> Iterator[tuple[int | None, list[str]]]:
        h5py = require("h5py", "data")
        for path in self.files:
            split = [path.stem] if len(self.files) > 1 else []
            try:
                with h5py.File(path, "r") as file:
                    if "sen1" not in file and "sen2" not in file:
                        raise InputError(
                            f"{path} has neither of So2Sat's datasets, sen1 and sen2; list its images in a table "
                            "with the columns `path` and `index`"
                        )
                    count = len(file["sen1" if "sen1" in file else "sen2"])
                    for start in range(0, count, 4096):
                        stop = min(count, start + 4096)
                        if "label" in file:  # one-hot; the local climate zones are numbered from 1
                            labels = [str(row.argmax() + 1) if row.any() else "" for row in file["label"][start:stop]]
                        else:
                            labels = [""] * (stop - start)
                        for index, label in enumerate(labels, start):
                            yield None, [path.name, str(index), label, *split]
            except OSError as error:
                raise InputError(f"{path} is not a whole HDF5 file: {error}") from None
