"""The MLP unfused: a library's matrix product, and a pass of its own for GELU and for the bias gradient."""

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels.linear.torch_backend import Product, column_sums


def forward(multiply: Product, x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool) -> tuple[Tensor, Tensor]:
    pre = multiply(x, weight1, bias1)
    return (F.gelu(pre), pre) if keep else (torch.ops.aten.gelu_(pre), pre.new_empty(0, pre.shape[1]))


def backward(multiply: Product, d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    d_pre = torch.ops.aten.gelu_backward(multiply(d_y, weight2.T, None), pre)
    return d_pre, F.gelu(pre), column_sums(d_pre)
