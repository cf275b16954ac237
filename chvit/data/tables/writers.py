"""Tables written as they come, and safe to open in a spreadsheet."""

import csv
import io
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from chvit.errors import InputError, require
from chvit.files import atomic_write, drafting

_SIGNED_NUMBER = re.compile(r"[+-](\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_ROW_GROUP_BYTES = 16 << 20
_ROW_GROUP_ROWS = 8192

# Takes rows of text, float32 [rows, numbers], and the manifest row that each comes from.
WriteRows = Callable[[Sequence[Sequence[str]], np.ndarray, Sequence[int]], None]


def inert(cell: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay numbers."""
    if isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n")):
        return cell if _SIGNED_NUMBER.fullmatch(cell) else "'" + cell
    return cell


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    with atomic_write(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(map(inert, row) for row in rows)


def check_table_path(path: Path) -> None:
    if path.suffix.lower() not in WRITERS or path.is_dir():
        raise InputError(
            f"--out is {path}; it must name a file that ends in .parquet, .csv, .tsv or .h5ad; a map, in .tif"
        )
    if path.suffix.lower() == ".h5ad":
        require("anndata", "anndata")


@contextmanager
def _text(
    path: Path, text_columns: Sequence[str], number_columns: Sequence[str], types: Sequence[Any]
) -> Iterator[WriteRows]:
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(map(inert, [*text_columns, *number_columns]))

        def write(texts: Sequence[Sequence[str]], numbers: np.ndarray, rows: Sequence[int]) -> None:
            for text, values in zip(texts, numbers.tolist(), strict=True):
                writer.writerow([*map(inert, text), *(f"{value:.9g}" for value in values)])

        yield write


@contextmanager
def _parquet(
    path: Path, text_columns: Sequence[str], number_columns: Sequence[str], types: Sequence[Any]
) -> Iterator[WriteRows]:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")
    restorable = (arrow.types.is_integer, arrow.types.is_floating, arrow.types.is_boolean, arrow.types.is_date)
    types = [arrow.type_for_alias(kind) if isinstance(kind, str) else kind for kind in types]
    types = [kind if any(test(kind) for test in restorable) else arrow.string() for kind in types]
    types += [arrow.string()] * (len(text_columns) - len(types))
    schema = arrow.schema([*zip(text_columns, types, strict=True), *((n, arrow.float32()) for n in number_columns)])
    held_texts: list[Sequence[str]] = []
    held_numbers: list[np.ndarray] = []

    def flush() -> None:
        columns = [
            arrow.array(cells if kind == arrow.string() else [c or None for c in cells], arrow.string()).cast(kind)
            for cells, kind in zip(zip(*held_texts, strict=True), types, strict=True)
        ]
        columns += [arrow.array(column) for column in np.concatenate(held_numbers, dtype=np.float32).T]
        writer.write_table(arrow.Table.from_arrays(columns, schema=schema))
        held_texts.clear()
        held_numbers.clear()

    def write(texts: Sequence[Sequence[str]], numbers: np.ndarray, rows: Sequence[int]) -> None:
        held_texts.extend(texts)
        held_numbers.append(numbers)
        if len(held_texts) >= min(_ROW_GROUP_ROWS, _ROW_GROUP_BYTES / (1 + 4 * len(number_columns))):
            flush()

    with parquet.ParquetWriter(path, schema, use_dictionary=list(text_columns)) as writer:
        yield write
        if held_texts:
            flush()


class _LateErrors(io.FileIO):
    """A file that raises a failed write only when it is closed, or by `check`. HDF5 crashes once it has seen one."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = error
            return size or 0

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self.check()


@contextmanager
def _anndata(
    path: Path, text_columns: Sequence[str], number_columns: Sequence[str], types: Sequence[Any]
) -> Iterator[WriteRows]:
    """The numbers go into `X` as they come. The texts wait in a Parquet file, and enter `obs` a column at a time."""
    h5py, pandas = require("h5py", "data"), require("pandas", "anndata")
    write_element = require("anndata.io", "anndata").write_elem
    with _LateErrors(path, "w+") as raw, h5py.File(raw, "w") as file, drafting(path.with_suffix(".parquet")) as waiting:
        file.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        width = len(number_columns)
        growing = {"maxshape": (None, width), "chunks": (max(1, (1 << 16) // width), width)}
        write_element(file, "X", np.empty((0, width), np.float32), dataset_kwargs=growing)
        write_element(file, "var", pandas.DataFrame(index=pandas.Index(number_columns, dtype=object)))
        matrix, origins = file["X"], array("q")
        with _parquet(waiting, text_columns, [], types) as write_texts:

            def write(texts: Sequence[Sequence[str]], numbers: np.ndarray, rows: Sequence[int]) -> None:
                write_texts(texts, numbers[:, :0], rows)
                origins.extend(rows)
                matrix.resize(len(matrix) + len(numbers), 0)
                matrix[len(matrix) - len(numbers) :] = numbers
                raw.check()

            yield write
        # pycytominer needs whole numbers. They tell the manifest's row and the place among its cells, so shards join.
        places = np.arange(len(origins)) - np.searchsorted(origins, origins)
        index = pandas.Index(map("{}{:09d}".format, origins, places), dtype=object)
        write_element(file, "obs", pandas.DataFrame(index=index))
        names: list[str] = []
        with require("pyarrow.parquet", "data").ParquetFile(waiting) as table:
            for column in text_columns:
                values = table.read([column]).column(0).to_numpy()
                if values.dtype.kind not in "biuf":
                    codes, distinct = pandas.factorize(values, sort=True)
                    values = pandas.Categorical.from_codes(codes, pandas.Index(map(str, distinct), dtype=object))
                name = column.replace("/", "_")  # HDF5 would make a folder of it.
                while name in names or (name != column and name in text_columns):
                    name += "_"
                write_element(file["obs"], name, values)
                names.append(name)
        file["obs"].attrs["column-order"] = names


# By the file's suffix. `types` are the Arrow types that text columns once had, or their names.
WRITERS = {".parquet": _parquet, ".csv": _text, ".tsv": _text, ".h5ad": _anndata}
