"""The chain's forward and backward pass, for whichever links it has."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels.backends import record
from chvit_kernels.chain import reference, steps
from chvit_kernels.chain.layout import Links, with_bias
from chvit_kernels.op import Results, first_order, needs_gradient, request
from chvit_kernels.runtime import autocast_dtype, cast

_STEPS = "mlp", "linear", "linear_add_layer_norm", "add_layer_norm"

FEWEST_FUSED_WEIGHTS = 1 << 15  # on a CPU


def run(op: str, links: Links, backend: str, eps: float = 0.0) -> Any:
    """The output of checked `links`: y, or with a residual the pair of normed and total. `op` is one of `_STEPS`."""
    own, *backends = request((op, *_STEPS), backend, links)
    links = _with_biases(links)
    dtype, first = autocast_dtype(links.x), links.weight if links.weight1 is None else links.weight1
    if first is not None and (own == "reference" or is_too_small(own, links.x, first)):
        record(op, "torch" if own == "auto" else own)
        y = reference.layers(cast(links.x, dtype), *links[1:5])
        if links.residual is None:
            return y
        links, first = Links(y, None, None, None, None, *links[5:]), None
    if own == "reference":
        return reference.add_layer_norm(links.x, *links[5:], eps, dtype)
    rows = _as_rows(links if first is None else links._replace(x=cast(links.x, dtype)))
    if needs_gradient(rows):
        outputs = _Chain.apply(*rows, eps, dtype, tuple(backends))
    else:
        outputs = _forward(*rows, eps, dtype, backends, keep=False)[0]
    if links.x.dim() != 2:
        outputs = tuple(each.view(*links.x.shape[:-1], each.shape[1]) for each in outputs)
    return outputs[0] if links.residual is None else outputs


def _with_biases(links: Links) -> Links:
    """Only a last layer that no norm follows can do without."""
    if links.weight1 is not None and links.bias1 is None:
        links = links._replace(bias1=with_bias(links.weight1, None)[1])
    if links.residual is not None and (links.bias is None or links.norm_bias is None):
        bias = None if links.weight is None else with_bias(links.weight, links.bias)[1]
        links = links._replace(bias=bias, norm_bias=with_bias(links.norm_weight, links.norm_bias)[1])
    return links


def _as_rows(links: Links) -> Links:
    x, residual, scale = links.x, links.residual, links.scale
    if x.dim() != 2:
        x, scale = x.reshape(-1, x.shape[-1]), None if scale is None else scale.reshape(-1)
        residual = None if residual is None else residual.reshape(-1, residual.shape[-1])
    return links._replace(x=x, residual=residual, scale=None if scale is None else scale.contiguous())


def is_too_small(backend: str, x: Tensor, weight: Tensor) -> bool:
    """Whether a layer gains nothing from its steps, and would only pay for their dispatch."""
    return backend == "auto" and not (x.is_cuda or x.is_meta) and weight.numel() < FEWEST_FUSED_WEIGHTS


def _forward(
    x: Tensor, weight1: Any, bias1: Any, weight: Any, bias: Any, residual: Any, norm_weight: Any, norm_bias: Any,
    scale: Any, eps: float, dtype: torch.dtype, backends: Any, keep: bool,
) -> tuple[tuple[Tensor, ...], Results]:  # fmt: skip
    """The outputs for rows x [T, K], and what the backward pass needs of the way there."""
    for_hidden, for_linear, for_fused, for_norm = backends
    cast1 = cast2 = pre = None
    if weight1 is not None:
        cast1 = cast(weight1, dtype)
        x, pre = steps.hidden(x, cast1, bias1, keep, for_hidden)
    if weight is not None:
        cast2 = cast(weight, dtype)
    if residual is None:
        return (steps.multiply(x, cast2, bias, for_linear),), (cast1, pre, cast2, None, None)
    norm = residual, norm_weight, norm_bias, scale, eps
    if weight is None:
        normed, total, stats = steps.add_norm(x, *norm, dtype, for_norm)
    else:
        normed, total, stats = steps.multiply_add_norm(x, cast2, bias, *norm, for_fused)
    return (normed, total), (cast1, pre, cast2, total, stats)


def _backward(d_outputs: tuple[Tensor, ...], saved: Any, needed: Links, x_dtype: torch.dtype, backends: Any) -> Results:
    """The gradients of the links, from the last to the first. `needed` holds a bool for each."""
    (x, norm_weight, scale, cast1, pre, cast2, total, stats), (for_hidden, for_linear, _, for_norm) = saved, backends
    d_weight1 = d_bias1 = d_weight = d_bias = d_residual = d_norm_weight = d_norm_bias = None
    if total is None:
        d_y = d_outputs[0].contiguous()
    else:  # The norm's pass also sums the gradient of the bias before it.
        d_y, d_residual, sums = steps.norm_backward(*d_outputs, total, stats, norm_weight, scale, x_dtype, for_norm)
        d_norm_weight, d_norm_bias, d_bias = sums.unbind()
    if cast2 is None:
        return d_y, None, None, None, None, d_residual, d_norm_weight, d_norm_bias

    d_first, first, hidden = d_y, cast2, x
    if cast1 is not None:
        first, (d_first, hidden, d_bias1) = cast1, steps.hidden_backward(d_y, cast2, pre, for_hidden)
    if needed.bias and d_bias is None:
        d_weight, d_bias = steps.layer_backward(d_y, hidden, for_linear)
    elif needed.weight:
        d_weight = steps.weight_gradient(d_y, hidden, for_linear)
    if needed.weight1:
        d_weight1 = steps.weight_gradient(d_first, x, for_linear)
    d_x = steps.multiply(d_first, first.T, None, for_linear) if needed.x else None
    return d_x, d_weight1, d_bias1, d_weight, d_bias, d_residual, d_norm_weight, d_norm_bias


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *flat: Any) -> tuple[Tensor, ...]:
        x, weight1, bias1, weight, _, _, norm_weight, _, scale, _, _, ctx.backends = flat
        outputs, kept = _forward(*flat, keep=True)  # type: ignore[misc]
        needed, ctx.x_dtype = Links(*ctx.needs_input_grad[:9]), x.dtype
        reads_x = weight1 is not None or needed.weight or needed.bias
        # The parameters come last, and only so that a second derivative by them is refused.
        ctx.save_for_backward(x if reads_x else None, norm_weight, scale, *kept, weight1, bias1, weight)
        return outputs

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> Results:
        saved, needed = ctx.saved_tensors, Links(*ctx.needs_input_grad[:9])

        def gradients() -> Results:
            return _backward(d_outputs, saved[:8], needed, ctx.x_dtype, ctx.backends)

        return *first_order("linear", gradients, *d_outputs, *saved), None, None, None, None
