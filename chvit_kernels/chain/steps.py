"""The steps of the chain's two passes. Each reads the tokens once, and `choices.py` says what it takes and gives.

Matrices have one dtype, biases may be wider, and the gradients of parameters are float32 at least, so that no cast
follows them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.chain import torch_backend
from chvit_kernels.chain.choices import HIDDEN, LINEAR, LINEAR_NORM, NORM
from chvit_kernels.chain.torch_backend import Product
from chvit_kernels.dispatch import Dispatcher
from chvit_kernels.op import Step
from chvit_kernels.runtime import wide


class ChainStep(Step):
    """A step that takes the backend asked for the op `op`. `select(backend, *inputs)` gives the function of them."""

    def __init__(
        self,
        name: str,
        inputs: str,
        results: int,
        op: Dispatcher,
        select: Callable[..., Any],
        empty: Callable[..., Any],
    ) -> None:
        super().__init__(name, inputs, results, lambda *flat: select(flat[-1], *flat[:-1])(*flat[:-1]), empty)
        self.op, self.select = op.name, select


def _forward_of(dispatcher: Dispatcher) -> tuple[Dispatcher, Callable[..., Any]]:
    return dispatcher, lambda backend, *inputs: dispatcher.select(backend, *inputs).forward


@functools.lru_cache(maxsize=64)
def _weight_like(units: int, width: int) -> Tensor:
    """A backward step takes the backend of its forward one, whose choice needs only the weight's shape."""
    return torch.empty(units, width, dtype=torch.float32, device="meta")


def _library(backend: str, x: Tensor, units: int) -> Product:
    """The library for a product that has no epilogue. On a GPU there is only one, so there is nothing to time."""
    if backend == "auto" and x.is_cuda:
        return torch_backend.product
    product = LINEAR.select(backend, x, _weight_like(units, x.shape[1]), None)
    return torch_backend.onednn_product if product is LINEAR.backends["onednn"] else torch_backend.product


def _empty_layer_gradients(d_y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    return tuple(x.new_empty(d_y.shape[1], *rest, dtype=wide(x.dtype)) for rest in (x.shape[1:], ()))  # type: ignore


def _empty_norm(x: Tensor, residual: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    total = x.new_empty(residual.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    return x.new_empty(total.shape, dtype=dtype), total, x.new_empty(x.shape[0], 2, dtype=wide(total.dtype))


def _empty_hidden(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    shape = x.shape[0], weight1.shape[0]
    return x.new_empty(shape), x.new_empty(shape) if keep else None


def _empty_hidden_gradients(d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape), pre.new_empty(pre.shape[1], dtype=wide(pre.dtype))


def _empty_norm_gradients(d_normed: Tensor, d_total: Tensor, total: Tensor, stats: Tensor, *rest: Any) -> Any:
    return (
        total.new_empty(total.shape, dtype=rest[-1]),
        total.new_empty(total.shape),
        stats.new_empty(3, total.shape[1]),
    )


def _layer_backward(backend: str, d_y: Tensor, x: Tensor) -> Any:
    return LINEAR.select(backend, x, _weight_like(d_y.shape[1], x.shape[1]), None).backward


def _hidden_backward(backend: str, d_y: Tensor, weight2: Tensor, pre: Tensor) -> Any:
    return HIDDEN.select(backend, d_y, _weight_like(pre.shape[1], d_y.shape[1]), None, True).backward


def _norm_backward(backend: str, d_normed: Tensor, d_total: Tensor, total: Tensor, *rest: Any) -> Any:
    _, weight, scale, _ = rest
    return NORM.select(backend, d_normed, total, weight, weight, scale, 1e-6, d_normed.dtype).backward


_LAYER, _PAIR = "Tensor x, Tensor weight, Tensor? bias", "Tensor d_y, Tensor x"
_ADD_NORM = "Tensor residual, Tensor norm_weight, Tensor norm_bias, Tensor? scale, float eps"

multiply = ChainStep(
    "linear",
    _LAYER,
    1,
    LINEAR,
    lambda backend, x, weight, bias: _library(backend, x, weight.shape[0]),
    lambda x, weight, bias: x.new_empty(x.shape[0], weight.shape[0]),
)
weight_gradient = ChainStep(
    "weight_gradient",
    _PAIR,
    1,
    LINEAR,
    lambda backend, d_y, x: functools.partial(torch_backend.weight_gradient, _library(backend, x, d_y.shape[1])),
    lambda d_y, x: _empty_layer_gradients(d_y, x)[0],
)
layer_backward = ChainStep("weight_and_bias_gradient", _PAIR, 2, LINEAR, _layer_backward, _empty_layer_gradients)
hidden = ChainStep("mlp_hidden", f"{_LAYER}, bool keep", 2, *_forward_of(HIDDEN), _empty_hidden)
hidden_backward = ChainStep(
    "mlp_hidden_backward",
    "Tensor d_y, Tensor weight2, Tensor pre",
    3,
    HIDDEN,
    _hidden_backward,
    _empty_hidden_gradients,
)
multiply_add_norm = ChainStep(
    "linear_add_layer_norm",
    f"{_LAYER}, {_ADD_NORM}",
    3,
    *_forward_of(LINEAR_NORM),
    lambda x, weight, bias, residual, *_: _empty_norm(x, residual, x.dtype),
)
add_norm = ChainStep(
    "add_layer_norm",
    f"Tensor x, {_ADD_NORM}, ScalarType dtype",
    3,
    *_forward_of(NORM),
    lambda x, residual, *rest: _empty_norm(x, residual, rest[-1]),
)
norm_backward = ChainStep(
    "add_layer_norm_backward",
    "Tensor d_normed, Tensor d_total, Tensor total, Tensor stats, Tensor weight, Tensor? scale, ScalarType x_dtype",
    3,
    NORM,
    _norm_backward,
    _empty_norm_gradients,
)
