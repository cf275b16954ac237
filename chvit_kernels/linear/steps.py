"""The steps of a linear layer's two passes, as `torch.library` ops with their dispatch. Each reads the tokens once.

They have no autograd of their own: `op.py` and the MLP put them together. Matrices have one dtype, biases may be wider,
and the gradients of parameters are float32 at least, so that no cast follows them.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.backends import Backend, Dispatcher, Trial, accepts_all, choose_on_cpu, lazy_backend
from chvit_kernels.layer_norm import op as layer_norm
from chvit_kernels.linear import torch_backend
from chvit_kernels.linear.layout import AddNorm
from chvit_kernels.linear.torch_backend import Product
from chvit_kernels.runtime import bucket, random_like, triton_declines

_KERNELS = "chvit_kernels.linear.triton_backend"
_WORTH_CHOOSING = 1 << 24  # multiplications; below this, a product on a CPU takes well under a millisecond
_WIDEST_FUSED_ROW = 512
_TRIAL_ROWS = 1 << 15  # Past the caches, and no threat to the model's memory.


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


@torch.library.custom_op("chvit::linear", mutates_args=())
def multiply(x: Tensor, weight: Tensor, bias: Tensor | None, backend: str) -> Tensor:
    """`x @ weight.T + bias`"""
    return _library(backend, x, weight)(x, weight, bias)


@multiply.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


@torch.library.custom_op("chvit::weight_gradient", mutates_args=())
def weight_gradient(d_y: Tensor, x: Tensor, backend: str) -> Tensor:
    return torch_backend.weight_gradient(_library(backend, x, _weight_like(d_y, x)), d_y, x)


@weight_gradient.register_fake
def _(d_y: Tensor, x: Tensor, backend: str) -> Tensor:
    return x.new_empty(d_y.shape[1], x.shape[1], dtype=_wide(x))


@torch.library.custom_op("chvit::weight_and_bias_gradient", mutates_args=())
def weight_and_bias_gradient(d_y: Tensor, x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return LINEAR.select(backend, x, _weight_like(d_y, x), None).backward(d_y, x)


@weight_and_bias_gradient.register_fake
def _(d_y: Tensor, x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(d_y.shape[1], x.shape[1], dtype=_wide(x)), x.new_empty(d_y.shape[1], dtype=_wide(x))


@torch.library.custom_op(
    "chvit::linear_add_layer_norm",
    mutates_args=(),
    schema="(Tensor x, Tensor weight, Tensor bias, Tensor residual, Tensor norm_weight, Tensor norm_bias, "
    "Tensor? scale, float eps, str backend) -> (Tensor, Tensor, Tensor)",
)
def multiply_add_norm(x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The norm, the total and the statistics, as `add_layer_norm` gives them."""
    args = x, weight, bias, AddNorm(*rest[:-1])
    return ADD_NORM.select(rest[-1], *args).forward(*args)


@multiply_add_norm.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return x.new_empty(residual.shape), total, x.new_empty(x.shape[0], 2, dtype=_wide(total))


def _weight_like(d_y: Tensor, x: Tensor) -> Tensor:
    """The choice of backend needs only the weight's shape and dtype."""
    return x.new_empty(()).expand(d_y.shape[1], x.shape[1])


def _library(backend: str, x: Tensor, weight: Tensor) -> Product:
    """The library for a product that has no epilogue. On a GPU there is only one, so there is nothing to time."""
    if backend == "auto" and not x.is_cpu:
        return torch_backend.product
    return LINEAR.select(backend, x, weight, None).forward


def on_cpu(x: Tensor, weight: Tensor, *_: Any) -> str:
    """One choice of library serves all of a CPU's large products."""
    if len(x) * weight.numel() < _WORTH_CHOOSING or onednn.declines(x):
        return "torch"
    untimed = "onednn" if onednn.expected_to_win() else "torch"
    sizes = (512, 384), (1536, 384)
    return choose_on_cpu(LINEAR, str(x.dtype), untimed, lambda: (*map(x.new_empty, sizes), None))


def products_declines(x: Tensor, weight: Tensor, *rest: Any) -> str | None:
    """The limits that the Triton kernels of all products share."""
    if len(x) >= 2**31 - 2**20 or max(weight.shape) > 2**16:
        return f"x has {len(x)} rows and the weight is {list(weight.shape)}; it takes under 2^31 and up to 65,536"
    return triton_declines(x.device, x.dtype, *(each.dtype for each in rest if isinstance(each, Tensor)))


def shape_class(x: Tensor, weight: Tensor, *_: Any) -> str:
    return f"{x.dtype}, ~{bucket(len(x))} rows, weight {list(weight.shape)}"


