"""Tables as people save them, streamed row by row with every cell as text."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from chvit.errors import InputError, require

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_PADDING = " \t\r\n\u00a0\u2009\u202f\u3000\u200b\ufeff\x1a\0"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]  # what spreadsheets write
_BLOCK = 1 << 15
_NOT_TEXT = "is not a text table, or is cut short; save it as CSV in UTF-8"


Rows = Iterator[tuple[int | None, list[str]]]  # each one's line in its file, where it has one, and its cells


class Table(NamedTuple):
    """Column names, and rows that can be read any number of times."""

    columns: list[str]
    rows: Callable[[], Rows]
    delimiter: str | None = None
    types: Sequence[Any] = ()  # Arrow's, of the columns


def open_table(path: Path, is_key: Callable[[str], bool]) -> Table:
    """Open a CSV, TSV or Parquet file. Its header is the first line with a cell that `is_key` accepts."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if start.startswith(b"PAR1"):
        return _parquet(path)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a spreadsheet or an archive; save its sheet as CSV")
    if start.startswith(b"\x1f\x8b"):
        raise InputError(f"{path} is compressed; unpack it with gunzip")
    text = _TextTable(path, is_key)
    return Table(text.columns, text.rows, text.delimiter)


def _sample(path: Path) -> bytes:
    """A table may be too large to hold. This is the first block that leaves ASCII, up to the end of a character."""
    with path.open("rb") as file:
        blocks: Iterator[bytes] = iter(lambda: file.read(_BLOCK), b"")
        words: Iterator[bytes] = iter(lambda: file.read(4), b"")
        file.seek(_BLOCK * next((index for index, block in enumerate(blocks) if not block.isascii()), 0))
        tail = itertools.takewhile(lambda word: not word.isascii(), words)
        return file.read(_BLOCK) + b"".join(tail)


class _TextTable:
    """A delimited text file. The delimiter, the encoding and the header's line are found from its content."""

    def __init__(self, path: Path, is_key: Callable[[str], bool]) -> None:
        # The whole sample must decode, but only its start is judged as prose: names and units do not read as any.
        found = require("charset_normalizer", "data").from_bytes(
            _sample(path), cp_isolation=_ENCODINGS, steps=1, chunk_size=16, threshold=1, preemptive_behaviour=False
        )
        if not found:
            raise InputError(f"{path} {_NOT_TEXT}")
        self.path, self.encoding = path, found.best().encoding
        self._skip, self.delimiter = self._find_header(is_key)
        self._header = next(self._records(), (0, []))[1]
        while self._header and not self._header[-1]:
            self._header.pop()
        # A row may leave out its trailing cells, but not those that name its files: that is a table cut short.
        self._needed = max((i + 1 for i, name in enumerate(self._header) if is_key(name)), default=0)
        unnamed = {i for i, name in enumerate(self._header) if not name}
        if unnamed:
            unnamed -= {i for _, cells in self._records() for i in unnamed if i < len(cells) and cells[i]}
        self._kept = [i for i in range(len(self._header)) if i not in unnamed]
        self.columns = [self._header[i] or f"column_{i + 1}" for i in self._kept]

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self.encoding, newline=None) as file:
                yield from (line.removeprefix("\ufeff") for line in file)
        except UnicodeError:
            raise InputError(f"{self.path} {_NOT_TEXT}") from None

    def _find_header(self, is_key: Callable[[str], bool]) -> tuple[int, str]:
        """The number of lines above the header, and the delimiter; failing a key, the first line with text."""
        fallback = None
        for number, line in enumerate(itertools.islice(self._lines(), _HEADER_SEARCH_LINES)):
            try:
                splits = {d: next(csv.reader([line], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS}
            except csv.Error:
                continue
            by_width = sorted(splits, key=lambda d: -len(splits[d]))
            for delimiter in by_width:
                if any(is_key(cell.strip(_PADDING)) for cell in splits[delimiter]):
                    return number, delimiter
            if fallback is None and line.strip(_PADDING + _DELIMITERS):
                fallback = number, by_width[0]
        if fallback is None:
            raise InputError(f"{self.path} is empty")
        return fallback

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        lines = itertools.islice(self._lines(), self._skip, None)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True)
        line = self._skip + 1
        try:
            for record in reader:
                if any("\n" in cell for cell in record):
                    self._check_quotes(line, self._skip + reader.line_num, record)
                cells = [cell.strip(_PADDING) for cell in record]
                if any(cells):
                    yield line, cells
                line = self._skip + reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, line {line}: {error}; look for a quote that is never closed") from None

    def _check_quotes(self, first: int, last: int, record: list[str]) -> None:
        """A stray quote swallows the rows after it into one cell, which would drop them without a word."""
        for cell in record:
            swallowed = cell.splitlines()[1:]
            if swallowed and swallowed[0].count(self.delimiter) >= max(1, len(record) - 1):
                raise InputError(
                    f"{self.path}, line {first}: a quote opens here and runs on to line {last}, over what look like "
                    "other rows; close or remove it"
                )

    def rows(self) -> Rows:
        width = len(self._header)
        for line, cells in itertools.islice(self._records(), 1, None):
            is_comment = width > 1 and cells[0].startswith("#") and not any(cells[1:])
            if is_comment or cells[:width] == self._header:  # joined tables repeat their header
                continue
            if any(cells[width:]) or len(cells) < self._needed:
                raise InputError(
                    f"{self.path}, line {line}: it has {len(cells)} cells and the header has {width}; complete the "
                    f"row, and put quotes round any cell that holds {self.delimiter!r}"
                )
            cells += [""] * (width - len(cells))
            yield line, [cells[i] for i in self._kept]


def _parquet(path: Path) -> Table:
    arrow, parquet = require("pyarrow", "data"), require("pyarrow.parquet", "data")

    @contextmanager
    def opened() -> Iterator[Any]:
        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                yield file
        except (arrow.ArrowException, OSError) as error:
            raise InputError(f"{path} is not a whole Parquet file: {error}") from None

    def rows() -> Rows:
        with opened() as file:
            for batch in file.iter_batches(batch_size=1024, columns=[field.name for field in fields]):
                for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    if any(cells := [_text(value) for value in values]):
                        yield None, cells

    with opened() as file:
        fields = [field for field in file.schema_arrow if not field.name.startswith("__index_level_")]
    return Table([field.name.strip(_PADDING) for field in fields], rows, types=[field.type for field in fields])


def _text(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # one missing value turns a pandas column of integers into floats
    if isinstance(value, list):
        return "|".join(_text(item) for item in value)
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip(_PADDING)
