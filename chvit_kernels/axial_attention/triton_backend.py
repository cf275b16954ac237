"""The Triton backend of `axial_attention`: buffers, tiles and grids."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.attention import ragged
from chvit_kernels.axial_attention.kernels import axial_dkv, axial_dq, axial_forward
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.launching import Launcher, dot_precision, tile_side, unit_stride
from chvit_kernels.runtime import fresh


@tiles.cached
def _launchers(
    kernel: Any, device: torch.device, dtype: torch.dtype, precision: str, heads: int, size: int, extra: int
) -> list[Launcher]:
    """The pass across the planes, and that along them."""
    padded = tile_side(size)
    tile = tiles.lookup(tiles.key(kernel.fn.__name__, dtype, max(padded, 64)), device)
    constants = {"H": heads, "D": size, "BLOCK_D": padded, "EXTRA": extra, "PRECISION": precision, **tile}
    return [Launcher(kernel, device, ACROSS=across, **constants, enable_fp_fusion=True) for across in (True, False)]


def _both_passes(kernel: Any, qkv: Tensor, axes: Axes, scale: float, *arguments: Any) -> None:
    (rows, _, heads, size), count = qkv.shape, axes.lengths.count
    for launch in _launchers(kernel, qkv.device, qkv.dtype, dot_precision(qkv.dtype), heads, size, axes.extra):
        grid = ragged.slots(rows, count, launch.constants["OWN"]) * heads, 1, 1
        launch(grid, qkv, axes.lengths.cu, axes.patches, *arguments, count, rows, *qkv.stride()[:3], scale)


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
