"""The Triton backend of `add_layer_norm`: buffers, tiles and grids."""

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.launching import on_device
from chvit_kernels.layer_norm.kernels import layer_norm_backward, layer_norm_forward
from chvit_kernels.layer_norm.layout import Saved
from chvit_kernels.runtime import fresh


def _rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def _shape(kernel: str, x: Tensor) -> dict[str, int]:
    """The table gives the elements of a program and of a thread; rows and warps follow from the width."""
    tile = tiles.lookup(kernel, x.device)
    width = triton.next_power_of_2(x.shape[1])
    rows = max(1, tile["ELEMENTS"] // width)
    warps = min(16, max(1, rows * width // (32 * tile["PER_THREAD"])))
    return {"D": x.shape[1], "BLOCK_D": width, "ROWS": rows, "num_warps": warps}


def forward(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x, residual, rows = _rows(x), _rows(residual), x.shape[0]
    normed = fresh(x.shape, x, dtype)
    total = fresh(x.shape, x, torch.promote_types(x.dtype, residual.dtype))
    stats = fresh((rows, 2), x, torch.float32)
    shape = _shape("layer_norm_forward", x)
    with on_device(x):
        layer_norm_forward[(triton.cdiv(rows, shape["ROWS"]),)](
            x, residual, weight.contiguous(), bias.contiguous(), scale, normed, total, stats,
            rows, x.stride(0), residual.stride(0), eps, **shape,
        )  # fmt: skip
    return normed, total, stats


def backward(d_normed: Tensor, d_total: Tensor, saved: Saved, x_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    total, stats, weight, scale = saved
    d_normed, d_total, (rows, width) = _rows(d_normed), _rows(d_total), total.shape
    shape = _shape("layer_norm_backward", total)
    programs = min(triton.cdiv(rows, shape["ROWS"]), tiles.lookup("layer_norm_backward", total.device)["PROGRAMS"])
    d_x, d_residual = fresh(total.shape, total, x_dtype), fresh(total.shape, total)
    partial = fresh((programs, 3, width), total, torch.float32)
    with on_device(total):
        layer_norm_backward[(programs,)](
            d_normed, d_total, total, stats, weight.contiguous(), scale, d_x, d_residual, partial,
            rows, d_normed.stride(0), d_total.stride(0), **shape,
        )  # fmt: skip
    return d_x, d_residual, partial.sum(0)
