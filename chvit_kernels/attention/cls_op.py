"""`cls_attention`: one query per packed sequence, which is all that the last block of a ViT needs."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.attention import dense, grouped, reference, torch_backend
from chvit_kernels.attention.lengths import Lengths, check_form, example_lengths
from chvit_kernels.backends import Backend, Dispatcher, Trial, lazy_backend, refuse_second_derivative
from chvit_kernels.checks import check_devices, check_float, check_shape
from chvit_kernels.runtime import autocast_dtype, random_like, triton_declines

_OP = "cls_attention"


def cls_attention(
    q: Tensor,
    kv: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    backend: str = "auto",
    cu_seqlens_host: Tensor | None = None,
) -> Tensor:
    """Row i of q [B, H, d] attends to sequence i of kv [T, 2, H, d] -> [B, H, d]. An empty sequence gives zeros."""
    check_float(_OP, "kv", kv)
    if kv.dim() != 4 or kv.shape[1] != 2:
        raise ValueError(f"{_OP}: kv has shape {list(kv.shape)}; it needs [T, 2, H, d]")
    check_form(_OP, cu_seqlens, cu_seqlens_host)
    check_shape(_OP, "q", q, (cu_seqlens.shape[0] - 1, *kv.shape[2:]))
    check_devices(_OP, kv=kv, q=q, cu_seqlens=cu_seqlens)
    dtype, scale = autocast_dtype(kv), kv.shape[3] ** -0.5 if scale is None else float(scale)
    backend, q, kv = DISPATCHER.request(backend, q, kv), q.to(dtype), kv.to(dtype)
    if backend != "reference":
        return _forward(kv, q, cu_seqlens.contiguous(), cu_seqlens_host, scale, backend)[0]
    if not torch.compiler.is_compiling():
        _lengths(kv, cu_seqlens, cu_seqlens_host).checked()
    return reference.cls_attention(q, kv, cu_seqlens, scale)


def _lengths(kv: Tensor, cu: Tensor, host: Tensor | None) -> Lengths:
    return Lengths(_OP, cu, host, kv.shape[0], kv.shape[0])


@torch.library.custom_op("chvit::cls_attention", mutates_args=())
def _forward(
    kv: Tensor, q: Tensor, cu: Tensor, host: Tensor | None, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    args = (kv, q, _lengths(kv, cu, host).checked(), scale)
    return DISPATCHER.select(backend, *args).forward(*args)


@_forward.register_fake
def _(kv: Tensor, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    lse = q.new_empty((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty(q.shape), lse


@torch.library.custom_op("chvit::cls_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    kv: Tensor,
    q: Tensor,
    cu: Tensor,
    host: Tensor | None,
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor]:
    args = (kv, q, _lengths(kv, cu, host), scale)
    return DISPATCHER.select(backend, *args).backward(d_out, out, lse, *args)


@_backward.register_fake
def _(d_out: Tensor, out: Tensor, lse: Tensor, kv: Tensor, q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return kv.new_empty(kv.shape), q.new_empty(q.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.constants = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:4])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(d_out, *ctx.saved_tensors, *ctx.constants), None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative(_OP))


def _triton_declines(kv: Tensor, *_: Any) -> str | None:
    if kv.shape[3] > 128:
        return f"the head size is {kv.shape[3]}, and it takes up to 128"
    return triton_declines(kv.device, kv.dtype)


def _shape_class(kv: Tensor, q: Tensor, lengths: Lengths, scale: float) -> str:
    return f"{kv.dtype}, {kv.shape[2]} heads of {kv.shape[3]}, {lengths.shape_class()}"


def _trial(kv: Tensor, q: Tensor, lengths: Lengths, scale: float) -> Trial:
    draw = random_like(kv.device)
    kv, q, d_out, scale = draw(kv), draw(q), draw(q), kv.shape[3] ** -0.5
    lengths, spans = lengths.for_trial()
    args = (kv, q, lengths, scale)

    def run(backend: Backend) -> tuple[Tensor, ...]:
        out, lse = backend.forward(*args)
        return out, lse, *backend.backward(d_out, out, lse, *args)

    def pairs(results: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, Tensor]]:
        out, lse, d_kv, d_q = results
        for index, start, end in spans:
            query, keys = grouped.Rows(slice(index, index + 1), 1, 1), grouped.Rows(slice(start, end), 1, end - start)
            inputs = query.take(q).double(), keys.take(kv[:, 0]).double(), keys.take(kv[:, 1]).double()
            exact = dense.CHUNKED.forward(*inputs, scale)
            grads = dense.CHUNKED.backward(query.take(d_out), *inputs, *exact, scale)
            got = *map(query.take, (out, lse.T, d_q)), *map(keys.take, d_kv.unbind(1))
            yield from zip(got, (*exact, *grads), strict=True)

    return Trial(run, pairs, kv.dtype)


def _example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    kv = torch.zeros(146, 2, 2, 64, device=device, dtype=dtype)
    return kv, kv[:2, 0], example_lengths(_OP, device), 0.125


DISPATCHER = Dispatcher(
    _OP,
    {
        "triton": lazy_backend("chvit_kernels.attention.triton_backend", _triton_declines, "cls_"),
        "torch": torch_backend.CLS,
    },
    _shape_class,
    _trial,
    _example,
)
