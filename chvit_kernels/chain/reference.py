"""The links of the chain, as their formulas read."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels.runtime import cast, wide


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In the dtype of `x`."""
    return F.linear(x, cast(weight, x.dtype), None if bias is None else cast(bias, x.dtype))


def layers(x: Tensor, weight1: Tensor | None, bias1: Tensor | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The layer with GELU, if there is one, then the linear layer."""
    return linear(x if weight1 is None else F.gelu(linear(x, weight1, bias1)), weight, bias)


def add(x: Tensor, residual: Tensor, scale: Tensor | None) -> Tensor:
    """`scale * x + residual`, in the wider dtype of `x` and `residual`."""
    if scale is None:
        return residual + x
    return torch.addcmul(residual, x, scale[..., None]).to(torch.promote_types(x.dtype, residual.dtype))


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    total = add(x, residual, scale)
    exact = wide(total.dtype)
    return F.layer_norm(total.to(exact), weight.shape, weight.to(exact), bias.to(exact), eps).to(dtype), total
