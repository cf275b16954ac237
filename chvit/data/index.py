"""An ImageSet kept on disk, so that a resume does not read the manifest again and a machine's ranks share one copy."""

import hashlib
import json
import logging
import pickle
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from chvit.data.cache import LAYOUT
from chvit.data.dataset import ImageSet
from chvit.data.store import PixelStore
from chvit.data.tables.manifest import Manifest
from chvit.files import atomic_write, stamp
from chvit.trained.inputs import MaskCoding

log = logging.getLogger("chvit")


def indexed(
    manifest: Manifest, store: PixelStore, folder: Path, options: object, build: Callable[[], ImageSet]
) -> ImageSet:
    """What `build` gives. It is called only if the manifest, a file or the `options` have changed since the last time.

    The first process builds and writes the index while the others wait; then all of them map it into memory.
    """
    place = str(manifest.path.resolve())
    path = folder / LAYOUT / f"{hashlib.sha256(place.encode(errors='replace')).hexdigest()[:16]}.rows"
    key = repr((manifest.digest if manifest.path.is_dir() else stamp(place), str(manifest.path.absolute()), options))
    with ExitStack() as stack:
        with suppress(OSError):  # Without a folder to write to, each start builds it again.
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        if found := _read(path, key, store):
            for message in found[1]:
                log.warning(message)
            return found[0]
        warnings: list[str] = []  # of the files, to be said again

        def keep(record: logging.LogRecord) -> bool:
            if record.levelno >= logging.WARNING:
                warnings.append(record.getMessage())
            return True

        log.addFilter(keep)
        stack.callback(log.removeFilter, keep)
        images = build()
        with suppress(OSError, RuntimeError):  # torch reports a full disk as a RuntimeError.
            _write(path, key, images, warnings)
        return images


def _checksum(arrays: dict[str, Any], facts: str) -> int:
    return zlib.crc32(repr([facts, *((name, zlib.crc32(array)) for name, array in arrays.items())]).encode())


def _write(path: Path, key: str, images: ImageSet, warnings: list[str]) -> None:
    own = {name: value for name, value in vars(images).items() if name != "store"}
    own["masks"] = images.masks and asdict(images.masks)
    arrays = {name: own.pop(name) for name in list(own) if isinstance(own[name], np.ndarray)}
    arrays |= {f"store.{name}": array for name, array in images.store.state.items()}
    facts = json.dumps({"key": key, "warnings": warnings, "images": own})
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with atomic_write(path) as draft:
        torch.save({"facts": facts, "tensors": tensors, "checksum": _checksum(arrays, facts)}, draft)


def _read(path: Path, key: str, store: PixelStore) -> tuple[ImageSet, list[str]] | None:
    try:
        stored = torch.load(path, mmap=True, weights_only=True)
        facts, arrays = json.loads(stored["facts"]), {name: x.numpy() for name, x in stored["tensors"].items()}
        if facts["key"] != key or stored["checksum"] != _checksum(arrays, stored["facts"]):
            return None
    except (OSError, RuntimeError, ValueError, KeyError, EOFError, pickle.UnpicklingError):
        return None
    if not store.restore({name[6:]: arrays.pop(name) for name in list(arrays) if name.startswith("store.")}):
        return None
    images, masks = object.__new__(ImageSet), facts["images"]["masks"]
    vars(images).update(facts["images"], **arrays, store=store, masks=masks and MaskCoding(**masks))
    return images, facts["warnings"]
