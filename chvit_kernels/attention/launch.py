"""The Triton backend of `varlen_attention`: buffers, tiles and grids."""

from typing import Any

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.attention.backward_kernels import attention_dkv, attention_dq
from chvit_kernels.attention.forward_kernel import attention_forward
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.attention.ragged import slots, unit_stride
from chvit_kernels.runtime import dot_precision, fresh, on_device


def _launch(kernel: Any, qkv: Tensor, cu: Tensor, tensors: tuple[Tensor, ...], *scalars: float) -> None:
    rows, _, heads, size = qkv.shape
    width = max(16, triton.next_power_of_2(size))
    tile = tiles.lookup(tiles.key(kernel.fn.__name__, qkv.dtype, width), qkv.device)
    with on_device(qkv):
        kernel[(slots(rows, len(cu) - 1, tile["OWN"]) * heads,)](
            qkv, cu, *tensors, len(cu) - 1, rows, *qkv.stride()[:3], *scalars,
            H=heads, D=size, BLOCK_D=width, PRECISION=dot_precision(qkv.dtype), **tile,
        )  # fmt: skip


def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape
    out, lse = fresh((rows, heads, size), qkv), fresh((heads, rows), qkv, torch.float32)
    if rows:
        _launch(attention_forward, unit_stride(qkv), lengths.cu, (out, lse), scale)
    return out, lse


def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
    d_qkv, delta = fresh(qkv.shape, qkv), fresh(lse.shape, lse)
    fix = fresh(lse.shape, lse) if qkv.dtype == torch.float32 else delta
    if len(qkv):
        qkv, d_out = unit_stride(qkv), unit_stride(d_out)
        _launch(attention_dq, qkv, lengths.cu, (out, d_out, lse, delta, fix, d_qkv), *d_out.stride()[:2], scale)
        _launch(attention_dkv, qkv, lengths.cu, (d_out, lse, delta, fix, d_qkv), *d_out.stride()[:2], scale)
    return d_qkv
