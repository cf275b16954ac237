"""Pixels without a cache on disk: files are decoded as they are needed, and fields are kept for their other cells."""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from chvit.data.cache import Decoded, Request, decode
from chvit.data.images.reading import ImageInfo, read_image
from chvit.data.parallel import ordered_map

_KEPT_BYTES = 128 << 20
_KEPT_FILES = 64


class RecentImages:
    """Decodes files, keeping the latest in memory. Threads may share it.

    With `spill`, a file that is wanted again after it was let go (the cells of a field are scattered over the
    table) goes to a temporary file, so that no file is decoded more than twice.
    """

    def __init__(self, spill: bool = False) -> None:
        self._recent: OrderedDict[Request, tuple[ImageInfo, np.ndarray]] = OrderedDict()
        self._lock = threading.Lock()
        self._decoding = [threading.Lock() for _ in range(61)]
        self._seen: set[int] | None = set() if spill else None
        self._spilled: dict[Request, tuple[ImageInfo, int]] = {}
        self._file: IO[bytes] | None = None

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
        if self._seen is not None:
            if hash(request) in self._seen:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                self._spilled[request] = info, self._file.seek(0, os.SEEK_END)
                self._file.write(pixels.data)
                self._file.write(bytes(-pixels.nbytes % 8))
                self._file.flush()
                return
            self._seen.add(hash(request))
        self._recent[request] = info, pixels
        while len(self._recent) > _KEPT_FILES or (
            len(self._recent) > 1 and sum(kept.nbytes for _, kept in self._recent.values()) > _KEPT_BYTES
        ):
            self._recent.popitem(last=False)


class UncachedPixels:
    """A PixelStore for sets too large to cache: every epoch decodes the files again."""

    def __init__(self) -> None:
        self._requests: Sequence[Request] = []
        self._recent = RecentImages()

    def __getstate__(self) -> dict[str, Any]:
        return {"_requests": self._requests}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._requests, self._recent = state["_requests"], RecentImages()

    def fill(self, requests: Sequence[Request], workers: int | None) -> Iterator[Decoded]:
        self._requests = requests
        return ordered_map(lambda request: decode(request)[0], requests, workers)

    def pixels(self, entry: int) -> np.ndarray:
        return self._recent.get(self._requests[entry])[1]
