"""The backends of the chain's four kinds of step, and what the choice among them needs to know."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import cpu, onednn
from chvit_kernels.backends import Backend, accepts_all, lazy_backend
from chvit_kernels.chain import cpu_backend, torch_backend
from chvit_kernels.chain.torch_backend import Product, onednn_product, product
from chvit_kernels.dispatch import Dispatcher
from chvit_kernels.runtime import bucket, triton_declines, wide
from chvit_kernels.trial import TIMED_LATE_BYTES, Maker

_KERNELS = "chvit_kernels.chain.triton_backend"
_WIDEST_ROW, _WIDEST_FUSED_ROW = 8192, 512


def _by_library(forward: Callable[..., Any], backward: Callable[..., Any]) -> dict[str, Backend]:
    """For passes whose first argument is the matrix product to use."""
    libraries: dict[str, Any] = {"torch": (accepts_all, product), "onednn": (onednn.declines, onednn_product)}
    return {
        name: Backend(declines, partial(forward, multiply), partial(backward, multiply))
        for name, (declines, multiply) in libraries.items()
    }


def _library_on_cpu(x: Tensor, weight: Tensor, *_: Any) -> str:
    return "onednn" if onednn.pays(x, weight) else "torch"


def _on_cpu(*args: Any) -> str:
    return "cpu" if cpu.expected_to_win(*args) else _library_on_cpu(*args)


def _product_declines(x: Tensor, weight: Tensor, *rest: Any) -> str | None:
    """The limits that the Triton kernels of all products share."""
    if len(x) >= 2**31 - 2**20 or max(weight.shape) > 2**16:
        return f"x has {len(x)} rows and the weight is {list(weight.shape)}; it takes under 2^31 and up to 65,536"
    return triton_declines(x.device, x.dtype, *(each.dtype for each in rest if isinstance(each, Tensor)))


def _product_class(x: Tensor, weight: Tensor, *_: Any) -> str:
    return f"{x.dtype}, ~{bucket(len(x))} rows, weight {list(weight.shape)}"


def _sample_layer(make: Maker, x: Tensor, weight: Tensor, outputs_per_unit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, a weight and a bias whose output is of order 1. A pass holds `outputs_per_unit` values for each unit."""
    units, width = weight.shape
    rows = make.rows(len(x), x.itemsize * (width + outputs_per_unit * units))
    return make.like(x, rows), make.normal(x.dtype, units, width) * width**-0.5, make.normal(wide(x.dtype), units)


