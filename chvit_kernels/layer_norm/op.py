"""`add_layer_norm`: checks, dispatch and autograd."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.backends import Backend, Dispatcher, Trial, accepts_all, lazy_backend, refuse_second_derivative
from chvit_kernels.checks import check_devices, check_float, check_shape
from chvit_kernels.layer_norm import reference, torch_backend
from chvit_kernels.layer_norm.layout import Saved
from chvit_kernels.runtime import autocast_dtype, bucket, random_like, triton_declines

_OP = "add_layer_norm"
_MAX_WIDTH = 8192


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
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
    check_float(_OP, "x", x)
    if x.dim() == 0 or x.shape[-1] == 0:
        raise ValueError(f"{_OP}: x has shape {list(x.shape)}; it needs [..., D] with D of 1 or more")
    width = x.shape[-1]
    check_shape(_OP, "residual", residual, x.shape)
    check_shape(_OP, "weight", weight, (width,))
    check_shape(_OP, "bias", bias, (width,))
    check_scale(_OP, scale, x)
    check_devices(_OP, x=x, residual=residual, weight=weight, bias=bias, scale=scale)

    backend, dtype = DISPATCHER.request(backend, x, residual, weight, bias), autocast_dtype(x)
    if backend == "reference":
        return reference.add_layer_norm(x, residual, weight, bias, scale, eps, dtype)
    scale = None if scale is None else scale.reshape(-1).contiguous()
    normed, total, _ = _forward(
        x.reshape(-1, width), residual.reshape(-1, width), weight, bias, scale, eps, dtype, backend
    )
    return normed.view(x.shape), total.view(x.shape)


def check_scale(op: str, scale: Tensor | None, x: Tensor) -> None:
    if scale is not None:
        check_shape(op, "scale", scale, x.shape[:-1])
        if scale.requires_grad:
            raise ValueError(f"{op}: scale requires a gradient; it needs a constant, so multiply x by it yourself")


@torch.library.custom_op("chvit::add_layer_norm", mutates_args=())
def _forward(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    args = (x, residual, weight, bias, scale, eps, dtype)
    return DISPATCHER.select(backend, *args).forward(*args)


@_forward.register_fake
def _(x: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, dtype, _ = rest
    total = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, residual.dtype))
    stats = x.new_empty((x.shape[0], 2), dtype=torch.promote_types(total.dtype, torch.float32))
    return x.new_empty(x.shape, dtype=dtype), total, stats


@torch.library.custom_op("chvit::add_layer_norm_backward", mutates_args=())
def backward(
    d_normed: Tensor,
    d_total: Tensor,
    total: Tensor,
    stats: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    x_dtype: torch.dtype,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x and the residual, and [3, D]: those of the weight and the bias, and the first summed."""
    x = total.new_empty((), dtype=x_dtype).expand_as(total)  # Not saved; the choice needs its shape and dtype alone.
    chosen = DISPATCHER.select(backend, x, total, weight, weight, scale, 1e-6, d_normed.dtype)
    return chosen.backward(d_normed, d_total, Saved(total, stats, weight, scale), x_dtype)


@backward.register_fake
def _(d_normed: Tensor, d_total: Tensor, total: Tensor, stats: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, x_dtype, _ = rest
    d_x = total.new_empty(total.shape, dtype=x_dtype)
    return d_x, total.new_empty(total.shape), stats.new_empty((3, total.shape[1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, _, weight, _, scale, _, _, ctx.backend = inputs
    _, total, stats = output
    ctx.x_dtype = x.dtype
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(total, stats, weight, scale)


def _differentiate(ctx: Any, d_normed: Tensor, d_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    d_x, d_residual, sums = backward(d_normed, d_total, *ctx.saved_tensors, ctx.x_dtype, ctx.backend)
    return d_x, d_residual, sums[0], sums[1], None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
backward.register_autograd(refuse_second_derivative(_OP))


def _triton_declines(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, *rest: Any) -> str | None:
    if x.shape[1] > _MAX_WIDTH:
        return f"rows are {x.shape[1]} wide, and it takes up to {_MAX_WIDTH}"
    return triton_declines(x.device, x.dtype, residual.dtype, weight.dtype, bias.dtype, rest[-1])


def _shape_class(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, *rest: Any) -> str:
    total = torch.promote_types(x.dtype, residual.dtype)
    return f"{x.dtype} into {total}, {rest[-1]} out, ~{bucket(len(x))} x {x.shape[1]}, scaled={scale is not None}"


def _trial(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> Trial:
    draw = random_like(x.device)
    x, residual, weight, bias = draw(x), draw(residual), draw(weight), draw(bias)
    scale = None if scale is None else draw(scale)
    d_normed, d_total = draw(x, dtype), draw(x, torch.promote_types(x.dtype, residual.dtype))

    def passes(backend: Backend, *inputs: Any) -> tuple[Tensor, ...]:
        x, residual, weight, bias, scale, d_normed, d_total = inputs
        normed, total, stats = backend.forward(x, residual, weight, bias, scale, eps, d_normed.dtype)
        return normed, total, *backend.backward(d_normed, d_total, Saved(total, stats, weight, scale), x.dtype)

    inputs = (x, residual, weight, bias, scale, d_normed, d_total)
    expected = passes(DISPATCHER.backends["torch"], *(None if t is None else t.double() for t in inputs))

    def pairs(results: tuple[Tensor, ...]) -> Iterable[tuple[Tensor, Tensor]]:
        return zip(results, expected, strict=True)

    coarsest = max(x.dtype, dtype, key=lambda candidate: torch.finfo(candidate).eps)
    return Trial(lambda backend: passes(backend, *inputs), pairs, coarsest)


def _example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    residual = torch.zeros(70, 384, device=device)
    return residual.to(dtype), residual, residual[0], residual[0], residual[:, 0].contiguous(), 1e-6, dtype


DISPATCHER = Dispatcher(
    _OP,
    {
        "triton": lazy_backend("chvit_kernels.layer_norm.triton_backend", _triton_declines),
        "torch": Backend(accepts_all, torch_backend.forward, torch_backend.backward),
    },
    _shape_class,
    _trial,
    _example,
)
