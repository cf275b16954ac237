"""Pixels without a cache on disk: files are decoded as they are needed, and fields are kept for their other cells."""

import os
import tempfile
import threading
from collections import OrderedDict
from typing import IO

import numpy as np

from chvit.data.images.axes import ReadOptions
from chvit.data.images.opened import Source
from chvit.data.images.reading import ImageInfo, read_image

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