def random_layer(x: Tensor, weight: Tensor) -> tuple[Callable[..., Tensor], Tensor, Tensor, Tensor]:
    """For a trial: `draw`, and rows, a weight and a bias whose output is of order 1."""
    draw = random_like(x.device)
    return draw, draw(x[:_TRIAL_ROWS]), draw(weight) * x.shape[1] ** -0.5, draw(weight[:, 0], _wide(x))


def trial_against_torch(dispatcher: Dispatcher, passes: Callable[..., Sequence[Tensor]], *inputs: Any) -> Trial:
    """A trial of `passes(backend, *inputs)`, held to the torch backend in float64."""

    def pairs(results: Sequence[Tensor]) -> Any:
        exact = (x.double() if isinstance(x, Tensor) else x for x in inputs)
        return zip(results, passes(dispatcher.backends["torch"], *exact), strict=True)

    return Trial(lambda backend: passes(backend, *inputs), pairs, inputs[0].dtype)


def _linear_trial(x: Tensor, weight: Tensor, bias: Tensor | None) -> Trial:
    def passes(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor, d_y: Tensor) -> Sequence[Tensor]:
        return backend.forward(x, weight, bias), *backend.backward(d_y, x)

    draw, x, weight, bias = random_layer(x, weight)
    return trial_against_torch(LINEAR, passes, x, weight, bias, draw(bias.expand(len(x), -1), x.dtype))


def example_layer(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.zeros(200, 96, device=device, dtype=dtype)
    return x[:70], x[:192], torch.zeros(192, device=device)


def _by_library(declines: Callable[..., str | None], product: Product) -> Backend:
    return Backend(declines, product, partial(torch_backend.gradients, product))


LINEAR = Dispatcher(
    "linear",
    {
        "triton": lazy_backend(_KERNELS, products_declines),
        "torch": _by_library(accepts_all, torch_backend.product),
        "onednn": _by_library(onednn.declines, torch_backend.onednn_product),
    },
    shape_class,
    _linear_trial,
    example_layer,
    on_cpu,
)


def _unfused(declines: Callable[..., str | None], product: Product, norm_backend: str) -> Backend:
    def forward(x: Tensor, weight: Tensor, bias: Tensor, norm: AddNorm) -> tuple[Tensor, Tensor, Tensor]:
        scale = None if norm.scale is None else norm.scale.contiguous()
        args = product(x, weight, bias), norm.residual, norm.weight, norm.bias, scale, norm.eps, x.dtype
        return layer_norm.DISPATCHER.backends[norm_backend].forward(*args)

    return Backend(declines, forward)


def _cublas_declines(x: Tensor, weight: Tensor, bias: Tensor, norm: AddNorm) -> str | None:
    args = x.new_empty(()).expand_as(norm.residual), *norm, x.dtype
    return layer_norm.DISPATCHER.backends["triton"].declines(*args)


_CUBLAS = _unfused(_cublas_declines, torch_backend.product, "triton")
_FUSED = lazy_backend(_KERNELS, lambda x, weight, bias, norm: products_declines(x, weight, bias, *norm), "norm_")


def _triton_for(weight: Tensor) -> Backend:
    """A program holds whole rows. Wider ones take the Triton norm after cuBLAS, so that any model runs on "triton"."""
    return _FUSED if len(weight) <= _WIDEST_FUSED_ROW else _CUBLAS


def _add_norm_class(x: Tensor, weight: Tensor, bias: Tensor, norm: AddNorm) -> str:
    return f"{shape_class(x, weight)}, into {norm.residual.dtype}, scaled={norm.scale is not None}"


def _add_norm_trial(x: Tensor, weight: Tensor, bias: Tensor, norm: AddNorm) -> Trial:
    def passes(backend: Backend, x: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> Sequence[Tensor]:
        return backend.forward(x, weight, bias, AddNorm(*rest))

    draw, x, weight, bias = random_layer(x, weight)
    rest = draw(norm.residual[: len(x)]), draw(norm.weight), draw(norm.bias)
    scale = None if norm.scale is None else draw(norm.scale[: len(x)])
    return trial_against_torch(ADD_NORM, passes, x, weight, bias, *rest, scale, norm.eps)


def _add_norm_example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    x, weight, bias = example_layer(device, dtype)
    return x, weight, bias, AddNorm(bias.repeat(len(x), 1), bias, bias, bias[: len(x)], 1e-6)


ADD_NORM = Dispatcher(
    "linear_add_layer_norm",
    {
        "triton": Backend(
            lambda *args: _triton_for(args[1]).declines(*args), lambda *args: _triton_for(args[1]).forward(*args)
        ),
        "cublas": _CUBLAS,
        "torch": _unfused(accepts_all, torch_backend.product, "torch"),
        "onednn": _unfused(onednn.declines, torch_backend.onednn_product, "torch"),
    },
    _add_norm_class,
    _add_norm_trial,
    _add_norm_example,
    on_cpu,
)
