"""The Triton backends of `varlen_attention` and `cls_attention`: buffers, tiles and grids."""

import functools
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.attention import cls_kernels, ragged
from chvit_kernels.attention.backward_kernels import attention_dkv, attention_dq
from chvit_kernels.attention.forward_kernel import attention_forward
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.launching import Launcher, describe, dot_precision, tile_side, unit_stride
from chvit_kernels.runtime import fresh, workspace

_KERNELS = {"attention_forward": attention_forward, "attention_dq": attention_dq, "attention_dkv": attention_dkv}


class _Attention(Launcher):
    """One of the three kernels of `varlen_attention`, with its tiles."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype, precision: str, heads: int, size: int, short: bool
    ) -> None:
        padded = tile_side(size)
        tile = dict(tiles.lookup(tiles.key(name, dtype, padded), device, short))
        self._described = tile.pop("DESCRIPTORS", 0) and size == padded
        self._heads, self._own, self._step = heads, tile["OWN"], [tile["STEP"], size]
        sizes = {"H": heads, "D": size, "BLOCK_D": padded}
        super().__init__(_KERNELS[name], device, **sizes, PRECISION=precision, **tile, enable_fp_fusion=True)

    def matrix(self, x: Tensor) -> Any:
        """A tensor descriptor of `x` with its heads side by side, if the tiles ask for one and `x` allows it."""
        return describe(x.flatten(1), self._step) if self._described and x[0].is_contiguous() else x

    def over(self, qkv: Tensor, lengths: Lengths, scale: float, *arguments: Any) -> None:
        rows, count = qkv.shape[0], lengths.count
        grid = ragged.slots(rows, count, self._own) * self._heads, 1, 1
        self(grid, qkv, self.matrix(qkv), lengths.cu, lengths.needed, *arguments, count, rows, *qkv.stride()[:3], scale)


_attentions = tiles.cached(_Attention)


def _attention(name: str, qkv: Tensor, lengths: Lengths) -> _Attention:
    dtype, (_, _, heads, size), short = qkv.dtype, qkv.shape, lengths.max_seqlen <= tiles.SHORT
    return _attentions(name, qkv.device, dtype, dot_precision(dtype), heads, size, short)


def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape
    out, lse = fresh((rows, heads, size), qkv), fresh((heads, rows), qkv, torch.float32)
    if rows:
        _attention("attention_forward", qkv, lengths).over(unit_stride(qkv), lengths, scale, out, lse)
    return out, lse


def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
    d_qkv, delta = fresh(qkv.shape, qkv), workspace("delta", lse.shape, lse)
    if qkv.shape[0]:
        qkv, d_out = unit_stride(qkv), unit_stride(d_out)
        rest = lse, delta, workspace("correction", lse.shape, lse), d_qkv, *d_out.stride()[:2]
        _attention("attention_dq", qkv, lengths).over(qkv, lengths, scale, out, d_out, *rest)
        for_keys = _attention("attention_dkv", qkv, lengths)
        for_keys.over(qkv, lengths, scale, d_out, for_keys.matrix(d_out), *rest)
    return d_qkv


@tiles.cached
def _cls(kernel: Any, device: torch.device, heads: int, size: int) -> Launcher:
    tile, padded = tiles.lookup(kernel.fn.__name__, device), tile_side(size)
    step = min(256, tile["ELEMENTS"] // padded)
    return Launcher(kernel, device, H=heads, D=size, BLOCK_D=padded, STEP=step, num_warps=tile["num_warps"])


def _launch_cls(kernel: Any, spans: int, kv: Tensor, q: Tensor, tensors: tuple[Tensor, ...], scale: float) -> None:
    kv, (count, heads, size) = unit_stride(kv), q.shape
    launch = _cls(kernel, kv.device, heads, size)
    launch((spans * heads, 1, 1), kv, q.contiguous(), *tensors, count, kv.shape[0], *kv.stride()[:3], scale)


def cls_forward(kv: Tensor, q: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = fresh(q.shape, q), fresh((q.shape[1], len(q)), q, torch.float32)
    _launch_cls(cls_kernels.cls_forward, len(q), kv, q, (lengths.cu, out, lse), scale)
    return out, lse


def cls_backward(
    d_out: Tensor, out: Tensor, lse: Tensor, kv: Tensor, q: Tensor, lengths: Lengths, scale: float
) -> tuple[Tensor, Tensor]:
    d_kv, d_q = fresh(kv.shape, kv), fresh(q.shape, q)
    tensors = lengths.cu, out, lse, d_out.contiguous(), d_kv, d_q
    _launch_cls(cls_kernels.cls_backward, len(q) + 2, kv, q, tensors, scale)
    return d_kv, d_q


def clear_padding(x: Tensor, cu: Tensor) -> None:
    """Zero the rows of a contiguous `x` from `cu[-1]` on, without reading that number or touching the other rows."""
    _clearing(x.device, x.shape[1:].numel())((128, 1, 1), x, cu[-1:], len(x))


@functools.cache
def _clearing(device: torch.device, width: int) -> Launcher:
    return Launcher(ragged.clear_padding, device, WIDTH=width, BLOCK=2048)
