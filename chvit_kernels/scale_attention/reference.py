"""Scale attention, as the formula reads. The arguments are those of `layout`."""

from torch import Tensor

from chvit_kernels.attention.reference import attend
from chvit_kernels.scale_attention.layout import split


def scale_attention(packed: Tensor, query: Tensor | None, scale: float) -> Tensor:
    return attend(*split(packed, query), scale).contiguous()
