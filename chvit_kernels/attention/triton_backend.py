"""The Triton backends of `varlen_attention` and `cls_attention`: buffers, tiles and grids."""

from typing import Any

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.attention import cls_kernels, ragged
from chvit_kernels.attention.backward_kernels import attention_dkv, attention_dq
from chvit_kernels.attention.forward_kernel import attention_forward
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.launching import describe, dot_precision, on_device, unit_stride
from chvit_kernels.runtime import fresh


def _padded_size(x: Tensor) -> int:
    return max(16, triton.next_power_of_2(x.shape[-1]))


class _Launch:
    """One of the three kernels of `varlen_attention`, with its tiles."""

    def __init__(self, kernel: Any, qkv: Tensor, lengths: Lengths, scale: float) -> None:
        self.kernel, self.qkv, self.lengths, self.scale = kernel, qkv, lengths, scale
        name = tiles.key(kernel.fn.__name__, qkv.dtype, _padded_size(qkv))
        self.tile = dict(tiles.lookup(name, qkv.device, short=lengths.max_seqlen <= tiles.SHORT))
        self.described = self.tile.pop("DESCRIPTORS", 0) and qkv.shape[3] == _padded_size(qkv)

    def matrix(self, x: Tensor) -> Any:
        """A tensor descriptor of `x` with its heads side by side, if the tiles ask for one and `x` allows it."""
        if not (self.described and x[0].is_contiguous()):
            return x
        return describe(x.flatten(1), self.tile["STEP"], x.shape[-1]) or x

    def __call__(self, *arguments: Any) -> None:
        qkv, count = self.qkv, self.lengths.count
        rows, _, heads, size = qkv.shape
        with on_device(qkv):
            self.kernel[(ragged.slots(rows, count, self.tile["OWN"]) * heads,)](
                qkv, self.matrix(qkv), self.lengths.cu, *arguments, count, rows, *qkv.stride()[:3], self.scale,
                H=heads, D=size, BLOCK_D=_padded_size(qkv), PRECISION=dot_precision(qkv.dtype), **self.tile,
                enable_fp_fusion=True,
            )  # fmt: skip


def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape
    out, lse = fresh((rows, heads, size), qkv), fresh((heads, rows), qkv, torch.float32)
    if rows:
        _Launch(attention_forward, unit_stride(qkv), lengths, scale)(out, lse)
    return out, lse


def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
    d_qkv, delta = fresh(qkv.shape, qkv), fresh(lse.shape, lse)
    renorm = fresh(lse.shape, lse) if qkv.dtype == torch.float32 else delta
    if len(qkv):
        qkv, d_out = unit_stride(qkv), unit_stride(d_out)
        rest = lse, delta, renorm, d_qkv, *d_out.stride()[:2]
        _Launch(attention_dq, qkv, lengths, scale)(out, d_out, *rest)
        for_keys = _Launch(attention_dkv, qkv, lengths, scale)
        for_keys(d_out, for_keys.matrix(d_out), *rest)
    return d_qkv


def _launch_cls(kernel: Any, spans: int, kv: Tensor, q: Tensor, tensors: tuple[Tensor, ...], scale: float) -> None:
    kv, (count, heads, size), width = unit_stride(kv), q.shape, _padded_size(q)
    tile = tiles.lookup(kernel.fn.__name__, kv.device)
    with on_device(kv):
        kernel[(spans * heads,)](
            kv, q.contiguous(), *tensors, count, len(kv), *kv.stride()[:3], scale,
            H=heads, D=size, BLOCK_D=width, STEP=min(256, tile["ELEMENTS"] // width), num_warps=tile["num_warps"],
        )  # fmt: skip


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
    with on_device(x):
        ragged.clear_padding[(128,)](x, cu[-1:], len(x), WIDTH=x[0].numel(), BLOCK=2048)
