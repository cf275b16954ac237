"""A linear layer, alone and with the residual add and LayerNorm in its epilogue."""

from torch import Tensor

from chvit_kernels.chain import passes
from chvit_kernels.chain.layout import Links, check_layer, check_norm, check_rows


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str = "auto") -> Tensor:
    """`x @ weight.T + bias`: [..., K] and [N, K] -> [..., N], in the dtype of `x` or of autocast.

    The bias gradient comes out of the product that gives the weight's.
    """
    check_layer("linear", x, check_rows("linear", x), weight, bias)
    return passes.run("linear", Links(x, weight=weight, bias=bias), backend)


def linear_add_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    residual: Tensor, norm_weight: Tensor, norm_bias: Tensor | None,
    *, eps: float = 1e-6, scale: Tensor | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`add_layer_norm(linear(x, weight, bias), residual, norm_weight, norm_bias)`, with the norm in the epilogue."""
    op, norm = "linear_add_layer_norm", (residual, norm_weight, norm_bias, scale)
    check_norm(op, x, check_layer(op, x, check_rows(op, x), weight, bias), *norm, "norm_")
    return passes.run(op, Links(x, None, None, weight, bias, *norm), backend, eps)
