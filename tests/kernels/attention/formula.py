"""The oracle: attention one sequence at a time, in the dtype of its input."""

import itertools

import torch


def attend(q, k, v, scale):
    weights = (torch.einsum("qhd,khd->hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v)


def varlen_attention(qkv, cu_seqlens, scale=None):
    edges = cu_seqlens.tolist()
    outputs = [attend(*qkv[a:b].unbind(1), scale) for a, b in itertools.pairwise(edges)]
    padding = qkv[edges[-1] :, 0]
    return torch.cat([*outputs, padding.masked_fill(padding.new_ones((), dtype=torch.bool), 0)])


def cls_attention(q, kv, cu_seqlens, scale=None):
    spans = enumerate(itertools.pairwise(cu_seqlens.tolist()))
    return torch.cat([q[:0] + kv[:0, 0], *(attend(q[i : i + 1], *kv[a:b].unbind(1), scale) for i, (a, b) in spans)])
