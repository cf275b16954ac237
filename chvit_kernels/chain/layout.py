"""The links of the chain, and the checks of their tensors."""

from typing import Any, NamedTuple

from torch import Tensor

from chvit_kernels.checks import check_devices, check_float, check_shape


class Links(NamedTuple):
    """The tensors of the links, which are None for a link that is left out. `x` is [..., K].

    hidden = gelu(x @ weight1.T + bias1);  y = hidden @ weight.T + bias;  total = scale * y + residual;
    normed = layer_norm(total) * norm_weight + norm_bias
    """

    x: Tensor
    weight1: Any = None
    bias1: Any = None
    weight: Any = None
    bias: Any = None
    residual: Any = None
    norm_weight: Any = None
    norm_bias: Any = None
    scale: Any = None


def with_bias(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """For the kernels that always add one."""
    return weight, weight.new_zeros(weight.shape[0]) if bias is None else bias


def check_rows(op: str, x: Tensor) -> int:
    """Check `x`, and give its width."""
    check_float(op, "x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"{op}: x has shape {list(x.shape)}; it needs [..., K] with K of 1 or more")
    return x.shape[-1]


def check_layer(op: str, x: Tensor, inputs: int, weight: Tensor, bias: Tensor | None, number: str = "") -> int:
    """Check a layer that takes `inputs` values for each row of `x`, and give its outputs."""
    weight_name, bias_name = "weight" + number, "bias" + number
    check_float(op, weight_name, weight)
    shape = weight.shape
    if len(shape) != 2 or shape[0] == 0 or shape[1] != inputs:
        raise ValueError(f"{op}: {weight_name} has shape {list(shape)}; it needs [N, {inputs}]")
    if bias is not None:
        check_shape(op, bias_name, bias, (shape[0],))
    check_devices(op, **{"x": x, weight_name: weight, bias_name: bias})
    return shape[0]


def check_norm(
    op: str,
    x: Tensor,
    width: int,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    of: str = "",
) -> None:
    """Check the add and the norm of `width` values for each row of `x`. `of` opens the names of weight and bias."""
    rows, weight_name, bias_name = tuple(x.shape)[:-1], of + "weight", of + "bias"
    check_shape(op, "residual", residual, (*rows, width))
    check_shape(op, weight_name, weight, (width,))
    if bias is not None:
        check_shape(op, bias_name, bias, (width,))
    if scale is not None:
        check_shape(op, "scale", scale, rows)
        if scale.requires_grad:
            raise ValueError(f"{op}: scale requires a gradient; it needs a constant, so multiply x by it yourself")
    check_devices(op, **{"x": x, "residual": residual, weight_name: weight, bias_name: bias, "scale": scale})
