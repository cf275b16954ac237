"""A Transformer's MLP, as the formula reads."""

import torch.nn.functional as F
from torch import Tensor

from chvit_kernels.linear.reference import linear


def mlp(x: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
    return linear(F.gelu(linear(x, weight1, bias1)), weight2, bias2)
