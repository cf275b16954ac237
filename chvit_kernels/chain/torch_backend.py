"""The chain's steps unfused, on a library's matrix product: PyTorch's own, which is cuBLAS on a GPU, or oneDNN's."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.chain import reference
from chvit_kernels.runtime import autocast_dtype, cast, gpu_declines, wide, without_autocast

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_outside_autocast = without_autocast(reference.linear)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if autocast_dtype(x) != x.dtype:
        return _outside_autocast(x, weight, bias)
    return F.linear(x, weight, None if bias is None else cast(bias, x.dtype))


@without_autocast
def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn.product(x, weight, None if bias is None else bias.to(x.dtype))


def column_sums(d_y: Tensor) -> Tensor:
    return d_y.sum(0, dtype=wide(d_y.dtype))


@functools.cache
def _sums_in_float32(device: torch.device) -> bool:
    return gpu_declines(device) is None


def weight_gradient(multiply: Product, d_y: Tensor, x: Tensor) -> Tensor:
    """`d_y.T @ x`, in float32 at least."""
    exact = wide(x.dtype)
    if x.dtype != exact and _sums_in_float32(x.device):
        return torch.mm(d_y.T, x, out_dtype=exact)  # cuBLAS writes its float32 sums as they are, with no cast after it.
    if multiply is onednn_product and d_y.shape[1] > x.shape[1]:  # It copies its first operand, so give it the smaller.
        return multiply(x.T, d_y.T, None).T.contiguous().to(exact)
    return multiply(d_y.T, x.T, None).to(exact)


def layer_backward(multiply: Product, d_y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return weight_gradient(multiply, d_y, x), column_sums(d_y)


def hidden_forward(
    multiply: Product, x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool
) -> tuple[Tensor, Tensor | None]:
    pre = multiply(x, weight1, bias1)
    return (F.gelu(pre), pre) if keep else (torch.ops.aten.gelu_(pre), None)


def hidden_backward(multiply: Product, d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    d_pre = torch.ops.aten.gelu_backward(multiply(d_y, weight2.T, None), pre)
    return d_pre, F.gelu(pre), column_sums(d_pre)


@without_autocast
def norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    total = reference.add(x, residual, scale).contiguous()
    exact = wide(total.dtype)
    normed, mean, rstd = torch.native_layer_norm(total.to(exact), weight.shape, weight.to(exact), bias.to(exact), eps)
    return normed.to(dtype), total, torch.cat([mean, rstd], 1)


@without_autocast
def norm_backward(
    d_normed: Tensor, d_total: Tensor, total: Tensor, stats: Tensor,
    weight: Tensor, scale: Tensor | None, x_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    exact = wide(total.dtype)
    mean, rstd = stats[:, :1].contiguous(), stats[:, 1:].contiguous()
    weight = weight.to(exact)
    d_sum, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        d_normed.to(exact).contiguous(), total.to(exact), weight.shape, mean, rstd, weight, weight, [True] * 3
    )
    d_sum += d_total
    d_x = d_sum if scale is None else d_sum * scale[:, None]
    return d_x.to(x_dtype, copy=scale is None), d_sum.to(total.dtype), torch.stack([d_weight, d_bias, d_x.sum(0)])
