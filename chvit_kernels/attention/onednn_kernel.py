"""Dense attention on a CPU as oneDNN products and a softmax, one head at a time, so that the scores stay in cache."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from chvit_kernels.attention.dense import Dense, Grads, aten
from chvit_kernels.onednn import product

_CHUNK_SCORES = 1 << 22


def _pieces(q: Tensor) -> Iterator[tuple[tuple[int, int], slice]]:
    """Each image and head, with blocks of its queries."""
    step = max(1, _CHUNK_SCORES // q.shape[2])
    for image, head, first in itertools.product(range(q.shape[0]), range(q.shape[1]), range(0, q.shape[2], step)):
        yield (image, head), slice(first, first + step)


def _like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """[B, H, L, d] stored as [B, L, H, d], which is the packed order."""
    return torch.empty(x.transpose(1, 2).shape, dtype=dtype or x.dtype, device=x.device).transpose(1, 2)


def _by_head(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """Dense copies, which oneDNN would else make head by head, with the scale in the queries."""
    return q.clone(memory_format=torch.contiguous_format).mul_(scale), k.contiguous(), v.contiguous()


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = _like(q), q.new_empty(q.shape[:3], dtype=torch.float32)
    q, k, v = _by_head(q, k, v, scale)
    for head, rows in _pieces(q):
        queries = q[head][rows]
        scores = product(queries, k[head])
        first_scores = scores[:, 0].to(torch.float32, copy=True)
        weights = torch.softmax(scores, 1, out=scores)  # type: ignore[call-overload]
        out[head][rows] = product(weights, v[head].T)
        # Any one score and its weight give the log-sum-exp, unless that weight has underflowed.
        first_weights = weights[:, 0].float()
        if first_weights.min() > 1e-30:
            lse[head][rows] = first_scores - first_weights.log()
        else:
            lse[head][rows] = product(queries, k[head]).float().logsumexp(1)
    return out, lse


def _backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
    d_q, d_k, d_v = _like(q), _like(k, torch.float32).zero_(), _like(v, torch.float32).zero_()
    q, k, v = _by_head(q, k, v, scale)
    for head, rows in _pieces(q):
        queries, keys, d_rows = q[head][rows], k[head], d_out[head][rows].contiguous()
        weights = product(queries, keys).softmax(1)
        d_scores = aten._softmax_backward_data(product(d_rows, v[head]), weights, 1, weights.dtype)
        d_q[head][rows] = product(d_scores, keys.T) * scale
        d_k[head] += product(queries.T, d_scores.T).T
        d_v[head] += product(d_rows.T, weights.T).T
    return d_q, d_k, d_v


ONEDNN = Dense(_forward, _backward)
