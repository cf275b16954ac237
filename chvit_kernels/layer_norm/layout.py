"""What the backends of `add_layer_norm` keep for the backward pass."""

from typing import NamedTuple

from torch import Tensor


class Saved(NamedTuple):
    total: Tensor  # [T, D]
    stats: Tensor  # [T, 2]: each row's mean, and one over its standard deviation
    weight: Tensor
    scale: Tensor | None
