"""`varlen_attention`: checks, dispatch and autograd."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.attention import dense, grouped, peers, reference, torch_backend
from chvit_kernels.attention.lengths import Lengths, check_form, example_lengths
from chvit_kernels.backends import (
    Backend,
    BackendError,
    Dispatcher,
    Trial,
    choose_on_cpu,
    lazy_backend,
    record,
    refuse_second_derivative,
)
from chvit_kernels.checks import check_devices, check_float
from chvit_kernels.runtime import autocast_dtype, random_like, triton_declines

_OP = "varlen_attention"
_LONG_ON_CPU = 512


def varlen_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    scale: float | None = None,
    backend: str = "auto",
    dropout: float = 0.0,
    cu_seqlens_host: Tensor | None = None,
) -> Tensor:
    """Attention within each of the sequences packed in `qkv`: [T, 3, H, d] -> [T, H, d].

    Sequence i is rows `cu_seqlens[i]` to `cu_seqlens[i + 1]` (int32 [B + 1]) and may be empty. Rows past the last
    are padding: their outputs and gradients are zero. `max_seqlen` is at least the longest length. `scale` defaults
    to 1 / sqrt(d). `dropout` needs the torch backend. `cu_seqlens_host` is a copy of `cu_seqlens` on the CPU; with
    it, the lengths are checked and no backend waits for the device to read them.
    """
    check_float(_OP, "qkv", qkv)
    if qkv.dim() != 4 or qkv.shape[1] != 3 or qkv.shape[2] == 0 or qkv.shape[3] == 0:
        raise ValueError(f"{_OP}: qkv has shape {list(qkv.shape)}; it needs [T, 3, H, d]")
    check_form(_OP, cu_seqlens, cu_seqlens_host)
    check_devices(_OP, qkv=qkv, cu_seqlens=cu_seqlens)
    if not isinstance(max_seqlen, int | torch.SymInt):
        raise TypeError(f"{_OP}: max_seqlen is a {type(max_seqlen).__name__}; it needs to be a Python int")
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout is {dropout}; it needs to be between 0 and 1")

    backend = DISPATCHER.request(backend, qkv)
    qkv = qkv.to(autocast_dtype(qkv))
    scale = qkv.shape[3] ** -0.5 if scale is None else float(scale)
    if backend == "reference":
        if not torch.compiler.is_compiling():
            Lengths(_OP, cu_seqlens, cu_seqlens_host, qkv.shape[0], max_seqlen).checked()
        return reference.varlen_attention(qkv, cu_seqlens, max_seqlen, scale, dropout)
    if dropout > 0 and backend not in ("auto", "torch"):
        raise BackendError(f"{_OP}: the {backend} backend cannot run: it has no attention dropout; use the torch one")
    foreign = qkv.device.type not in ("cpu", "cuda", "meta") or (qkv.is_cuda and torch.version.hip is not None)
    unfused = foreign and backend in ("auto", "torch")
    if dropout > 0 or (unfused and not torch.compiler.is_compiling()):
        record(_OP, "torch")
        return torch_backend.through_sdpa(qkv, cu_seqlens, cu_seqlens_host, max_seqlen, scale, dropout)
    return _forward(qkv, cu_seqlens.contiguous(), cu_seqlens_host, max_seqlen, scale, backend)[0]


@torch.library.custom_op("chvit::varlen_attention", mutates_args=())
def _forward(
    qkv: Tensor, cu: Tensor, host: Tensor | None, max_seqlen: int, scale: float, backend: str
) -> tuple[Tensor, Tensor]:
    args = (qkv, Lengths(_OP, cu, host, len(qkv), max_seqlen).checked(), scale)
    return DISPATCHER.select(backend, *args).forward(*args)


@_forward.register_fake
def _(qkv: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows, _, heads, size = qkv.shape  # type: ignore[assignment]
    lse = qkv.new_empty((heads, rows), dtype=torch.promote_types(qkv.dtype, torch.float32))
    return qkv.new_empty((rows, heads, size)), lse


@torch.library.custom_op("chvit::varlen_attention_backward", mutates_args=())
def _backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    qkv: Tensor,
    cu: Tensor,
    host: Tensor | None,
    max_seqlen: int,
    scale: float,
    backend: str,
) -> Tensor:
    # Every backend saves the same log-sum-exp, so this one need not be the one that ran the forward pass.
    args = (qkv, Lengths(_OP, cu, host, len(qkv), max_seqlen), scale)
    return DISPATCHER.select(backend, *args).backward(d_out, out, lse, *args)


@_backward.register_fake
def _(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, *_: Any) -> Tensor:
    return qkv.new_empty(qkv.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.constants = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *inputs[:3])


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(d_out, *ctx.saved_tensors, *ctx.constants), None, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_autograd(refuse_second_derivative(_OP))


def _triton_declines(qkv: Tensor, lengths: Lengths, scale: float) -> str | None:
    if qkv.shape[3] > 128:
        return f"the head size is {qkv.shape[3]}, and it takes up to 128"
    if scale <= 0:
        return f"the scale is {scale}, and it needs a positive one"
    return triton_declines(qkv.device, qkv.dtype)


def _shape_class(qkv: Tensor, lengths: Lengths, scale: float) -> str:
    return f"{qkv.dtype}, {qkv.shape[2]} heads of {qkv.shape[3]}, {lengths.shape_class()}"


def _trial(qkv: Tensor, lengths: Lengths, scale: float) -> Trial:
    draw = random_like(qkv.device)
    qkv, d_out, scale = draw(qkv), draw(qkv[:, 0]), qkv.shape[3] ** -0.5
    lengths, spans = lengths.for_trial()
    args, padding = (qkv, lengths, scale), slice(lengths.edges[-1], None)
    qkv[padding] = d_out[padding] = torch.nan  # No backend may let these reach a result.

    def run(backend: Backend) -> tuple[Tensor, Tensor, Tensor]:
        out, lse = backend.forward(*args)
        return out, lse, backend.backward(d_out, out, lse, *args)

    def pairs(results: tuple[Tensor, Tensor, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        out, lse, d_qkv = results
        yield from ((x[padding], torch.zeros_like(x[padding], dtype=torch.float32)) for x in (out, d_qkv))
        for _, start, end in spans:
            rows = grouped.Rows(slice(start, end), 1, end - start)
            q, k, v = (rows.take(x).double() for x in qkv.unbind(1))
            exact = dense.CHUNKED.forward(q, k, v, scale)
            grads = dense.CHUNKED.backward(rows.take(d_out), q, k, v, *exact, scale)
            yield from zip(map(rows.take, (out, lse.T, *d_qkv.unbind(1))), (*exact, *grads), strict=True)

    return Trial(run, pairs, qkv.dtype)


def _on_cpu(qkv: Tensor, lengths: Lengths, scale: float) -> str:
    """oneDNN takes a head at a time, so it can pay only for long sequences. It wins in bfloat16, on few threads."""
    if len(qkv) < _LONG_ON_CPU * max(lengths.count, 1) or onednn.declines(qkv):
        return "torch"

    def sample() -> tuple[Any, ...]:
        edges = torch.tensor([0, 800], dtype=torch.int32, device="cpu")
        return qkv.new_empty(800, 3, 2, qkv.shape[3]), Lengths(_OP, edges, edges, 800, 800), scale

    pays = qkv.dtype == torch.bfloat16 and onednn.expected_to_win() and onednn.fast_bfloat16()
    untimed = "onednn" if pays and torch.get_num_threads() <= 4 else "torch"
    return choose_on_cpu(DISPATCHER, f"{qkv.dtype}, heads of {qkv.shape[3]}", untimed, sample)


def _example(device: torch.device, dtype: torch.dtype) -> tuple[Any, ...]:
    return torch.zeros(146, 3, 2, 64, device=device, dtype=dtype), example_lengths(_OP, device), 0.125


DISPATCHER = Dispatcher(
    _OP,
    {
        "triton": lazy_backend("chvit_kernels.attention.triton_backend", _triton_declines),
        "flash4": peers.FLASH4,
        "flash3": peers.FLASH3,
        "flash": peers.FLASH,
        "varlen": peers.VARLEN,
        "cudnn_varlen": peers.CUDNN_VARLEN,
        "torch": torch_backend.TORCH,
        "cudnn": torch_backend.CUDNN,
        "onednn": torch_backend.ONEDNN,
    },
    _shape_class,
    _trial,
    _example,
    _on_cpu,
)
