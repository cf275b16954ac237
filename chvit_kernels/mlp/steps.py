"""The two steps of an MLP that touch its wide activations, as `torch.library` ops with their dispatch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.backends import Backend, Dispatcher, Trial, accepts_all, lazy_backend
from chvit_kernels.linear import steps as linear
from chvit_kernels.linear.torch_backend import Product, onednn_product, product
from chvit_kernels.mlp import torch_backend


@torch.library.custom_op("chvit::mlp_hidden", mutates_args=())
def hidden(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool, backend: str) -> tuple[Tensor, Tensor]:
    """`gelu(pre)` for `pre = x @ weight1.T + bias1`, and `pre`, which has no rows unless `keep`."""
    return DISPATCHER.select(backend, x, weight1, bias1, keep).forward(x, weight1, bias1, keep)


@hidden.register_fake
def _(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool, backend: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight1.shape[0]), x.new_empty(x.shape[0] if keep else 0, weight1.shape[0])


@torch.library.custom_op("chvit::mlp_hidden_backward", mutates_args=())
def hidden_backward(d_y: Tensor, weight2: Tensor, pre: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """From the gradient of the MLP's output: that of `pre`, `gelu(pre)` again, and the gradient of the first bias."""
    return DISPATCHER.select(backend, d_y, weight2.T, None, True).backward(d_y, weight2, pre)


@hidden_backward.register_fake
def _(d_y: Tensor, weight2: Tensor, pre: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    d_bias = pre.new_empty(pre.shape[1], dtype=torch.promote_types(pre.dtype, torch.float32))
    return pre.new_empty(pre.shape), pre.new_empty(pre.shape), d_bias


def _trial(x: Tensor, weight1: Tensor, bias1: Tensor | None, keep: bool) -> Trial:
    def passes(backend: Backend, x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor) -> Sequence[Tensor]:
        activated, pre = backend.forward(x, weight1, bias1, keep)
        return (activated, pre, *backend.backward(x, weight2, pre)) if keep else (activated,)

    _, x, weight1, bias1 = linear.random_layer(x, weight1)
    return linear.trial_against_torch(DISPATCHER, passes, x, weight1.contiguous(), bias1, weight1.T.contiguous())


def _shape_class(x: Tensor, weight1: Tensor, bias1: Tensor | None, keep: bool) -> str:
    return f"{linear.shape_class(x, weight1)}, {'both passes' if keep else 'forward'}"


def _example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    return *linear.example_layer(device, dtype), True


def _unfused(declines: Callable[..., str | None], multiply: Product) -> Backend:
    return Backend(declines, partial(torch_backend.forward, multiply), partial(torch_backend.backward, multiply))


DISPATCHER = Dispatcher(
    "mlp",
    {
        "triton": lazy_backend("chvit_kernels.mlp.triton_backend", linear.products_declines),
        "torch": _unfused(accepts_all, product),
        "onednn": _unfused(onednn.declines, onednn_product),
    },
    _shape_class,
    _trial,
    _example,
    linear.on_cpu,
)
