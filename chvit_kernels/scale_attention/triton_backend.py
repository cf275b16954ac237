"""The Triton backend of `scale_attention`: buffers, tiles and grids."""

import functools
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.launching import Launcher, dot_precision, tile_side
from chvit_kernels.runtime import fresh
from chvit_kernels.scale_attention.kernels import Strides, scale_backward, scale_forward
from chvit_kernels.scale_attention.layout import new_gradients, split


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(3) == 1 else x.contiguous()


@functools.cache
def _launcher(
    kernel: Any,
    device: torch.device,
    dtype: torch.dtype,
    precision: str,
    queries: int,
    keys: int,
    heads: int,
    size: int,
) -> Launcher:
    block_q, block_k, block_d = map(tile_side, (queries, keys, size))
    if dtype == torch.float32:  # Exact products run on FMAs, with their operands in registers.
        block_q, warps = 16, min(8, max(2, block_k * block_d // 512))
    else:
        block_q, warps = min(block_q, 32 if kernel is scale_backward and block_k > 64 else 128), block_k // 16
    return Launcher(
        kernel, device, H=heads, D=size, QUERIES=queries, KEYS=keys,
        BLOCK_Q=block_q, BLOCK_K=block_k, BLOCK_D=block_d, PRECISION=precision, num_warps=warps, num_stages=1,
    )  # fmt: skip


def _launch(kernel: Any, tensors: tuple[Tensor, ...], scale: float) -> None:
    q, k, *_ = tensors
    if q.numel():
        patches, queries, heads, size = q.shape
        launch = _launcher(kernel, q.device, q.dtype, dot_precision(q.dtype), queries, k.shape[1], heads, size)
        launch((patches * heads, 1, 1), *tensors, *(Strides(*x.stride()[:3]) for x in tensors), scale)


def forward(packed: Tensor, query: Tensor | None, scale: float) -> Tensor:
    q, k, v = map(_dense, split(packed, query))
    out = fresh(q.shape, q)
    _launch(scale_forward, (q, k, v, out), scale)
    return out


def backward(d_out: Tensor, packed: Tensor, query: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    results, gradients = new_gradients(packed, query)
    _launch(scale_backward, (*map(_dense, (*split(packed, query), d_out)), *gradients), scale)
    return results
