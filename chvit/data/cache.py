"""Decoded pixels on disk, memory-mapped: built once, and refreshed for each source that changes.

The cache is a folder of packs, `.pixels` files of raw [C, H, W] arrays that are never modified, and an SQLite table of
where each image lies. A pack enters the table once it is whole; any other is what a killed build left, and is removed.
"""

import hashlib
import json
import logging
import os
import random
import shutil
import sqlite3
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from filelock import FileLock

from chvit.data.images.reading import ImageInfo
from chvit.data.parallel import ordered_map
from chvit.data.store import Decoded, PixelStore, Request, decode
from chvit.errors import InputError
from chvit.files import stamp

log = logging.getLogger("chvit")

LAYOUT = "v4"  # a release that decodes or stores differently changes this, and builds afresh
_PACK_BYTES = 2 << 30
_ALIGNMENT = 64
_SPOT_CHECKS = 16  # images whose checksums are compared at each start, for damage that leaves a pack's dates alone
_TABLES = """
    CREATE TABLE IF NOT EXISTS packs (pack INTEGER PRIMARY KEY, stamp TEXT);
    CREATE TABLE IF NOT EXISTS images (key TEXT PRIMARY KEY, source TEXT, pack INTEGER, at INTEGER, size INTEGER,
        checksum INTEGER, decoded TEXT);
    CREATE INDEX IF NOT EXISTS by_source ON images (source);
    CREATE INDEX IF NOT EXISTS by_pack ON images (pack);
"""


def cache_root() -> Path:
    user = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chvit"
    return Path(os.environ.get("CHVIT_CACHE_DIR") or user) / "pixels"


def default_cache_dir(manifest: Path) -> Path:
    """One folder for the manifests of one folder, under $CHVIT_CACHE_DIR or the user's cache."""
    folder = (manifest if manifest.is_dir() else manifest.parent).resolve()
    return cache_root() / f"{folder.name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def cached_files(folder: Path) -> list[Path]:
    """What any release has written into the cache `folder`, but for its locks."""
    patterns = "*.pixels", "*.index", "*.rows", ".*.partial.*", "images.sqlite*"
    return [file for pattern in patterns for file in folder.glob(f"v[0-9]/{pattern}")]


def clear(folder: Path) -> None:
    """It waits for a run that is filling the cache. Once that has mapped its packs, it no longer needs their names."""
    with FileLock(folder / LAYOUT / "lock"):
        for file in cached_files(folder):
            file.unlink(missing_ok=True)


def _key(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(errors="replace"), digest_size=12).hexdigest()


