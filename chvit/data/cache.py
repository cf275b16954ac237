"""Decoded pixels on disk, memory-mapped: built once, and refreshed for each source that changes.

The cache is a folder of packs that are never modified. A pack is a `.pixels` file of raw [C, H, W] arrays and an
`.index` that is written after it, atomically; a pack without its index is what a killed build left, and is removed.
"""

import hashlib
import json
import mmap
import os
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np
from filelock import FileLock

from chvit.data.images.reading import ImageInfo, ReadOptions, Source, read_image
from chvit.data.parallel import ordered_map
from chvit.errors import InputError
from chvit.files import atomic_write

_LAYOUT = "v1"  # a release that decodes or stores differently changes this, and builds afresh
_PACK_BYTES = 2 << 30
_ALIGNMENT = 64

Request = tuple[Source, ReadOptions]


class Decoded(NamedTuple):
    info: ImageInfo
    checksum: int  # of the pixels


class PixelStore(Protocol):
    """Where the loader gets pixels from."""

    def fill(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        """Check and admit each file in turn. Afterwards `pixels(i)` is the image of `requests[i]`."""
        ...

    def pixels(self, entry: int) -> np.ndarray: ...


def default_cache_dir(manifest: Path) -> Path:
    """One folder for the manifests of one folder, under $CHVIT_CACHE_DIR or the user's cache."""
    home = (
        os.environ.get("CHVIT_CACHE_DIR") or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "chvit"
    )
    folder = (manifest if manifest.is_dir() else manifest.parent).resolve()
    return Path(home) / "pixels" / f"{folder.name}-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:12]}"


def decode(request: Request) -> tuple[Decoded, np.ndarray]:
    info, pixels = read_image(*request)
    return Decoded(info, zlib.crc32(pixels)), pixels  # type: ignore[arg-type]


class _Entry(NamedTuple):
    stamp: str
    pack: str
    offset: int
    size: int
    decoded: Decoded


def _key(request: Request) -> str:
    return hashlib.blake2b(repr(request).encode(errors="replace"), digest_size=12).hexdigest()


def _stamp(source: Source) -> str:
    """The change time too: a copy that keeps its dates can replace a file with another of the same size."""
    status = os.stat(source.path)
    return f"{status.st_size:x}-{status.st_mtime_ns:x}-{status.st_ctime_ns:x}"


class PixelCache:
    """A PixelStore that decodes each file once. Processes that share its folder take turns to fill it."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).expanduser() / _LAYOUT
        self.decoded = 0  # how many files the last fill had to decode
        self._packs: list[str] = []
        self._maps: list[mmap.mmap] = []
        self._places = np.empty((0, 6), np.int64)  # pack, offset, C, H, W, the dtype's letter

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_maps": []}

    def pixels(self, entry: int) -> np.ndarray:
        """A read-only view: only the pages that are then touched are read."""
        if not self._maps:
            self._open()
        pack, offset, *shape, letter = self._places[entry].tolist()
        return np.ndarray(shape, chr(letter), self._maps[pack], offset)

    def fill(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "lock"):
                yield from self._fill(requests, workers)
        except OSError as error:
            raise InputError(
                f"the pixel cache in {self.folder} cannot be written ({error}); name another folder with --cache-dir, "
                "or pass --no-cache"
            ) from None

    def _fill(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        wanted = [(_key(request), _stamp(request[0])) for request in requests]
        entries = self._current_entries(dict(wanted))
        missing = (request for request, (key, _) in zip(requests, wanted, strict=True) if key not in entries)
        fresh = ordered_map(decode, missing, workers)
        packs: dict[str, int] = {}
        self._places, self.decoded = np.empty((len(requests), 6), np.int64), 0
        writer = _PackWriter(self.folder)
        try:
            for i, (key, stamp) in enumerate(wanted):
                if (entry := entries.get(key)) is None:
                    entry = writer.add(key, stamp, *next(fresh))
                    self.decoded += 1
                info = entry.decoded.info
                pack = packs.setdefault(entry.pack, len(packs))
                self._places[i] = pack, entry.offset, *info.shape, ord(np.dtype(info.dtype).char)
                yield entry.decoded
        finally:
            writer.close()  # what was decoded before a bad file need not be decoded again
        self._packs = list(packs)
        self._open()  # now, so that a later refresh by another run cannot take a pack away

    def _open(self) -> None:
        self._maps = []
        for pack in self._packs:
            with (self.folder / f"{pack}.pixels").open("rb") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

    def _current_entries(self, stamps: dict[str, str]) -> dict[str, _Entry]:
        """The entries whose sources are unchanged. Packs that are damaged or mostly stale are removed."""
        for draft in self.folder.glob(".*.partial.index"):
            draft.unlink()
        entries: dict[str, _Entry] = {}
        infos: dict[ImageInfo, ImageInfo] = {}
        held: Counter[str] = Counter()
        for pixels in sorted(self.folder.glob("*.pixels")):
            held[pixels.stem] = 0
            try:
                index = json.loads(pixels.with_suffix(".index").read_text())
                if index["bytes"] != pixels.stat().st_size:
                    continue
                for key, stamp, offset, size, checksum, (shape, dtype, names, *rest) in index["entries"]:
                    info = ImageInfo(tuple(shape), dtype, names and tuple(names), *rest)
                    held[pixels.stem] += size
                    if stamps.get(key, stamp) == stamp:
                        decoded = Decoded(infos.setdefault(info, info), checksum)
                        entries[key] = _Entry(stamp, pixels.stem, offset, size, decoded)
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                continue
        live: Counter[str] = Counter()
        for entry in entries.values():
            live[entry.pack] += entry.size
        dropped = {pack for pack, size in held.items() if live[pack] == 0 or 2 * live[pack] < size}
        for pack in dropped:
            (self.folder / f"{pack}.index").unlink(missing_ok=True)
            (self.folder / f"{pack}.pixels").unlink()
        return {key: entry for key, entry in entries.items() if key in stamps and entry.pack not in dropped}


class _PackWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file: BinaryIO | None = None
        self.pack, self.end = "", 0
        self.entries: list[Any] = []

    def add(self, key: str, stamp: str, decoded: Decoded, pixels: np.ndarray) -> _Entry:
        if self.end >= _PACK_BYTES:
            self.close()
        if self.file is None:
            self.pack = f"{time.time_ns():020d}"
            self.file = (self.folder / f"{self.pack}.pixels").open("xb")
        offset, padding = self.end, -pixels.nbytes % _ALIGNMENT
        self.file.write(pixels.data)
        self.file.write(bytes(padding))
        self.end += pixels.nbytes + padding
        self.entries.append([key, stamp, offset, pixels.nbytes, decoded.checksum, decoded.info])
        return _Entry(stamp, self.pack, offset, pixels.nbytes, decoded)

    def close(self) -> None:
        if self.file is None:
            return
        with self.file as file:
            file.flush()
            os.fsync(file.fileno())
        with atomic_write(self.folder / f"{self.pack}.index") as draft:
            draft.write_text(json.dumps({"bytes": self.end, "entries": self.entries}))
        self.file, self.end, self.entries = None, 0, []
