"""The chain's steps on a CPU: a library's matrix product, then one pass of chvit's own over its rows."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels import cpu, onednn
from chvit_kernels.chain import torch_backend
from chvit_kernels.runtime import fresh


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (torch_backend.onednn_product if onednn.pays(x, weight) else torch_backend.product)(x, weight, bias)


def hidden_forward(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    pre = product(x, weight1, None).contiguous()
    hidden = fresh(pre.shape, pre) if keep else pre
    _run("gelu_forward", pre, bias1, hidden)
    return hidden, pre if keep else None


def hidden_backward(d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    d_pre, hidden, sums = product(d_y, weight2.T, None).contiguous(), fresh(pre.shape, pre), _partial_sums(pre)
    _run("gelu_backward", d_pre, pre, hidden, sums)
    return d_pre, hidden, sums.sum(0)


def norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    results = fresh(x.shape, x), fresh(x.shape, x), fresh((len(x), 2), x)
    _run("norm_forward", x, residual, weight, bias, scale, *results, numbers=(eps,))
    return results


def norm_backward(
    d_normed: Tensor, d_total: Tensor, total: Tensor, stats: Tensor,
    weight: Tensor, scale: Tensor | None, x_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_x, d_residual, sums = fresh(total.shape, total), fresh(total.shape, total), _partial_sums(total, 3)
    _run("norm_backward", d_normed, d_total, total, stats, weight, scale, d_x, d_residual, sums)
    return d_x.to(x_dtype), d_residual, sums.sum(0)


def _partial_sums(rows: Tensor, *kinds: int) -> Tensor:
    return fresh((-(-len(rows) // cpu.extension().CHUNK_ROWS), *kinds, rows.shape[1]), rows)


def _run(kernel: str, *tensors: Any, numbers: tuple[float, ...] = ()) -> None:
    """The first of `tensors` is [T, width]. The results among them are dense float32, and so are not copied."""
    dense = [None if x is None else x.float().contiguous() for x in tensors]
    addresses = [0 if x is None else x.data_ptr() for x in dense]
    getattr(cpu.extension(), kernel)(cpu.team(), *tensors[0].shape, *addresses, *numbers)
