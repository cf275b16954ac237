"""`cu_seqlens`: its checks, and its values on the host."""

import functools
import itertools
from dataclasses import dataclass
from typing import NamedTuple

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
        if host.device.type != "cpu" or host.shape != cu_seqlens.shape or host.dtype != torch.int32:
            got = f"{host.dtype} {list(host.shape)} on {host.device}"
            raise ValueError(f"{op}: cu_seqlens_host is {got}; it needs to be a copy of cu_seqlens on the CPU")


class Span(NamedTuple):
    sequence: int
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Lengths:
    """The sequences of one call of `op`, in a tensor of `rows` rows. `host` is a copy of `cu` on the CPU, if any."""

    op: str
    cu: Tensor
    host: Tensor | None
    rows: int
    max_seqlen: int

    @property
    def count(self) -> int:
        return self.cu.shape[0] - 1

    @functools.cached_property
    def edges(self) -> list[int]:
        """The values of `cu`, read and checked on first use. Without a host copy, that waits for the device."""
        op, values = self.op, (self.cu if self.host is None else self.host).tolist()
        sizes = [end - start for start, end in itertools.pairwise(values)]
        if values[0] != 0:
            raise ValueError(f"{op}: cu_seqlens starts at {values[0]}; it needs to start at 0")
        if min(sizes, default=0) < 0:
            at = next(index for index, size in enumerate(sizes, 1) if size < 0)
            fall = f"from {values[at - 1]} to {values[at]} at index {at}"
            raise ValueError(f"{op}: cu_seqlens falls {fall}; it must never fall")
        if values[-1] > self.rows:
            limit = f"the {self.rows} rows of the input"
            raise ValueError(f"{op}: cu_seqlens ends at {values[-1]}; it needs to end within {limit}")
        if max(sizes, default=0) > self.max_seqlen:
            needed = f"at least {max(sizes)}, the longest in cu_seqlens"
            raise ValueError(f"{op}: max_seqlen is {self.max_seqlen}; it needs {needed}")
        return values

    def checked(self) -> "Lengths":
        """Check what can be read without waiting for the device; under the debug switch, wait."""
        on_host = self.host is not None and readable(self.host)
        if on_host or readable(self.cu):
            if self.host is not None and readable(self.cu) and not torch.equal(self.cu.cpu(), self.host):
                raise ValueError(f"{self.op}: cu_seqlens_host differs from cu_seqlens; it needs to be a copy of it")
            _ = self.edges
        return self

    def shape_class(self) -> str:
        """What about the lengths bears on which backend is fastest."""
        count, kind = max(self.count, 1), "unread"
        if self.host is not None:
            kind = "equal" if len({end - start for start, end in itertools.pairwise(self.edges)}) <= 1 else "ragged"
            kind += ", padded" if self.edges[-1] < self.rows else ""
        return f"~{bucket(count)} {kind} sequences of ~{bucket(self.rows // count)}"

    def for_trial(self) -> tuple["Lengths", list[Span]]:
        """A copy that is sure to be valid, and its shortest, longest and last sequence that are not empty."""
        valid = self.cu.cpu().clamp(0, self.rows).cummax(0).values
        valid[0] = 0
        spans = [Span(i, a, b) for i, (a, b) in enumerate(itertools.pairwise(valid.tolist())) if b > a]
        last = spans[-1:]
        spans.sort(key=lambda span: span.end - span.start)
        # A bound that is larger than needed is kept: some backends prepare their kernels for it.
        longest = max([self.max_seqlen, *(span.end - span.start for span in spans[-1:])])
        copy = Lengths(self.op, valid.to(self.cu.device), None if self.host is None else valid, self.rows, longest)
        return copy, sorted({*spans[:1], *spans[-1:], *last})


def example_lengths(op: str, device: torch.device) -> Lengths:
    host = torch.tensor([0, 129, 146], dtype=torch.int32)
    return Lengths(op, host.to(device), host, 146, 129)
