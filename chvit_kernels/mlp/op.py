"""`mlp` and `mlp_add_layer_norm`: checks and autograd."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels.linear import op as layer
from chvit_kernels.linear import steps as linear_steps
from chvit_kernels.linear.layout import AddNorm
from chvit_kernels.mlp import reference, steps
from chvit_kernels.runtime import autocast_dtype


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, *, backend: str = "auto") -> Tensor:
    """`linear(gelu(linear(x, weight1, bias1)), weight2, bias2)` with the erf GELU: [..., K] -> [..., N].

    It computes in the dtype of `x` or of autocast, and keeps one wide activation for the backward pass, not two.
    """
    return _run("mlp", x, (weight1, bias1, weight2, bias2), None, backend)[0]


def mlp_add_layer_norm(
    x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor,
    residual: Tensor, norm_weight: Tensor, norm_bias: Tensor,
    *, eps: float = 1e-6, scale: Tensor | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`add_layer_norm(mlp(x, ...), residual, norm_weight, norm_bias)`, with the norm in the second layer's epilogue."""
    norm = AddNorm(residual, norm_weight, norm_bias, scale, eps)
    normed, total = _run("mlp_add_layer_norm", x, (weight1, bias1, weight2, bias2), norm, backend)
    return normed, total


def _run(op: str, x: Tensor, parameters: tuple[Tensor, ...], norm: AddNorm | None, backend: str) -> tuple[Tensor, ...]:
    weight1, bias1, weight2, bias2 = parameters
    layer.check_layer(op, x, weight1, bias1, "1")
    layer.check_layer(op, x, weight2, bias2, "2", weight1.shape[0])
    if norm is not None:
        layer.check_norm(op, x, bias2, norm)
    inputs = x, *parameters, *(() if norm is None else norm[:3])
    backends, x = layer.request(steps.DISPATCHER, backend, *inputs), x.to(autocast_dtype(x))
    if layer.is_plain(steps.DISPATCHER, backends, x, weight1):
        y = reference.mlp(x, *parameters)
        return (y,) if norm is None else layer.add_norm(y, norm, backends)
    keep = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    rest = layer.NO_NORM if norm is None else layer.norm_of_rows(norm)
    outputs = _Mlp.apply(layer.as_rows(x), *parameters, *rest, keep, backends)
    return tuple(each.view(*x.shape[:-1], weight2.shape[0]) for each in outputs)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, *rest: Any
    ) -> tuple[Tensor, ...]:
        norm, keep, backends = AddNorm(*rest[:-2]), rest[-2], rest[-1]
        cast1, cast2, ctx.backends = weight1.to(x.dtype), weight2.to(x.dtype), backends
        hidden, pre = steps.hidden(x, cast1, bias1, keep, backends.own)
        outputs, for_norm = layer.layer_forward(hidden, cast2, bias2, norm, backends)
        ctx.save_for_backward(x, weight1, bias1, weight2, pre, cast1, cast2, *for_norm)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight1, bias1, weight2, pre, cast1, cast2, *for_norm = ctx.saved_tensors
        backends, (for_x, for_weight1, _, for_weight2, for_bias2) = ctx.backends, ctx.needs_input_grad[:5]
        with torch.no_grad():
            d = layer.norm_backward(d_outputs, for_norm, backends)
            d_pre, hidden, d_bias1 = steps.hidden_backward(d.y, cast2, pre, backends.own)
            d_second = layer.parameter_gradients(d, hidden, for_weight2, for_bias2, backends)
            d_weight1 = linear_steps.weight_gradient(d_pre, x, backends.linear) if for_weight1 else None
            d_x = linear_steps.multiply(d_pre, cast1.T, None, backends.linear) if for_x else None
        gradients = d_x, d_weight1, d_bias1, *d_second, d.residual, d.weight, d.bias, None, None, None, None
        return layer.first_order_only("mlp", gradients, x, weight1, bias1, weight2, *d_outputs, *for_norm)
