"""A Transformer's MLP, alone and with the residual add and LayerNorm in its second layer's epilogue."""

from torch import Tensor

from chvit_kernels.chain import passes
from chvit_kernels.chain.layout import Links, check_layer, check_norm, check_rows


def mlp(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None, *, backend: str = "auto"
) -> Tensor:
    """`linear(gelu(linear(x, weight1, bias1)), weight2, bias2)` with the erf GELU: [..., K] -> [..., N].

    It computes in the dtype of `x` or of autocast, and keeps one wide activation for the backward pass, not two.
    """
    _check("mlp", x, weight1, bias1, weight2, bias2)
    return passes.run("mlp", Links(x, weight1, bias1, weight2, bias2), backend)


def mlp_add_layer_norm(
    x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None,
    residual: Tensor, norm_weight: Tensor, norm_bias: Tensor | None,
    *, eps: float = 1e-6, scale: Tensor | None = None, backend: str = "auto",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`add_layer_norm(mlp(x, ...), residual, norm_weight, norm_bias)`, with the norm in the second layer's epilogue."""
    op, layers, norm = "mlp_add_layer_norm", (weight1, bias1, weight2, bias2), (residual, norm_weight, norm_bias, scale)
    check_norm(op, x, _check(op, x, *layers), *norm, "norm_")
    return passes.run("mlp", Links(x, *layers, *norm), backend, eps)


def _check(op: str, x: Tensor, weight1: Tensor, bias1: Tensor | None, weight2: Tensor, bias2: Tensor | None) -> int:
    units = check_layer(op, x, check_rows(op, x), weight1, bias1, "1")
    return check_layer(op, x, units, weight2, bias2, "2")
