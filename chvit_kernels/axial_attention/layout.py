"""How packed sequences divide into extra rows and planes: the checks of that, and its values on the host."""

import functools
import itertools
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


@dataclass(frozen=True, eq=False)
class Axes:
    """`patches` is int32 [B], the size of each sequence's planes. `host` is a copy of it on the CPU, if any."""

    lengths: Lengths
    patches: Tensor
    host: Tensor | None
    extra: int

    @functools.cached_property
    def grids(self) -> list[tuple[int, Grid]]:
        """The first row and the grid of each sequence that is not empty, read and checked on first use."""
        op, found = self.lengths.op, []
        sizes = (self.patches if self.host is None else self.host).tolist()
        for index, ((start, end), size) in enumerate(zip(itertools.pairwise(self.lengths.edges), sizes, strict=True)):
            if size < 1:
                raise ValueError(f"{op}: patches is {size} for sequence {index}; it needs to be 1 or more")
            planes, rest = divmod(end - start - self.extra, size)
            if end > start and (planes < 0 or rest):
                needed = f"it needs none, or {self.extra} (extra) and a multiple of {size} (patches)"
                raise ValueError(f"{op}: sequence {index} has {end - start} rows; {needed}")
            if end > start:
                found.append((start, Grid(self.extra, planes, size)))
        return found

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

    def for_trial(self) -> "Axes":
        """A copy that is sure to be valid: each sequence is cut down to whole planes."""
        lengths, sizes = self.lengths.for_trial()[0], self.patches.cpu().clamp(min=1)
        spare = lengths.cu.cpu().diff() - self.extra
        kept = torch.where(spare < 0, 0, spare // sizes * sizes + self.extra)
        edges = torch.cat([kept.new_zeros(1), kept.cumsum(0)]).int()
        host = None if lengths.host is None else edges
        lengths = Lengths(lengths.op, edges.to(lengths.cu.device), host, lengths.rows, lengths.max_seqlen)
        return Axes(lengths, sizes.to(self.patches.device), None if self.host is None else sizes, self.extra)
