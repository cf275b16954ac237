"""The residual add and LayerNorm."""

from torch import Tensor

from chvit_kernels.chain import passes
from chvit_kernels.chain.layout import Links, check_norm, check_rows


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    eps: float = 1e-6,
    scale: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Return `(layer_norm(total), total)`, where `total = scale * x + residual`.

    `x` and `residual` are [..., D], `weight` and `bias` [D]. `scale` is [...], one constant per row, as drop-path
    needs. `total` has the wider dtype of `x` and `residual`. The norm has the dtype of `x`, or autocast's, so that
    the next matrix product reads it as it is.
    """
    op, norm = "add_layer_norm", (residual, weight, bias, scale)
    check_norm(op, x, check_rows(op, x), *norm)
    return passes.run(op, Links(x, None, None, None, None, *norm), backend, eps)
