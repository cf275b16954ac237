"""How packed sequences divide into extra rows and planes: the checks of that, and its values on the host."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.runtime import bucket, readable


class Grid(NamedTuple):
    """A sequence of `extra` rows, then `planes` planes of `patches` rows each."""

    extra: int
    planes: int
    patches: int

    @property
    def length(self) -> int:
        return self.extra + self.planes * self.patches


@dataclass(eq=False)
class Axes:
    """`patches` is int32 [B], the size of each sequence's planes. `host` is a copy of it on the CPU, if any."""

    lengths: Lengths
    patches: Tensor
    host: Tensor | None
    extra: int

    @functools.cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple((self.patches if self.host is None else self.host).tolist())

    @property
    def grids(self) -> list[tuple[int, Grid]]:
        """The first row and the grid of each sequence that is not empty, read and checked on first use."""
        return _checked_grids(self.lengths.op, self.lengths.edges, self.sizes, self.extra)

    @property
    def form(self) -> Hashable:
        return self.lengths.form, None if self.host is None else self.sizes, self.extra

    def checked(self) -> "Axes":
        """Check what can be read without waiting for the device; under the debug switch, wait."""
        lengths = self.lengths.checked()
        if self.host is not None and readable(self.patches) and not torch.equal(self.patches.cpu(), self.host):
            raise ValueError(f"{lengths.op}: patches_host differs from patches; it needs to be a copy of it")
        if all(
            readable(x if host is None else host) for x, host in ((lengths.cu, lengths.host), (self.patches, self.host))
        ):
            _ = self.grids
        return self

    def shape_class(self) -> str:
        size = "unread" if self.host is None or not len(self.host) else f"~{bucket(int(self.host.max()))}"
        return f"{self.lengths.shape_class()}, planes of {size}"

    def sample(self, rows: int) -> "Axes":
        """As `Lengths.sample`, with each sequence cut down to whole planes."""
        lengths, picked = self.lengths.sample(rows)
        sizes = [max(1, self.sizes[index]) for index in picked]
        spares = [end - start - self.extra for start, end in itertools.pairwise(lengths.edges)]
        kept = [
            0 if spare < 0 else spare // size * size + self.extra for spare, size in zip(spares, sizes, strict=True)
        ]
        host = torch.tensor(sizes, dtype=torch.int32, device="cpu")
        lengths = lengths.with_sizes(kept, lengths.rows - lengths.edges[-1])
        return Axes(lengths, host.to(self.patches.device), None if self.host is None else host, self.extra)


@functools.lru_cache(maxsize=16)  # Every block of a model gives the same.
def _checked_grids(op: str, edges: tuple[int, ...], sizes: tuple[int, ...], extra: int) -> list[tuple[int, Grid]]:
    found = []
    for index, ((start, end), size) in enumerate(zip(itertools.pairwise(edges), sizes, strict=True)):
        if size < 1:
            raise ValueError(f"{op}: patches is {size} for sequence {index}; it needs to be 1 or more")
        planes, rest = divmod(end - start - extra, size)
        if end > start and (planes < 0 or rest):
            needed = f"it needs none, or {extra} (extra) and a multiple of {size} (patches)"
            raise ValueError(f"{op}: sequence {index} has {end - start} rows; {needed}")
        if end > start:
            found.append((start, Grid(extra, planes, size)))
    return found
