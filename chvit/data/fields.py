"""Rows by what they show: those that share a field, a well or a mask, and those that an earlier run has seen."""

import hashlib
import os
import zipfile
from array import array
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from chvit.data.images.ngff import chunk_checksum
from chvit.data.splits import NEAR, NEW, TRAIN, may_overlap
from chvit.data.tables.manifest import Manifest, Row
from chvit.data.tables.row_files import ImageFile
from chvit.errors import InputError
from chvit.files import atomic_write
from chvit.names import fold

_BLOCK, _BLOCKS = 1 << 13, 8  # A larger file is known by its size and this many blocks, spread over it.


class Fields:
    """Takes the rows of one pass. A field is what a row's files show, and the cells of one image have the same."""

    def __init__(self, manifest: Manifest) -> None:
        self._plate, self._well, self._mask = manifest.locate("plate"), manifest.locate("well"), manifest.find("mask")
        self._fields: dict[tuple[ImageFile, ...], int] = {}
        self._kinds: dict[tuple[int, object, str], int] = {}  # of rows: their field, well and mask
        self._kind_of_row = array("i")

    def add(self, row: Row) -> None:
        plate, well, mask = ("" if at is None else row.cells[at] for at in (self._plate, self._well, self._mask))
        kind = self._fields.setdefault(row.files, len(self._fields)), well and (fold(plate), fold(well)), mask
        self._kind_of_row.append(self._kinds.setdefault(kind, len(self._kinds)))

    def of_rows(self) -> np.ndarray:
        return np.array([field for field, _, _ in self._kinds], np.int32)[self._kind_of_row]

    def groups(self) -> tuple[np.ndarray, str]:
        """A number for each row, the same for rows that are linked by files, a well or a mask; and a word for them."""
        sources = [tuple(file.source for file in files) for files in self._fields]  # A film's frames are one field.
        parents, first_with = list(range(len(self._kinds))), dict[object, int]()

        def root(kind: int) -> int:
            while parents[kind] != kind:
                parents[kind] = parents[parents[kind]]
                kind = parents[kind]
            return kind

        for kind, (field, well, mask) in enumerate(self._kinds):
            for shared in filter(None, (sources[field], well, mask)):
                parents[root(kind)] = root(first_with.setdefault(shared, kind))
        groups = np.unique([root(kind) for kind in range(len(parents))], return_inverse=True)[1].astype(np.int32)
        has_wells, share_masks = any(well for _, well, _ in self._kinds), groups.max() + 1 < len(set(sources))
        return groups[self._kind_of_row], "well" if has_wells else "mask" if share_masks else "field"

    def contents(self) -> np.ndarray:
        """int64 [k, 2]: for each file of each field, a hash of what it shows, and that field."""
        found, content = array("q"), lru_cache(maxsize=4096)(_content)
        for files, field in self._fields.items():
            for file in files:
                shown = content(file.source.path) + repr((file.source.index, *file.options.picks)).encode()
                found.extend((int.from_bytes(hashlib.sha256(shown).digest()[:8], signed=True), field))
        return np.asarray(found).reshape(-1, 2)


def _content(path: str) -> bytes:
    if os.path.isdir(path):  # Uncompressed chunks all have one size, so the last names of the path count too.
        return repr((chunk_checksum(path), Path(path).parts[-3:])).encode()
    digest = hashlib.sha256()
    with suppress(OSError), open(path, "rb") as file:  # Whoever reads the pixels says what is wrong.
        digest.update((size := file.seek(0, os.SEEK_END)).to_bytes(8))
        for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
            file.seek(start)
            digest.update(file.read(_BLOCK))
    return digest.digest()


class SeenRows(NamedTuple):
    """A table's rows by what they show: `Fields.contents`, and each row's field, pixel [n, 2] and split."""

    contents: np.ndarray
    fields: np.ndarray
    pixels: np.ndarray
    splits: np.ndarray

    def save(self, path: Path) -> None:
        with atomic_write(path) as draft:
            np.savez_compressed(draft, *self)

    @classmethod
    def load(cls, path: Path) -> "SeenRows":
        try:
            with np.load(path) as stored:
                return cls(*stored.values())
        except (zipfile.BadZipFile, ValueError, TypeError, EOFError):
            raise InputError(f"{path} is damaged; restore it, or delete it") from None

    def splits_of(self, other: "SeenRows", side: int) -> np.ndarray:
        """The split that each row of `other` has here, or NEW, or NEAR for crops of this `side`.

        In a field of one split, any cell has that split.
        """
        lowest, highest = np.full(self.fields.max() + 1, 127), np.full(self.fields.max() + 1, NEW)
        np.minimum.at(lowest, self.fields, self.splits)
        np.maximum.at(highest, self.fields, self.splits)
        origin = self._origins(other, lowest)[other.fields]
        splits = np.where((origin != NEW) & (lowest == highest)[origin], lowest[origin], NEW).astype(np.int8)
        known: dict[tuple[int, ...], int] = {}
        for row in np.flatnonzero((lowest != highest)[self.fields]):
            place = self.fields[row], *self.pixels[row]
            known[place] = min(self.splits[row], known.get(place, 127))
        for row in np.flatnonzero((origin != NEW) & (splits == NEW)):
            splits[row] = known.get((origin[row], *other.pixels[row]), NEW)
        if len(added := np.flatnonzero((origin != NEW) & (splits == NEW))):
            trained = np.column_stack([self.fields, self.pixels])[self.splits == TRAIN]
            splits[added[may_overlap(np.column_stack([origin, other.pixels])[added], trained, side)]] = NEAR
        return splits

    def _origins(self, other: "SeenRows", lowest: np.ndarray) -> np.ndarray:
        """For each field of `other`, the one here that shows the same, or NEW. Of several, one that was trained on."""
        owners, keys = defaultdict(list), defaultdict(list)
        for key, field in self.contents.tolist():
            owners[key].append(field)
        for key, field in other.contents.tolist():
            keys[field].append(key)
        origins = np.full(len(keys), NEW)
        for field, own in keys.items():
            known = [owners[key] for key in own if key in owners]
            # Many fields can have the same file, such as a blank channel. That one alone says nothing.
            if known and (len(fewest := min(known, key=len)) == 1 or len(known) == len(own)):
                origins[field] = min(fewest, key=lambda one: lowest[one] != TRAIN)
        return origins
