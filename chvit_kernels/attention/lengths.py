"""`cu_seqlens`: its checks, and its values on the host."""

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass

import torch
from torch import Tensor

from chvit_kernels.checks import check_tensor
from chvit_kernels.runtime import bucket, readable

READS_LENGTHS = "it reads the lengths on the host, which a CUDA graph cannot replay"


def check_form(op: str, cu_seqlens: Tensor, host: Tensor | None) -> None:
    check_tensor(op, "cu_seqlens", cu_seqlens)
    if cu_seqlens.dtype != torch.int32:
        raise TypeError(f"{op}: cu_seqlens is {cu_seqlens.dtype}; it needs torch.int32")
    if cu_seqlens.dim() != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(f"{op}: cu_seqlens has shape {list(cu_seqlens.shape)}; it needs [B + 1], starting with 0")
    if host is not None:
        check_tensor(op, "cu_seqlens_host", host)
        if not host.is_cpu or host.shape != cu_seqlens.shape or host.dtype != torch.int32:
            got = f"{host.dtype} {list(host.shape)} on {host.device}"
            raise ValueError(f"{op}: cu_seqlens_host is {got}; it needs to be a copy of cu_seqlens on the CPU")


@dataclass(eq=False)
class Lengths:
    """The sequences of one call of `op`, in a tensor of `rows` rows. `host` is a copy of `cu` on the CPU, if any.

    `needed` is dense [rows]. A backend may give zeros for a sequence whose first row has a 0 there.
    """

    op: str
    cu: Tensor
    host: Tensor | None
    rows: int
    max_seqlen: int
    _edges: tuple[int, ...] | None = None
    needed: Tensor | None = None

    @property
    def count(self) -> int:
        return self.cu.shape[0] - 1

    @property
    def edges(self) -> tuple[int, ...]:
        """The values of `cu`, read and checked on first use. Without a host copy, that waits for the device."""
        if self._edges is None:
            values = tuple((self.cu if self.host is None else self.host).tolist())
            self._edges = _checked_edges(self.op, values, self.rows, self.max_seqlen)
        return self._edges

    @property
    def form(self) -> Hashable:
        return self.count if self.host is None else self.edges, self.rows, self.max_seqlen

    def needing(self, needed: Tensor | None) -> "Lengths":
        return (
            self
            if needed is None
            else Lengths(self.op, self.cu, self.host, self.rows, self.max_seqlen, self._edges, needed)
        )

    def checked(self) -> "Lengths":
        """Check what can be read without waiting for the device; under the debug switch, wait."""
        on_device = readable(self.cu)
        if on_device and self.host is not None and not torch.equal(self.cu.cpu(), self.host):
            raise ValueError(f"{self.op}: cu_seqlens_host differs from cu_seqlens; it needs to be a copy of it")
        if on_device or (self.host is not None and readable(self.host)):
            _ = self.edges
        return self

    def shape_class(self) -> str:
        """What about the lengths bears on which backend is fastest."""
        count, kind = max(self.count, 1), "unread"
        if self.host is not None:
            kind = "equal" if len({end - start for start, end in itertools.pairwise(self.edges)}) <= 1 else "ragged"
            kind += ", padded" if self.edges[-1] < self.rows else ""
        return f"~{bucket(count)} {kind} sequences of ~{bucket(self.rows // count)}"

    def sample(self, rows: int) -> tuple["Lengths", list[int]]:
        """Evenly spaced sequences of about `rows` rows in all, the longest and the shortest among them; and their
        numbers. It is valid even if these lengths are not, and has padding if they do."""
        edges = (self.cu if self.host is None else self.host).cpu().clamp(0, self.rows).cummax(0).values.tolist()
        sizes = [end - start for start, end in itertools.pairwise([0, *edges[1:]])]
        by_size = sorted((index for index, size in enumerate(sizes) if size), key=sizes.__getitem__)
        spaced = range(0, len(sizes), max(1, -(-sum(sizes) // max(rows, 1))))
        picked = sorted({*spaced, *by_size[:1], *by_size[-1:]})
        return self.with_sizes([sizes[index] for index in picked], min(self.rows - sum(sizes), 16)), picked

    def with_sizes(self, sizes: list[int], padding: int) -> "Lengths":
        """A bound that is larger than needed is kept: some backends prepare their kernels for it."""
        host = torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device="cpu")
        cu, longest = host.to(self.cu.device), max([self.max_seqlen, *sizes])
        return Lengths(
            self.op, cu, None if self.host is None else host, sum(sizes) + padding, longest, (*host.tolist(),)
        )


@functools.lru_cache(maxsize=16)  # Every block of a model gives the same.
def _checked_edges(op: str, values: tuple[int, ...], rows: int, max_seqlen: int) -> tuple[int, ...]:
    sizes = [end - start for start, end in itertools.pairwise(values)]
    if values[0] != 0:
        raise ValueError(f"{op}: cu_seqlens starts at {values[0]}; it needs to start at 0")
    if min(sizes, default=0) < 0:
        at = next(index for index, size in enumerate(sizes, 1) if size < 0)
        fall = f"from {values[at - 1]} to {values[at]} at index {at}"
        raise ValueError(f"{op}: cu_seqlens falls {fall}; it must never fall")
    if values[-1] > rows:
        raise ValueError(f"{op}: cu_seqlens ends at {values[-1]}; it needs to end within the {rows} rows of the input")
    if max(sizes, default=0) > max_seqlen:
        needed = f"at least {max(sizes)}, the longest in cu_seqlens"
        raise ValueError(f"{op}: max_seqlen is {max_seqlen}; it needs {needed}")
    return values


def example_lengths(op: str, device: torch.device) -> Lengths:
    host = torch.tensor([0, 129, 146], dtype=torch.int32)
    return Lengths(op, host.to(device), host, 146, 129)
