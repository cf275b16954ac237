"""A table of any kind, with its columns found by name and its numbers read as spreadsheets write them."""

import difflib
import hashlib
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from chvit.data.images.ngff import fields, is_zarr
from chvit.data.splits import split_named
from chvit.data.tables.listings import HDF5_SUFFIXES, IMAGE_SUFFIXES, of_folder, of_so2sat
from chvit.data.tables.readers import Table, open_table
from chvit.errors import InputError
from chvit.names import fold

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_UNAMBIGUOUS = re.compile(r"[0-9]{1,9}(\.([0-9]{1,2}|[0-9]{4,}))?")  # three decimals could be thousands

Record = tuple[int, tuple[int | None, list[str]]]  # a row's number, from 1; then its line and its cells
# Takes a bad row's number, its cells, and the error that would have been raised.
Skip = Callable[[int, Sequence[str], InputError], None]


def ignore(number: int, cells: Sequence[str], error: InputError) -> None:
    """A `Skip` for passes that leave bad rows to a later one."""


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", fold(name))


def _open(path: Path, is_key: Callable[[str], bool], lone_image: bool) -> Table:
    if is_zarr(path):
        listed = fields(path)
        return Table(["path", "well", "field"], lambda: ((None, list(cells)) for cells in listed))
    if path.is_dir():
        files = sorted(f for f in path.iterdir() if f.suffix.lower() in HDF5_SUFFIXES and split_named(f.stem))
        return of_so2sat(files) if files else of_folder(path)
    if not path.exists():
        raise InputError(f"the manifest {path} does not exist")
    if path.suffix.lower() in IMAGE_SUFFIXES:
        if lone_image:
            return Table(["path"], lambda: iter([(None, [path.name])]))
        raise InputError(f"{path} is an image, not a manifest; give its folder, or a table with a `path` column")
    return of_so2sat([path]) if path.suffix.lower() in HDF5_SUFFIXES else open_table(path, is_key)


class Sheet:
    """The header of a text table is its first line with a cell that `is_key` accepts."""

    def __init__(self, path: Path, is_key: Callable[[str], bool], lone_image: bool) -> None:
        self.path, self.table = path, _open(path, is_key, lone_image)
        self.columns = self.table.columns
        self._decimal_commas: dict[Sequence[int], bool] = {}

    def find(self, name: str) -> int | None:
        """The place of the column `name`, in any letter case and with spaces or underscores."""
        matches = [i for i, column in enumerate(self.columns) if column_key(column) == column_key(name)]
        if len(matches) > 1:
            raise InputError(f"{self.path} has {len(matches)} columns named `{name}`; rename all but one")
        return matches[0] if matches else None

    def locate(self, name: str) -> int | None:
        """The place of a column, with or without CellProfiler's prefixes."""
        places = (self.find(prefix + name) for prefix in ("", "Metadata_", "Image_Metadata_"))
        return next((place for place in places if place is not None), None)

    def column(self, name: str, option: str) -> int:
        """The place of a column that must exist. `option` is the flag that names it."""
        if (place := self.locate(name)) is not None:
            return place
        close = difflib.get_close_matches(name, self.columns, n=1, cutoff=0.7)
        masks = (
            "; to learn its masks, pass --task segment" if option == "--label" and self.find("mask") is not None else ""
        )
        raise InputError(
            f"{self.path} has no column `{name}`{f' (is it `{close[0]}`?)' if close else ''}; add it, or name one of "
            f"{self.listed_columns()} with {option}{masks}"
        )

    def listed_columns(self) -> str:
        shown = ", ".join(repr(column[:40])[1:-1] for column in self.columns[:20])
        return shown + (", ..." if len(self.columns) > 20 else "")

    def number(self, cells: Sequence[str], column: int, alike: tuple[int, ...] = ()) -> float:
        """`alike` are the columns that share its decimal mark."""
        return parse_number(cells[column], self.columns[column], lambda: self._has_decimal_commas(alike or (column,)))

    def _has_decimal_commas(self, columns: tuple[int, ...]) -> bool:
        if columns not in self._decimal_commas:
            self._decimal_commas[columns] = self.table.delimiter == ";" and any(
                "," in cells[column] for _, cells in self.table.rows() for column in columns
            )
        return self._decimal_commas[columns]

    @contextmanager
    def blame(self, number: int, line: int | None) -> Iterator[None]:
        """Put the manifest and the row in front of any InputError raised inside."""
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.path}, row {number}{f' (line {line})' if line else ''}: {error}") from None

    def reject(self, number: int, line: int | None, cells: Sequence[str], error: InputError, skip: Skip | None) -> None:
        if skip is None:
            with self.blame(number, line):
                raise error
        skip(number, cells, error)

    def records(self, numbers: range | None = None) -> Iterator[Record]:
        every = enumerate(self.table.rows(), 1)
        if numbers is None:
            return every
        return itertools.islice(every, numbers.start - 1, max(numbers.start, numbers.stop) - 1, numbers.step)

    def count(self) -> int:
        """The rows of the table."""
        if not (rows := sum(1 for _ in self.table.rows())):
            raise InputError(f"{self.path} lists no images")
        return rows

    @cached_property
    def digest(self) -> str:
        """A hash of the cells, the same however the table was saved."""
        state = hashlib.sha256()
        for _, cells in self.table.rows():
            state.update("\x1f".join([*cells, "\n"]).encode(errors="replace"))
        return state.hexdigest()


def parse_number(cell: str, column: str, has_decimal_commas: Callable[[], bool]) -> float:
    """`has_decimal_commas` says what the column's other rows use. It is asked only of a cell such as 1,234."""
    if _UNAMBIGUOUS.fullmatch(cell):
        return float(cell)
    text = re.sub(r"(?<=\d)[ ']\d{3}(?!\d)", lambda group: group[0][1:], unicodedata.normalize("NFKC", cell))
    text = text.replace("\u2212", "-")
    if "," in text and "." in text:  # the last of the two is the decimal mark
        text = text.replace("," if text.rindex(",") < text.rindex(".") else ".", "")
    elif (match := re.fullmatch(r"([+-]?[1-9]\d?)([.,])(\d{3})", text)) and (match[2] == ",") != has_decimal_commas():
        raise InputError(
            f"`{column}` is {text!r}, which could be {match[1]}{match[3]} or {match[1]}.{match[3]}; write it with no "
            "thousands separator, and with the decimal mark of the other rows"
        )
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise InputError(f"`{column}` is {cell!r}; it must be a plain number, as 1234.5")
    return float(text)
