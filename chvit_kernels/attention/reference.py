"""Attention within each packed sequence, as the formula reads. It holds every attention map, and reads no length on
the host, so it can be traced."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, real: Tensor | None = None, dropout: float = 0.0) -> Tensor:
    """q [..., Lq, H, d] attends to those of k and v [..., L, H, d] that `real` [..., L] marks -> [..., Lq, H, d]."""
    scores = q.transpose(-3, -2) @ k.movedim(-3, -1) * scale
    if real is not None:
        scores = torch.where(real[..., None, None, :], scores, torch.finfo(scores.dtype).min)
    weights = F.dropout(scores.softmax(-1), dropout) if dropout else scores.softmax(-1)
    return (weights @ v.transpose(-3, -2)).transpose(-3, -2)


def varlen_attention(qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, scale: float, dropout: float = 0.0) -> Tensor:
    """[T, 3, H, d] -> [T, H, d]"""
    padded, real = pad(qkv, cu_seqlens, max_seqlen)
    q, k, v = padded.unbind(2)
    return unpad(attend(q, k, v, scale, real, dropout), cu_seqlens, qkv.shape[0])


def cls_attention(q: Tensor, kv: Tensor, cu_seqlens: Tensor, scale: float) -> Tensor:
    """q [B, H, d] and kv [T, 2, H, d] -> [B, H, d]"""
    wide, sequence = torch.promote_types(q.dtype, torch.float32), sequence_of_row(cu_seqlens, kv.shape[0])
    own = (sequence == torch.arange(q.shape[0], device=q.device)[:, None])[:, :, None]  # [B, T, 1]
    k, v = torch.where((sequence < q.shape[0])[:, None, None, None], kv, 0).to(wide).unbind(1)
    queries = _with_zero_row(q).to(wide)
    scores = (queries.index_select(0, sequence) * k).sum(-1) * scale
    weights = torch.where(own, torch.where(own, scores, torch.finfo(wide).min).softmax(1), 0).sum(0)
    out = torch.zeros_like(queries).scatter_add(0, sequence[:, None, None].expand_as(v), weights[:, :, None] * v)
    return out[:-1].to(q.dtype)


def sequence_of_row(cu_seqlens: Tensor, rows: int) -> Tensor:
    """int64 [T]. A row of padding has the number of sequences."""
    return (torch.arange(rows, device=cu_seqlens.device)[:, None] >= cu_seqlens[1:]).sum(1)


def pad(packed: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    """[T, ...] -> [B, max_seqlen, ...], zero past each sequence's end, and bool [B, max_seqlen] for the real rows."""
    rows = cu_seqlens[:-1, None] + torch.arange(max_seqlen, device=packed.device)
    real = rows < cu_seqlens[1:, None]
    return _with_zero_row(packed)[torch.where(real, rows, packed.shape[0])], real


def unpad(padded: Tensor, cu_seqlens: Tensor, rows: int) -> Tensor:
    """[B, max_seqlen, ...] -> [T, ...], zero past the last sequence."""
    (count, longest), sequence = padded.shape[:2], sequence_of_row(cu_seqlens, rows)
    place = torch.arange(rows, device=padded.device) - cu_seqlens.index_select(0, sequence)
    at = sequence * longest + torch.where(sequence < count, place, 0)
    return _with_zero_row(padded.flatten(0, 1)).index_select(0, at)


def _with_zero_row(x: Tensor) -> Tensor:
    return torch.cat([x, x.new_zeros((1, *x.shape[1:]))])
