"""The residual add and LayerNorm, as the formula reads."""

import torch
import torch.nn.functional as F
from torch import Tensor


def add(x: Tensor, residual: Tensor, scale: Tensor | None) -> Tensor:
    """`scale * x + residual`, in the wider dtype of `x` and `residual`."""
    if scale is None:
        return residual + x
    return torch.addcmul(residual, x, scale[..., None]).to(torch.promote_types(x.dtype, residual.dtype))


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = add(x, residual, scale)
    wide = torch.promote_types(total.dtype, torch.float32)
    return F.layer_norm(total.to(wide), weight.shape, weight.to(wide), bias.to(wide), eps).to(dtype), total
