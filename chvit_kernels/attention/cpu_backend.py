"""The `cpu` backend: hands addresses and strides to chvit's own kernel."""

import itertools

import numpy as np
from torch import Tensor

from chvit_kernels import cpu
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.backends import Backend
from chvit_kernels.runtime import fresh


def _forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape
    out, lse = fresh((rows, heads, size), qkv), fresh((heads, rows), qkv)
    _run("forward", _spans(lengths, out, lse.T), scale, *qkv.unbind(1), out, lse.T)
    return out, lse


def _backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
    d_qkv = fresh(qkv.shape, qkv)
    _run("backward", _spans(lengths, d_qkv), scale, *qkv.unbind(1), out, lse.T, d_out, *d_qkv.unbind(1))
    return d_qkv


def _spans(lengths: Lengths, *results: Tensor) -> np.ndarray:
    """The start and the end of each sequence to compute, int32 [n, 2]. All other rows of `results` are cleared."""
    edges = np.array([*lengths.edges, lengths.rows], np.int32)
    spans = np.stack([edges[:-1], edges[1:]], 1)[edges[:-1] < edges[1:]]
    computed = spans[:, 0] < edges[-2]
    if lengths.needed is not None:
        computed &= (lengths.needed != 0).numpy()[spans[:, 0]]
    for (start, end), result in itertools.product(spans[~computed].tolist(), results):
        result[start:end] = 0
    return spans[computed]


def _run(direction: str, spans: np.ndarray, scale: float, *tensors: Tensor) -> None:
    """`tensors` are [T, H, d] or [T, H]. The results among them are dense along d, and so are not copied."""
    dense = [x if x.dim() == 2 or x.stride(2) == 1 else x.contiguous() for x in tensors]
    (_, heads, size), team = tensors[0].shape, cpu.team()
    floats = cpu.extension().scratch_floats(np.diff(spans).max(initial=0), size, direction == "backward")
    scratch = tensors[0].new_empty(team[1], floats)
    operands = [(x.data_ptr(), x.stride(0), x.stride(1)) for x in dense]
    kernel = getattr(cpu.extension(), f"attention_{direction}")
    kernel(team, scratch.data_ptr(), spans.ctypes.data, len(spans), heads, size, scale, *operands)


CPU = Backend(cpu.declines, _forward, _backward)