def _example_layer(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.zeros(200, 96, device=device, dtype=dtype)
    return x[:70], x[:192], torch.zeros(192, device=device)


# A linear layer: forward(x, weight, bias) -> y, and backward(d_y, x) -> the gradients of the weight and the bias.


def _sample_linear(make: Maker, x: Tensor, weight: Tensor, bias: Tensor | None) -> Sequence[Tensor]:
    layer = _sample_layer(make, x, weight, 2)
    return *layer, make.normal(x.dtype, len(layer[0]), len(weight))


LINEAR = Dispatcher(
    "linear",
    {
        # With no epilogue to add, cuBLAS does the forward product.
        "triton": lazy_backend(_KERNELS, _product_declines, "layer_")._replace(forward=product),
        **_by_library(lambda multiply, *layer: multiply(*layer), torch_backend.layer_backward),
    },
    _product_class,
    _sample_linear,
    lambda backend, x, weight, bias, d_y: (backend.forward(x, weight, bias), *backend.backward(d_y, x)),
    lambda device, dtype: [_example_layer(device, dtype)],
    _library_on_cpu,
    TIMED_LATE_BYTES,
)

# The layer with GELU: forward(x, weight1, bias1, keep) -> hidden, and `pre` if `keep`;
# backward(d_y, weight2, pre) -> the gradient of `pre`, `hidden` again, and the gradient of bias1.


def _sample_hidden(make: Maker, x: Tensor, weight1: Tensor, bias1: Tensor | None, keep: bool) -> Sequence[Any]:
    x, weight1, bias1 = _sample_layer(make, x, weight1, 5 if keep else 1)
    return x, weight1, bias1, weight1.T.contiguous() if keep else None


def _hidden_passes(backend: Backend, x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor | None) -> Any:
    hidden, pre = backend.forward(x, weight1, bias1, weight2 is not None)
    return (hidden,) if weight2 is None else (hidden, pre, *backend.backward(x, weight2, pre))


HIDDEN = Dispatcher(
    "mlp",
    {
        "triton": lazy_backend(_KERNELS, _product_declines, "hidden_"),
        "cpu": Backend(cpu.declines, cpu_backend.hidden_forward, cpu_backend.hidden_backward),
        **_by_library(torch_backend.hidden_forward, torch_backend.hidden_backward),
    },
    lambda x, weight1, bias1, keep: f"{_product_class(x, weight1)}, {'both passes' if keep else 'forward'}",
    _sample_hidden,
    _hidden_passes,
    lambda device, dtype: [(*_example_layer(device, dtype), keep) for keep in (True, False)],
    _on_cpu,
)

# The add and the norm: forward(x, residual, weight, bias, scale, eps, dtype) -> normed, total, and stats [T, 2], each
# row's mean and one over its standard deviation; backward(d_normed, d_total, total, stats, weight, scale, x_dtype) ->
# the gradients of x and the residual, and [3, D]: those of the weight and the bias, and the first summed over its rows.


def _norm_declines(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> str | None:
    if residual.shape[1] > _WIDEST_ROW:
        return f"rows are {residual.shape[1]} wide, and it takes up to {_WIDEST_ROW}"
    return triton_declines(x.device, x.dtype, residual.dtype, weight.dtype, bias.dtype, rest[-1])


def _norm_class(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, *rest: Any) -> str:
    total = torch.promote_types(x.dtype, residual.dtype)
    return f"{x.dtype} into {total}, {rest[-1]} out, ~{bucket(len(x))} x {x.shape[1]}, scaled={scale is not None}"


def _sample_norm(
    make: Maker, x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Any, eps: float, dtype: torch.dtype
) -> Sequence[Any]:
    rows, total = make.rows(len(x), 40 * x.shape[1]), torch.promote_types(x.dtype, residual.dtype)
    inputs = make.like(x, rows), make.like(residual, rows), make.like(weight), make.like(bias), make.like(scale, rows)
    return make.normal(dtype, rows, x.shape[1]), make.normal(total, rows, x.shape[1]), *inputs


def _norm_passes(backend: Backend, d_normed: Tensor, d_total: Tensor, *inputs: Any) -> Sequence[Tensor]:
    x, _, weight, _, scale = inputs
    normed, total, stats = backend.forward(*inputs, 1e-6, d_normed.dtype)
    return normed, total, *backend.backward(d_normed, d_total, total, stats, weight, scale, x.dtype)


def _norm_examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    residual = torch.zeros(70, 384, device=device)
    return [(residual.to(dtype), residual, residual[0], residual[0], residual[:, 0].contiguous(), 1e-6, dtype)]


NORM = Dispatcher(
    "add_layer_norm",
    {
        "triton": lazy_backend(_KERNELS, _norm_declines, "norm_"),
        "cpu": Backend(cpu.declines, cpu_backend.norm_forward, cpu_backend.norm_backward),
        "torch": Backend(accepts_all, torch_backend.norm_forward, torch_backend.norm_backward),
    },
    _norm_class,
    _sample_norm,
    _norm_passes,
    _norm_examples,
    lambda *args: "cpu" if cpu.expected_to_win(*args) else "torch",
    TIMED_LATE_BYTES,
)

# A linear layer with the add and the norm in its epilogue:
# forward(x, weight, bias, residual, norm_weight, norm_bias, scale, eps) -> normed, total and stats.


def _then_norm(declines: Callable[..., str | None], multiply: Product, norm_backend: str) -> Backend:
    def forward(x: Tensor, weight: Tensor, bias: Tensor, *norm: Any) -> Any:
        return NORM.backends[norm_backend].forward(multiply(x, weight, bias), *norm, x.dtype)

    return Backend(declines, forward)


_CUBLAS = _then_norm(lambda x, weight, bias, *norm: _norm_declines(x, *norm, x.dtype), product, "triton")
_FUSED = lazy_backend(_KERNELS, _product_declines, "fused_")


def _triton_for(x: Tensor, weight: Tensor, *_: Any) -> Backend:
    """A program holds whole rows. Wider ones take the Triton norm after cuBLAS, so that any model runs on "triton"."""
    return _FUSED if weight.shape[0] <= _WIDEST_FUSED_ROW else _CUBLAS


def _fused_class(x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *norm: Any) -> str:
    return f"{_product_class(x, weight)}, into {residual.dtype}, scaled={norm[2] is not None}"


def _sample_fused(make: Maker, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor, *norm: Any) -> Sequence[Any]:
    layer, (norm_weight, norm_bias, scale, eps) = _sample_layer(make, x, weight, 8), norm
    rows = len(layer[0])
    return *layer, make.like(residual, rows), make.like(norm_weight), make.like(norm_bias), make.like(scale, rows), eps


def _fused_examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    x, weight, bias = _example_layer(device, dtype)
    return [(x, weight, bias, bias.repeat(len(x), 1), bias, bias, bias[: len(x)], 1e-6)]


LINEAR_NORM = Dispatcher(
    "linear_add_layer_norm",
    {
        "triton": Backend(
            lambda *args: _triton_for(*args).declines(*args), lambda *args: _triton_for(*args).forward(*args)
        ),
        "cublas": _CUBLAS,
        "cpu": _then_norm(cpu.declines, cpu_backend.product, "cpu"),
        "torch": _then_norm(accepts_all, product, "torch"),
        "onednn": _then_norm(onednn.declines, onednn_product, "torch"),
    },
    _fused_class,
    _sample_fused,
    lambda backend, *args: backend.forward(*args),
    _fused_examples,
    _on_cpu,
)
