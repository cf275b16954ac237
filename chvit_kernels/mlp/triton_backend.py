"""The Triton backend of `mlp`: buffers, tiles and grids."""

import torch
import triton
from torch import Tensor

from chvit_kernels.linear.triton_backend import Product
from chvit_kernels.mlp.kernels import mlp_backward, mlp_forward
from chvit_kernels.runtime import fresh


def forward(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    rows, (units, width) = len(x), weight1.shape
    launch = Product(mlp_forward, x, units, width)
    hidden, pre = fresh((rows, units), x), fresh((rows if keep else 0, units), x)
    operands = launch.operand(x, launch.m, launch.k), launch.operand(weight1, launch.n, launch.k)
    grid = (triton.cdiv(rows, launch.m) * triton.cdiv(units, launch.n),)
    launch(grid, *operands, bias1.contiguous(), hidden, pre if keep else None, rows)
    return hidden, pre


def backward(d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, (width, units) = len(d_y), weight2.shape
    launch = Product(mlp_backward, d_y, units, width)
    d_pre, hidden = fresh(pre.shape, pre), fresh(pre.shape, pre)
    d_bias = fresh((triton.cdiv(rows, launch.m), units), pre, torch.float32)
    operands = launch.operand(d_y, launch.m, launch.k), launch.operand(weight2, launch.k, launch.n)
    launch((len(d_bias) * triton.cdiv(units, launch.n),), *operands, pre.contiguous(), d_pre, hidden, d_bias, rows)
    return d_pre, hidden, d_bias.sum(0)
