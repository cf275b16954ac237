"""Linear layers by a library's matrix product: PyTorch's own, which is cuBLAS on a GPU, or oneDNN."""

from collections.abc import Callable

import torch
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.linear import reference
from chvit_kernels.runtime import capability, without_autocast

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@without_autocast
def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return reference.linear(x, weight, bias)


@without_autocast
def onednn_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn.product(x, weight, None if bias is None else bias.to(x.dtype))


def column_sums(d_y: Tensor) -> Tensor:
    return d_y.sum(0, dtype=torch.promote_types(d_y.dtype, torch.float32))


def weight_gradient(multiply: Product, d_y: Tensor, x: Tensor) -> Tensor:
    """`d_y.T @ x`, in float32 at least."""
    wide = torch.promote_types(x.dtype, torch.float32)
    if x.is_cuda and x.dtype != wide and torch.version.hip is None and capability(x.device) >= (8, 0):
        return torch.mm(d_y.T, x, out_dtype=wide)  # cuBLAS writes its float32 sums as they are, with no cast after it.
    if multiply is onednn_product and d_y.shape[1] > x.shape[1]:  # It copies its first operand, so give it the smaller.
        return multiply(x.T, d_y.T, None).T.contiguous().to(wide)
    return multiply(d_y.T, x.T, None).to(wide)


def gradients(multiply: Product, d_y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the weight and the bias."""
    return weight_gradient(multiply, d_y, x), column_sums(d_y)