class PixelCache(PixelStore):
    """A store that decodes each file once. Processes that share its folder take turns to fill it.

    It grows to `limit` bytes, by default to half of the room that its disk has for it. Files that do not fit are
    decoded as they are needed.
    """

    def __init__(self, folder: str | Path, limit: float | None = None) -> None:
        super().__init__()
        self.folder, self.limit = Path(folder).expanduser() / LAYOUT, limit
        self.decoded = 0  # how many files the last fill had to decode
        self._maps: dict[int, np.ndarray] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}

    def pixels(self, entry: int) -> np.ndarray:
        """A view: only the pages that are then touched are read."""
        pack, offset, *shape, letter = self.state["places"][entry].tolist()
        return super().pixels(entry) if pack < 0 else np.ndarray(shape, chr(letter), self._map(pack), offset)

    def restore(self, state: dict[str, np.ndarray]) -> bool:
        packs = np.unique(state["places"][:, 0])
        if self._stamps(packs) != state["packs"].tobytes() or not super().restore(state):
            return False
        cached = np.flatnonzero(state["places"][:, 0] >= 0)
        sample = cached[random.Random().sample(range(len(cached)), min(len(cached), _SPOT_CHECKS))]
        self._map_all(packs)
        return all(zlib.crc32(self.pixels(i)) == state["checksums"][i] for i in sample)  # type: ignore[arg-type]

    def _path(self, pack: int) -> Path:
        return self.folder / f"{pack}.pixels"

    def _stamps(self, packs: np.ndarray) -> bytes:
        return stamp(*(self._path(pack) for pack in packs.tolist() if pack >= 0)).encode()

    def _map(self, pack: int) -> np.ndarray:
        if pack not in self._maps:  # Unlike Python's mmap, this keeps no file open.
            path = self._path(pack)
            self._maps[pack] = torch.from_file(str(path), False, path.stat().st_size, dtype=torch.uint8).numpy()
        return self._maps[pack]

    def _map_all(self, packs: np.ndarray) -> None:
        """Now, so that a later refresh by another run cannot take a pack away."""
        self._maps = {}
        self._maps = {pack: self._map(pack) for pack in packs.tolist() if pack >= 0}

    def _admit(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"), closing(self._connect()) as table:
                yield from self._fill(table, requests, workers)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"the pixel cache in {self.folder} cannot be written ({error}); name another folder with --cache-dir, "
                "or pass --no-cache"
            ) from None

    def _connect(self) -> sqlite3.Connection:
        """A damaged table starts afresh. Our own lock guards it, since SQLite's fail on many network drives."""
        path = self.folder / "images.sqlite"
        address = f"{path.resolve().as_uri()}?nolock=1"
        try:
            with closing(sqlite3.connect(address, uri=True)) as table:
                is_whole = table.execute("PRAGMA quick_check").fetchone() == ("ok",)
        except sqlite3.DatabaseError:
            is_whole = False
        if not is_whole:
            path.unlink()
        table = sqlite3.connect(address, uri=True)
        table.executescript(_TABLES)
        return table

    def _fill(self, table: sqlite3.Connection, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        for file in cached_files(self.folder.parent):
            if file.parent.name < LAYOUT:
                file.unlink()
        for request in requests:
            found = self._find(table, request)
            if found and found[0].stamp != stamp(request[0].path, *found[0].info.touched):
                table.execute("DELETE FROM images WHERE key = ?", [_key(request)])
        self._tidy(table)
        is_there = [self._find(table, request) is not None for request in requests]
        fresh = ordered_map(decode, (own for own, there in zip(requests, is_there, strict=True) if not there), workers)
        places, checksums = np.empty((len(requests), 6), np.int64), np.empty(len(requests), np.int64)
        writer, self.decoded = _PackWriter(self, table), 0
        try:
            for i, request in enumerate(requests):
                decoded, *place = (is_there[i] and self._find(table, request)) or writer.add(request, *next(fresh))
                self.decoded += not is_there[i]
                places[i] = *place, *decoded.info.shape, ord(np.dtype(decoded.info.dtype).char)
                checksums[i] = decoded.checksum
                yield decoded
        finally:
            writer.close()  # what was decoded before a bad file need not be decoded again
        self._drop_other_versions(table, requests, places)
        packs = np.unique(places[:, 0])
        self.state = {"places": places, "checksums": checksums, "packs": np.array(list(self._stamps(packs)), np.uint8)}
        self._map_all(packs)
        if writer.left_out:
            log.warning(
                f"The pixel cache in {self.folder.parent} is full, so {writer.left_out:,} file(s) will be decoded "
                "whenever they are needed. To cache them, raise --cache-limit, or name a larger disk with --cache-dir."
            )

    @staticmethod
    def _find(table: sqlite3.Connection, request: Request) -> tuple[Decoded, int, int] | None:
        row = table.execute("SELECT decoded, pack, at FROM images WHERE key = ?", [_key(request)]).fetchone()
        if row is None:
            return None
        (shape, dtype, names, *rest, touched), checksum, stamps = json.loads(row[0])
        info = ImageInfo(tuple(shape), dtype, names and tuple(names), *rest)._replace(touched=tuple(touched))
        return Decoded(info, checksum, stamps), row[1], row[2]

    def _drop_other_versions(self, table: sqlite3.Connection, requests: Sequence[Request], places: np.ndarray) -> None:
        """Forget what other options made of these files, so that each is held once."""
        if self.decoded:
            used = set(map(tuple, places[:, :2].tolist()))
            for source in {_key(source) for source, _ in requests}:
                rows = table.execute("SELECT key, pack, at FROM images WHERE source = ?", [source]).fetchall()
                table.executemany("DELETE FROM images WHERE key = ?", [row[:1] for row in rows if row[1:] not in used])
            self._tidy(table, spare={pack for pack, _ in used})

    def _tidy(self, table: sqlite3.Connection, spare: set[int] | None = None) -> None:
        """Remove the packs that are unfinished, damaged or mostly out of date, but none of `spare`."""
        stamps, self._maps = dict(table.execute("SELECT pack, stamp FROM packs")), {}
        on_disk = {int(file.stem) for file in self.folder.glob("*.pixels") if file.stem.isdecimal()}
        for pack in (on_disk | stamps.keys()) - (spare or set()):
            images = table.execute("SELECT DISTINCT at, size, checksum FROM images WHERE pack = ?", [pack]).fetchall()
            path, is_good = self._path(pack), bool(images) and pack in on_disk and pack in stamps
            is_good = is_good and 0 < path.stat().st_size <= 2 * sum(size + _ALIGNMENT for _, size, _ in images)
            if is_good:
                checked = images if stamps[pack] != stamp(path) else random.Random().sample(images, 1)
                is_good = all(zlib.crc32(self._map(pack)[at : at + size].data) == crc for at, size, crc in checked)
            if is_good:
                table.execute("UPDATE packs SET stamp = ? WHERE pack = ?", [stamp(path), pack])
            else:
                table.execute("DELETE FROM images WHERE pack = ?", [pack])
                table.execute("DELETE FROM packs WHERE pack = ?", [pack])
                path.unlink(missing_ok=True)
        table.commit()


class _PackWriter:
    def __init__(self, cache: PixelCache, table: sqlite3.Connection) -> None:
        self.cache, self.table = cache, table
        self.file: BinaryIO | None = None
        self.pack = self.end = self.left_out = 0
        used, free = (
            sum(file.stat().st_size for file in cache.folder.glob("*.pixels")),
            shutil.disk_usage(cache.folder)[2],
        )
        self.room = min(0.95 * free, ((used + free) / 2 if cache.limit is None else cache.limit) - used)

    def add(self, request: Request, decoded: Decoded, pixels: Any) -> tuple[Decoded, int, int]:
        """Where the pixels lie now; in pack -1 if they are not cached. Other options may have stored them already."""
        source, size = _key(request[0]), pixels.nbytes
        query = "SELECT pack, at FROM images WHERE source = ? AND size = ? AND checksum = ?"
        if (place := self.table.execute(query, [source, size, decoded.checksum]).fetchone()) is None:
            if not 0 < size <= self.room:
                self.left_out += size > 0
                return decoded, -1, 0
            place = self._write(pixels)
        row = _key(request), source, *place, size, decoded.checksum, json.dumps(decoded)
        self.table.execute("INSERT OR REPLACE INTO images VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        return decoded, place[0], place[1]

    def _write(self, pixels: np.ndarray) -> tuple[int, int]:
        if self.end >= _PACK_BYTES:
            self.close()
        if self.file is None:
            self.pack = time.time_ns()
            self.file = self.cache._path(self.pack).open("xb")
        offset, padding = self.end, -pixels.nbytes % _ALIGNMENT
        try:
            self.file.write(pixels.data)
            self.file.write(bytes(padding))
        except OSError:
            self._abandon()
            raise
        self.end, self.room = self.end + pixels.nbytes + padding, self.room - pixels.nbytes - padding
        return self.pack, offset

    def close(self) -> None:
        if self.file is not None:
            try:
                self.file.flush()
                os.fsync(self.file.fileno())
                self.file.close()
            except OSError:
                self._abandon()
                raise
            self.table.execute("INSERT INTO packs VALUES (?, ?)", [self.pack, stamp(self.cache._path(self.pack))])
        self.table.commit()
        self.file, self.end = None, 0

    def _abandon(self) -> None:
        """A pack that could not be finished must not keep the disk full."""
        assert self.file is not None
        with suppress(OSError):
            self.file.close()
        self.cache._path(self.pack).unlink()
        self.table.rollback()
        self.file = None
