"""What the ops on packed sequences share. Their backends take a tensor [T, parts, H, d] first, and a layout and the
scale last."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels import runtime
from chvit_kernels.attention.lengths import Lengths, check_form
from chvit_kernels.checks import check_devices, check_float
from chvit_kernels.trial import Maker


def check_qkv(op: str, qkv: Tensor, cu_seqlens: Tensor, host: Tensor | None, max_seqlen: int) -> None:
    check_float(op, "qkv", qkv)
    shape = qkv.shape
    if len(shape) != 4 or shape[1] != 3 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(f"{op}: qkv has shape {list(shape)}; it needs [T, 3, H, d]")
    check_form(op, cu_seqlens, host)
    check_devices(op, qkv=qkv, cu_seqlens=cu_seqlens)
    check_int(op, "max_seqlen", max_seqlen)


def check_int(op: str, name: str, value: int) -> None:
    if not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{op}: {name} is a {type(value).__name__}; it needs to be a Python int")


def empty_results(q: Tensor) -> tuple[Tensor, Tensor]:
    """For queries [T, H, d]: the output, and the log-sum-exp [H, T]."""
    return q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=runtime.wide(q.dtype))


def shape_class(x: Tensor, *rest: Any) -> str:
    return f"{x.dtype}, {x.shape[2]} heads of {x.shape[3]}, {rest[-2].shape_class()}"


def heads_decline(x: Tensor, *_: Any) -> str | None:
    if x.shape[3] > 128:
        return f"the head size is {x.shape[3]}, and it takes up to 128"
    return runtime.triton_declines(x.device, x.dtype)


def triton_declines(qkv: Tensor, layout: Any, scale: float) -> str | None:
    return f"the scale is {scale}, and it needs a positive one" if scale <= 0 else heads_decline(qkv)


def rows_for(make: Maker, x: Tensor) -> int:
    """Both passes hold `x`, its gradient, and about as much again."""
    return make.rows(len(x), 3 * x.itemsize * x.shape[1:].numel())


def sample_qkv(make: Maker, qkv: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
    """`d_out` and qkv for these `lengths`. Their padding is NaN, which no backend may let reach a result."""
    d_out, qkv = make.like(qkv[:, 0], lengths.rows), make.like(qkv, lengths.rows)
    d_out[lengths.edges[-1] :] = qkv[lengths.edges[-1] :] = torch.nan
    return d_out, qkv
