"""`linear` and `linear_add_layer_norm`: checks and autograd. The MLP ends in the same layer, and shares both."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from chvit_kernels.backends import Dispatcher, record, refuse_second_derivative
from chvit_kernels.checks import check_devices, check_float, check_shape
from chvit_kernels.layer_norm import op as layer_norm
from chvit_kernels.linear import reference, steps
from chvit_kernels.linear.layout import AddNorm
from chvit_kernels.runtime import autocast_dtype

# A weight with fewer elements gains nothing on a CPU, and would only pay for the dispatch.
_SMALL_WEIGHT = 1 << 15


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """`x @ weight.T + bias`: [..., K] and [N, K] -> [..., N], in the dtype of `x` or of autocast.

    The bias gradient comes out of the product that gives the weight's.
    """
    check_layer("linear", x, weight, bias)
    backends, x = request(steps.LINEAR, backend, x, weight, bias), x.to(autocast_dtype(x))
    if is_plain(steps.LINEAR, backends, x, weight):
        return reference.linear(x, weight, bias)
    (y,) = _Linear.apply(as_rows(x), weight, bias, *NO_NORM, backends)
    return y.view(*x.shape[:-1], weight.shape[0])


def linear_add_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, norm_weight: Tensor, norm_bias: Tensor,
    *, eps: float = 1e-6, scale: Tensor | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`add_layer_norm(linear(x, weight, bias), residual, norm_weight, norm_bias)`, with the norm in the epilogue."""
    op, norm = "linear_add_layer_norm", AddNorm(residual, norm_weight, norm_bias, scale, eps)
    check_layer(op, x, weight, bias)
    check_norm(op, x, bias, norm)
    backends, x = request(steps.ADD_NORM, backend, x, weight, bias, *norm[:3]), x.to(autocast_dtype(x))
    if is_plain(steps.ADD_NORM, backends, x, weight):
        return add_norm(reference.linear(x, weight, bias), norm, backends)
    normed, total = _Linear.apply(as_rows(x), weight, bias, *norm_of_rows(norm), backends)
    return normed.view(residual.shape), total.view(residual.shape)


def check_layer(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, number: str = "", inputs: int = 0) -> None:
    """`inputs` is the layer's input width, where that is not the width of `x`."""
    check_float(op, "x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"{op}: x has shape {list(x.shape)}; it needs [..., K] with K of 1 or more")
    check_float(op, f"weight{number}", weight)
    inputs = inputs or x.shape[-1]
    if weight.dim() != 2 or weight.shape[0] == 0 or weight.shape[1] != inputs:
        raise ValueError(f"{op}: weight{number} has shape {list(weight.shape)}; it needs [N, {inputs}]")
    if bias is not None or op != "linear":
        check_shape(op, f"bias{number}", bias, weight.shape[:1])  # type: ignore[arg-type]
    check_devices(op, **{"x": x, f"weight{number}": weight, f"bias{number}": bias})


def check_norm(op: str, x: Tensor, bias: Tensor, norm: AddNorm) -> None:
    check_shape(op, "residual", norm.residual, (*x.shape[:-1], bias.shape[0]))
    check_shape(op, "norm_weight", norm.weight, bias.shape)
    check_shape(op, "norm_bias", norm.bias, bias.shape)
    layer_norm.check_scale(op, norm.scale, x)
    check_devices(op, x=x, residual=norm.residual, norm_weight=norm.weight, norm_bias=norm.bias, scale=norm.scale)


class Backends(NamedTuple):
    """The backend asked for, for the op that was called and for each step that it shares with other ops."""

    own: str
    linear: str
    add_norm: str
    norm_backward: str


def request(dispatcher: Dispatcher, backend: str, *inputs: Tensor | None) -> Backends:
    own = dispatcher.request(backend, *inputs)
    if own == "reference":
        return Backends(own, own, own, own)
    shared = steps.LINEAR, steps.ADD_NORM, layer_norm.DISPATCHER
    return Backends(own, *[other.for_step(backend) for other in shared])


def is_plain(dispatcher: Dispatcher, backends: Backends, x: Tensor, weight: Tensor) -> bool:
    """Whether to compute the products by their formula, with PyTorch's autograd."""
    if backends.own == "auto" and x.is_cpu and weight.numel() < _SMALL_WEIGHT:
        record(dispatcher.name, "torch")
        return True
    return backends.own == "reference"


def add_norm(y: Tensor, norm: AddNorm, backends: Backends) -> tuple[Tensor, Tensor]:
    return layer_norm.add_layer_norm(y, *norm[:3], eps=norm.eps, scale=norm.scale, backend=backends.norm_backward)


def as_rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


NO_NORM = (None, None, None, None, 0.0)


def norm_of_rows(norm: AddNorm) -> AddNorm:
    scale = None if norm.scale is None else norm.scale.reshape(-1).contiguous()
    return AddNorm(as_rows(norm.residual), norm.weight, norm.bias, scale, norm.eps)


def layer_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: AddNorm, backends: Backends
) -> tuple[tuple[Tensor, ...], tuple[Tensor | None, ...]]:
    """The outputs of a layer and of its norm, if it has one, and what `norm_backward` needs."""
    if norm.residual is None:
        return (steps.multiply(x, weight, bias, backends.linear),), ()
    normed, total, stats = steps.multiply_add_norm(x, weight, bias, *norm, backends.add_norm)
    return (normed, total), (total, stats, norm.weight, norm.scale)


class NormGradients(NamedTuple):
    y: Tensor
    layer_bias: Tensor | None = None
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


def norm_backward(d_outputs: tuple[Tensor, ...], saved: list[Any], backends: Backends) -> NormGradients:
    """Back through the norm to the layer's output y. The same pass sums the gradient of the layer's bias."""
    if not saved:
        return NormGradients(d_outputs[0].contiguous())
    d_y, d_residual, sums = layer_norm.backward(*d_outputs, *saved, d_outputs[0].dtype, backends.norm_backward)
    return NormGradients(d_y, sums[2], d_residual, sums[0], sums[1])


def parameter_gradients(
    d: NormGradients, x: Tensor, for_weight: bool, for_bias: bool, backends: Backends
) -> tuple[Tensor | None, Tensor | None]:
    if for_bias and d.layer_bias is None:
        return steps.weight_and_bias_gradient(d.y, x, backends.linear)
    return steps.weight_gradient(d.y, x, backends.linear) if for_weight else None, d.layer_bias


def first_order_only(op: str, gradients: tuple[Tensor | None, ...], *inputs: Tensor) -> tuple[Tensor | None, ...]:
    """Under `create_graph`, tie the gradients to a node that refuses to be differentiated."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return gradients
    return tuple(None if each is None else _Refusal.apply(op, each, *inputs) for each in gradients)


class _Refusal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: str, gradient: Tensor, *inputs: Tensor) -> Tensor:
        ctx.op = op
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        refuse_second_derivative(ctx.op)()


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        cast, ctx.backends = weight.to(x.dtype), rest[-1]
        outputs, for_norm = layer_forward(x, cast, bias, AddNorm(*rest[:-1]), rest[-1])
        ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, weight, cast, *for_norm)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, cast, *for_norm = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        with torch.no_grad():
            d = norm_backward(d_outputs, for_norm, ctx.backends)
            d_x = steps.multiply(d.y, cast.T, None, ctx.backends.linear) if for_x else None
            d_parameters = parameter_gradients(d, x, for_weight, for_bias, ctx.backends)
        gradients = d_x, *d_parameters, d.residual, d.weight, d.bias, None, None, None
        return first_order_only("linear", gradients, x, weight, *d_outputs, *for_norm)
