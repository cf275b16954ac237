"""The arguments that the backends of a linear layer share."""

from typing import NamedTuple

from torch import Tensor


class AddNorm(NamedTuple):
    """What follows a layer with output y: `total = scale * y + residual`, and the LayerNorm of `total`."""

    residual: Tensor  # [T, N]
    weight: Tensor  # [N]
    bias: Tensor  # [N]
    scale: Tensor | None  # [T]
    eps: float
