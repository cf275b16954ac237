"""The torch backend of `add_layer_norm`."""

import torch
from torch import Tensor

from chvit_kernels.layer_norm.layout import Saved
from chvit_kernels.layer_norm.reference import add
from chvit_kernels.runtime import without_autocast


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@without_autocast
def forward(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    total = add(x, residual, scale).contiguous()
    wide = _wide(total)
    normed, mean, rstd = torch.native_layer_norm(total.to(wide), weight.shape, weight.to(wide), bias.to(wide), eps)
    return normed.to(dtype), total, torch.cat([mean, rstd], 1)


@without_autocast
def backward(d_normed: Tensor, d_total: Tensor, saved: Saved, x_dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    total, stats, weight, scale = saved
    wide = _wide(total)
    mean, rstd = stats[:, :1].contiguous(), stats[:, 1:].contiguous()
    weight = weight.to(wide)
    d_sum, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        d_normed.to(wide).contiguous(), total.to(wide), weight.shape, mean, rstd, weight, weight, [True] * 3
    )
    d_sum += d_total
    d_x = d_sum if scale is None else d_sum * scale[:, None]
    return d_x.to(x_dtype, copy=scale is None), d_sum.to(total.dtype), torch.stack([d_weight, d_bias, d_x.sum(0)])
