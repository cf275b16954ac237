"""Axial attention as the formula reads: full attention under a mask. It reads no length on the host."""

import torch
from torch import Tensor

from chvit_kernels.attention.reference import pad, unpad


def sees(query: Tensor, key: Tensor, patches: Tensor | int, extra: int) -> Tensor:
    """Whether the token at place `query` of a sequence attends to that at `key`. The arguments broadcast."""
    query, key = query - extra, key - extra
    both_patches = (query >= 0) & (key >= 0)
    query, key = query.clamp(min=0), key.clamp(min=0)
    return ~both_patches | (query // patches == key // patches) | (query % patches == key % patches)


def axial_attention(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, patches: Tensor, extra: int, scale: float
) -> Tensor:
    """[T, 3, H, d] -> [T, H, d]"""
    padded, real = pad(qkv, cu_seqlens, max_seqlen)
    q, k, v = padded.permute(2, 0, 3, 1, 4)
    place = torch.arange(max_seqlen, device=qkv.device)
    mask = sees(place[:, None], place, patches.long()[:, None, None], extra) & real[:, None]
    scores = torch.where(mask[:, None], q @ k.mT * scale, torch.finfo(q.dtype).min)
    return unpad((scores.softmax(-1) @ v).transpose(1, 2), cu_seqlens, qkv.shape[0])
