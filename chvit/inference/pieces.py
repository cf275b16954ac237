"""The results of a job so far: files that each hold the rows of one range of the manifest."""

import hashlib
import json
import os
import re
import time
import zlib
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chvit.data.images.ngff import chunk_checksum
from chvit.data.images.rasters import sidecars
from chvit.data.tables.manifest import Manifest, Skip
from chvit.errors import InputError
from chvit.files import atomic_write, stamp
from chvit.inference.reader import Item

FORMAT_VERSION = 1
_SECONDS = 20
_MOST_BYTES = 32 << 20
_BYTES_PER_TEXT = 64  # besides its characters
_NAME = re.compile(r"(\w+)-(\d+)-(\d+)-(\w+)\.npz")


class Results(NamedTuple):
    """Rows of the output: the manifest row that each comes from, its texts, and its float32 values."""

    numbers: Sequence[int]
    texts: Sequence[Sequence[str]]
    values: np.ndarray

    def within(self, rows: range) -> "Results":
        start, stop = np.searchsorted(self.numbers, [rows.start, rows.stop])
        return Results(self.numbers[start:stop], self.texts[start:stop], self.values[start:stop])


class Skipped(NamedTuple):
    number: int
    reason: str
    cells: Sequence[str]


def _state(path: str) -> str:
    return f"{os.path.realpath(path)} {chunk_checksum(path) if os.path.isdir(path) else stamp(path, *sidecars(path))}"


def are_untouched(stamps: dict[str, str]) -> bool:
    return all(stamp(path) == then for path, then in stamps.items())


def _touched(piece: Path) -> dict[str, str]:
    with np.load(piece) as content:
        return json.loads(content["touched"].tobytes())


def _is_untouched(piece: Path, _stamp: str) -> bool:
    try:
        return are_untouched(_touched(piece))
    except Exception:  # Whoever reads its rows says that it is damaged.
        return True


class Pieces:
    """A piece counts while all that made it is the same: its `key`, which stands for the model and the options, its
    rows' cells, the files that those name, and the others that reading them touched, such as sidecars. Only the
    files of the job's own `rows` are looked at."""

    def __init__(self, folder: Path, key: str, manifest: Manifest, rows: range, skip: Skip | None) -> None:
        self.folder, self.key, self._checksums = folder, key, array("I", [0]) * rows.stop
        self._is_untouched = lru_cache(maxsize=None)(_is_untouched)
        state = lru_cache(maxsize=4096)(_state)  # A field's cells name the same files.
        for row in manifest.rows(manifest.records(rows), skip, expand=False):
            sources = [own for file in (row.cell, *row.files) if file for own in (file.source, file.options.flat)]
            facts = [*row.cells, *(state(source.path) for source in sources if source)]
            self._checksums[row.number] = zlib.crc32("\x1f".join(facts).encode(errors="replace"))

    def digest(self, rows: range) -> str:
        return hashlib.blake2b(self._checksums[rows.start : rows.stop], digest_size=8).hexdigest()

    def _names(self) -> list[re.Match[str]]:
        return [match for file in self.folder.glob("*.npz") if (match := _NAME.fullmatch(file.name))]

    def has_others(self) -> bool:
        """Whether all that was done here had another key."""
        keys = {name[1] for name in self._names()}
        return bool(keys) and self.key not in keys

    def cover(self, rows: range) -> list[tuple[range, Path | None]]:
        """`rows` in parts, in order, each with the piece that holds it, or None."""
        found = [(range(int(name[2]), int(name[3])), name) for name in self._names() if name[1] == self.key]
        parts: list[tuple[range, Path | None]] = []
        at = rows.start
        for own, name in sorted(found, key=lambda item: item[0].start):
            is_wanted = at < min(own.stop, rows.stop) and own.start < rows.stop and name[4] == self.digest(own)
            if is_wanted and self._is_untouched(file := self.folder / name[0], stamp(file)):
                parts += [(range(at, own.start), None)] * (own.start > at)
                parts.append((range(max(at, own.start), at := min(own.stop, rows.stop)), file))
        return parts + [(range(at, rows.stop), None)] * (at < rows.stop)

    def touched(self, rows: range) -> dict[str, str]:
        """The stamps of the other files that these rows were read with. `digest` notices a sidecar that appears."""
        found = (_touched(piece) for _, piece in self.cover(rows) if piece)
        return {path: then for own in found for path, then in own.items() if os.path.exists(path)}

    def save(self, rows: range, results: Results, skipped: Sequence[Skipped], touched: dict[str, str]) -> None:
        texts, others = (
            np.frombuffer(json.dumps(own).encode(), np.uint8) for own in ([results.texts, skipped], touched)
        )
        with atomic_write(self.folder / f"{self.key}-{rows.start}-{rows.stop}-{self.digest(rows)}.npz") as draft:
            np.savez(
                draft, numbers=np.array(results.numbers, np.int64), texts=texts, values=results.values, touched=others
            )

    def read(self, rows: range) -> Iterator[tuple[Results, list[Skipped]]]:
        for part, file in self.cover(rows):
            try:
                with np.load(file or self.folder) as piece:
                    (texts, skipped), numbers, values = (
                        json.loads(piece["texts"].tobytes()),
                        piece["numbers"],
                        piece["values"],
                    )
            except Exception:  # Damage comes as errors of zipfile, NumPy, JSON and the system.
                if file is not None:
                    file.unlink(missing_ok=True)
                raise InputError(
                    f"the results of rows {part.start:,} to {part.stop - 1:,} in {self.folder} are damaged or gone; "
                    "pass --resume to make them again"
                ) from None
            yield Results(numbers, texts, values).within(part), [Skipped(*own) for own in skipped if own[0] in part]


