"""The backends of `varlen_attention` that run other people's kernels."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.attention import dense, grouped
from chvit_kernels.attention.lengths import READS_LENGTHS, Lengths
from chvit_kernels.backends import Backend
from chvit_kernels.runtime import capturing, fresh


def _varlen(
    missing: Callable[[], str | None], run: Callable[..., Any], differentiate: Callable[..., Tensor]
) -> Backend:
    """FlashAttention-2 trusts its lengths and leaves padding rows unwritten: check the one and clear the other."""

    def declines(qkv: Tensor, lengths: Lengths, scale: float) -> str | None:
        cu, host = lengths.cu, lengths.host
        if reason := missing() or dense.half_declines(qkv):
            return reason
        if not 0 < len(cu) - 1 <= 65535 or len(qkv) == 0:
            return f"there are {len(cu) - 1} sequences in {len(qkv)} rows, and it takes 1 to 65,535, not all empty"
        return READS_LENGTHS if host is None and capturing() else None

    def cleared(x: Tensor, cu: Tensor, end: int) -> Tensor:
        if capturing():  # The padding differs from one replay to the next.
            padding = torch.arange(len(x), device=x.device) >= cu[-1]
            return x.masked_fill_(padding.view(-1, *[1] * (x.dim() - 1)), 0)
        x[end:] = 0
        return x

    def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
        cu, end, longest = lengths.cu, lengths.edges[-1], lengths.max_seqlen
        out, lse = run(*grouped.aligned(qkv).unbind(1), cu, max(longest, 1), scale)
        return cleared(out.contiguous(), cu, end), lse.contiguous()

    def backward(
        d_out: Tensor,
        out: Tensor,
        lse: Tensor,
        qkv: Tensor,
        lengths: Lengths,
        scale: float,
    ) -> Tensor:
        cu, end, longest = lengths.cu, lengths.edges[-1], lengths.max_seqlen
        d_out = grouped.aligned(d_out.contiguous())
        return cleared(differentiate(d_out, grouped.aligned(qkv), out, lse, cu, max(longest, 1), scale), cu, end)

    return Backend(declines, forward, backward)


def _aten_forward(q: Tensor, k: Tensor, v: Tensor, cu: Tensor, longest: int, scale: float) -> tuple[Tensor, Tensor]:
    return dense.aten._flash_attention_forward(q, k, v, cu, cu, longest, longest, 0.0, False, False, scale=scale)[:2]


def _aten_backward(
    d_out: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, cu: Tensor, longest: int, scale: float
) -> Tensor:
    state = dense.no_dropout_state(qkv, torch.uint64, 2), dense.no_dropout_state(qkv, torch.uint64)
    grads = dense.aten._flash_attention_backward(
        d_out, *qkv.unbind(1), out, lse, cu, cu, longest, longest, 0.0, False, *state, scale=scale
    )
    return torch.stack(grads, 1)


@functools.cache
def _flash_missing() -> str | None:
    try:
        _flash()
    except ModuleNotFoundError:
        return "flash-attn is not installed"
    except Exception as failure:  # A build for another torch fails in many ways.
        return f"flash-attn does not import: {failure}"
    return None


def _flash() -> Any:
    return importlib.import_module("flash_attn.flash_attn_interface")


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, cu: Tensor, longest: int, scale: float) -> tuple[Tensor, Tensor]:
    return _flash()._flash_attn_varlen_forward(q, k, v, cu, cu, longest, longest, 0.0, scale, False)[:2]


def _flash_backward(
    d_out: Tensor, qkv: Tensor, out: Tensor, lse: Tensor, cu: Tensor, longest: int, scale: float
) -> Tensor:
    d_qkv = fresh(qkv.shape, qkv)
    _flash()._flash_attn_varlen_backward(
        d_out, *qkv.unbind(1), out, lse, *d_qkv.unbind(1), cu, cu, longest, longest, 0.0, scale, False,
        window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None,
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )  # fmt: skip
    return d_qkv


VARLEN = _varlen(lambda: None, _aten_forward, _aten_backward)
FLASH = _varlen(_flash_missing, _flash_forward, _flash_backward)
