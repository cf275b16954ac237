"""The Triton backend of `axial_attention`: buffers, tiles and grids."""

from typing import Any

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.attention import ragged
from chvit_kernels.axial_attention.kernels import axial_dkv, axial_dq, axial_forward
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.launching import dot_precision, on_device, unit_stride
from chvit_kernels.runtime import fresh


def _both_passes(kernel: Any, qkv: Tensor, axes: Axes, scale: float, *arguments: Any) -> None:
    (rows, _, heads, size), count = qkv.shape, axes.lengths.count
    width = max(16, triton.next_power_of_2(size))
    tile = tiles.lookup(tiles.key(kernel.fn.__name__, qkv.dtype, max(width, 64)), qkv.device)
    with on_device(qkv):
        for across in True, False:
            kernel[(ragged.slots(rows, count, tile["OWN"]) * heads,)](
                qkv, axes.lengths.cu, axes.patches, *arguments, count, rows, *qkv.stride()[:3], scale,
                H=heads, D=size, BLOCK_D=width, EXTRA=axes.extra, ACROSS=across, PRECISION=dot_precision(qkv.dtype),
                **tile, enable_fp_fusion=True,
            )  # fmt: skip


def forward(qkv: Tensor, axes: Axes, scale: float) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape
    out, lse = fresh((rows, heads, size), qkv), fresh((heads, rows), qkv, torch.float32)
    if rows:
        _both_passes(axial_forward, unit_stride(qkv), axes, scale, out, lse, fresh((2, heads, rows), lse))
    return out, lse


def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, axes: Axes, scale: float) -> Tensor:
    d_qkv, delta = fresh(qkv.shape, qkv), fresh(lse.shape, lse)
    part, renorm = (fresh(lse.shape, lse) if qkv.dtype == torch.float32 else delta for _ in range(2))
    if len(qkv):
        qkv, d_out = unit_stride(qkv), unit_stride(d_out)
        shared = d_out, lse, delta, renorm, d_qkv, *d_out.stride()[:2]
        _both_passes(axial_dq, qkv, axes, scale, out, part, *shared)
        _both_passes(axial_dkv, qkv, axes, scale, *shared)
    return d_qkv