class PieceWriter:
    """Takes the results of the rows from `start` on, in order, and saves them every 20 seconds."""

    def __init__(self, pieces: Pieces, start: int) -> None:
        self._pieces, self._start, self._last = pieces, start, start
        self._held: list[Results] = []
        self._skipped: list[Skipped] = []
        self._touched: dict[tuple[str, ...], tuple[int, dict[str, str]]] = {}  # their latest row, and their stamps
        self._saved_at, self._load = time.monotonic(), 0

    def note(self, item: Item) -> None:
        paths = item.info.touched
        stamps = self._touched[paths][1] if paths in self._touched else {path: stamp(path) for path in paths}
        self._touched[paths] = item.row.number, stamps

    def skip(self, number: int, cells: Sequence[str], error: InputError) -> None:
        self._skipped.append(Skipped(number, str(error), cells))

    def add(self, results: Results) -> None:
        self._held.append(results)
        self._last = results.numbers[-1]
        self._load += results.values.nbytes + len(results.texts) * sum(
            _BYTES_PER_TEXT + len(text) for text in results.texts[0]
        )
        if self._load >= _MOST_BYTES or time.monotonic() - self._saved_at >= _SECONDS:
            self.save()

    def save(self, stop: int | None = None) -> None:
        """The rows before `stop`. By default that is the latest one, since more of its cells may follow."""
        rows = range(self._start, self._last if stop is None else stop)
        if not rows:
            return
        numbers, texts, values = (
            zip(*self._held, strict=True) if self._held else ((), (), [np.empty((0, 0), np.float32)])
        )
        held = Results(
            [n for own in numbers for n in own], [text for own in texts for text in own], np.concatenate(values)
        )
        touched = {path: then for _, stamps in self._touched.values() for path, then in stamps.items()}
        self._pieces.save(rows, held.within(rows), sorted(own for own in self._skipped if own.number in rows), touched)
        self._touched = {paths: own for paths, own in self._touched.items() if own[0] >= rows.stop}
        self._held = [held.within(range(rows.stop, self._last + 1))]
        self._skipped = [own for own in self._skipped if own.number not in rows]
        self._start, self._saved_at, self._load = rows.stop, time.monotonic(), 0
