"""Tile sizes per architecture, read from the JSON tables beside this file. `bench/tune.py` writes them.

A table with a `base` lists only what differs from that one. A GPU without a table takes the nearest older one of its
generation, or else that of sm_86, whose tiles fit the 99 KiB of shared memory of the smallest GPUs.
"""

import functools
import json
from collections import ChainMap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch

from chvit_kernels.runtime import capability

FOLDER = Path(__file__).parent
SHORT = 512  # Up to this length, the half-empty last tile of a sequence is much of its work.
Tiles = dict[str, int]
Result = TypeVar("Result")

_overrides: dict[str, Tiles] = {}
_caches: list[Any] = []


@functools.cache
def table(arch: int) -> dict[str, Any]:
    """{"tuned_on": device name or None, "tiles": {key: tiles}}."""
    paths = (FOLDER / f"sm_{each}.json" for each in (*range(arch, arch // 10 * 10 - 1, -1), 86))
    stored = json.loads(next(path for path in paths if path.exists()).read_text())
    inherited = table(stored["base"])["tiles"] if "base" in stored else {}
    return {"tuned_on": stored["tuned_on"], "tiles": inherited | stored["tiles"]}


def arch_of(device: torch.device) -> int:
    if device.type != "cuda":
        return 90
    major, minor = capability(device)
    return 10 * major + minor


def key(kernel: str, dtype: torch.dtype, size: int | None = None) -> str:
    return f"{kernel}/{'float' if dtype == torch.float32 else 'half'}" + (f"/{size}" if size else "")


def lookup(name: str, device: torch.device, short: bool = False) -> Tiles:
    """With `short`, the entry for sequences of at most SHORT tokens, if the table has one."""
    known = ChainMap(_overrides, table(arch_of(device))["tiles"])
    return known.get(f"{name}/short", known[name]) if short else known[name]


def cached(function: Callable[..., Result]) -> Callable[..., Result]:
    """`functools.cache` for a function that looks tiles up: `override` empties it."""
    _caches.append(functools.cache(function))
    return _caches[-1]


@contextmanager
def override(tiles: dict[str, Tiles]) -> Iterator[None]:
    """Launch with these tiles instead: for the tuner, and to test one architecture's table on another."""
    previous = dict(_overrides)
    _set_overrides(previous | tiles)
    try:
        yield
    finally:
        _set_overrides(previous)


def _set_overrides(tiles: dict[str, Tiles]) -> None:
    _overrides.clear()
    _overrides.update(tiles)
    for cache in _caches:
        cache.cache_clear()
