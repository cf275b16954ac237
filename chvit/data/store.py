"""Where the loader gets pixels from. This store decodes files as they are needed; `cache` keeps them on disk."""

import hashlib
import json
import os
import tempfile
import threading
import zlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from chvit.data.images.axes import ReadOptions
from chvit.data.images.ngff import chunk_checksum
from chvit.data.images.opened import Grid, Source
from chvit.data.images.reading import ImageInfo, read_image
from chvit.data.parallel import ordered_map
from chvit.errors import InputError
from chvit.files import stamp

_KEPT_BYTES = 128 << 20
_KEPT_FILES = 64

Request = tuple[Source, ReadOptions]


class RecentImages:
    """Decodes files, keeping the latest in memory. Threads may share it.

    With `spill`, a file that is wanted again after it was let go (the cells of a field are scattered over the
    table) goes to a temporary file, so that no file is decoded more than twice. The last `least` files stay,
    however large they are.
    """

    def __init__(self, spill: bool = False, least: int = 1) -> None:
        self._least = least
        self._recent: OrderedDict[Request, tuple[ImageInfo, np.ndarray]] = OrderedDict()
        self._lock = threading.Lock()
        self._decoding = [threading.Lock() for _ in range(61)]
        self._seen: set[int] | None = set() if spill else None
        self._spilled: dict[Request, tuple[ImageInfo, int]] = {}
        self._file: IO[bytes] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process starts with none."""
        return RecentImages, (self._seen is not None, self._least)

    def get(self, request: Request) -> tuple[ImageInfo, np.ndarray]:
        with self._decoding[hash(request) % len(self._decoding)]:
            with self._lock:
                if request in self._recent:
                    self._recent.move_to_end(request)
                    return self._recent[request]
                if request in self._spilled and self._file is not None:
                    info, offset = self._spilled[request]
                    return info, np.memmap(self._file, info.dtype, "r", offset, info.shape)
            image = read_image(*request)
            with self._lock:
                self._keep(request, *image)
            return image

    def _keep(self, request: Request, info: ImageInfo, pixels: np.ndarray) -> None:
        if self._seen is not None and pixels.nbytes:  # Pixels that are read on demand take no room.
            if hash(request) in self._seen:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._spilled[request] = info, self._file.seek(0, os.SEEK_END)
                self._file.write(pixels.data)
                self._file.write(bytes(-pixels.nbytes % 8))
                self._file.flush()
                return
            self._seen.add(hash(request))
        self._recent[request] = info, pixels
        while len(self._recent) > self._least and (
            len(self._recent) > _KEPT_FILES or sum(kept.nbytes for _, kept in self._recent.values()) > _KEPT_BYTES
        ):
            self._recent.popitem(last=False)


class Decoded(NamedTuple):
    """`stamp` is that of the file and then of the others that it touched, as they were when it was read."""

    info: ImageInfo
    checksum: int  # of the pixels
    stamp: str


def decode(request: Request) -> tuple[Decoded, Any]:
    before = stamp(request[0].path)
    info, pixels = read_image(*request)
    checksum = zlib.crc32(pixels) if pixels.nbytes else _checksum_on_disk(request[0].path)
    return Decoded(info, checksum, before + stamp(*info.touched)), pixels


def _checksum_on_disk(path: str) -> int:
    """Of an image that is read by windows, and never decoded whole."""
    if os.path.isdir(path):
        return chunk_checksum(path)
    with open(path, "rb") as file:
        return int.from_bytes(hashlib.file_digest(file, "sha256").digest()[:4])


class PixelStore:
    """`fill` checks and admits each file in turn. Afterwards `pixels(i)` is the image of `requests[i]`.

    All that it knows of its files is in the arrays of `state`, so that processes can share them.
    """

    def __init__(self) -> None:
        self.state: dict[str, np.ndarray] = {}
        self._recent = RecentImages()

    def fill(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        records, ends = bytearray(), array("q", [0])
        for decoded, (source, options) in zip(self._admit(requests, workers), requests, strict=True):
            records += json.dumps([source, options, decoded.info.touched, decoded.stamp]).encode()
            ends.append(len(records))
            yield decoded
        self.state |= {"records": np.frombuffer(records, np.uint8), "ends": np.asarray(ends)}

    def _admit(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        return ordered_map(lambda request: decode(request)[0], requests, workers)

    def restore(self, state: dict[str, np.ndarray]) -> bool:
        """Take over the `state` of an earlier fill. False if any of its files has changed since."""
        self.state = state
        return all(self._is_current(self._record(entry)) for entry in range(len(state["ends"]) - 1))

    def pixels(self, entry: int) -> np.ndarray:
        source, options, *_ = record = self._record(entry)
        options = ReadOptions(*options)
        grid = options.grid and Grid(options.grid[0], tuple(options.grid[1]), *options.grid[2:])
        options = options._replace(flat=options.flat and Source(*options.flat), grid=grid)
        pixels = self._recent.get((Source(*source), options))[1]
        if not self._is_current(record):
            raise InputError(f"{source[0]} has changed since the run started; restore it, or start a new run")
        return pixels

    def _record(self, entry: int) -> Any:
        start, end = self.state["ends"][entry : entry + 2]
        return json.loads(self.state["records"][start:end].tobytes())

    @staticmethod
    def _is_current(record: Any) -> bool:
        source, _, touched, stamps = record
        return stamp(source[0], *touched) == stamps
