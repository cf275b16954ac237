"""Packed attention as one dense call per group of equally long sequences: no padding and no mask."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels.attention.dense import Dense
from chvit_kernels.runtime import fresh, to_device, without_autocast

MAX_GROUP = 32768  # PyTorch's GPU kernels put the batch on a grid axis that ends at 65,535.


class Rows(NamedTuple):
    """`sequences` runs of `length` rows of a packed tensor: a slice where they adjoin, so that nothing is copied."""

    at: slice | Tensor
    sequences: int
    length: int

    def take(self, x: Tensor) -> Tensor:
        """[T, H, ...] -> [sequences, H, length, ...]"""
        return x[self.at].unflatten(0, (self.sequences, self.length)).transpose(1, 2)

    def put(self, x: Tensor, values: Tensor) -> None:
        if isinstance(self.at, slice):
            self.take(x).copy_(values)
        else:
            x[self.at] = values.transpose(1, 2).flatten(0, 1).to(x.dtype)


def rows_from(starts: list[int], length: int, device: torch.device) -> Rows:
    if starts[-1] - starts[0] == (len(starts) - 1) * length:
        return Rows(slice(starts[0], starts[-1] + length), len(starts), length)
    return Rows(
        to_device((torch.tensor(starts)[:, None] + torch.arange(length)).flatten(), device), len(starts), length
    )


def groups(edges: Sequence[int], one_query: bool, device: torch.device) -> list[tuple[Rows, Rows]]:
    """The rows of the queries and of the keys of each group. With `one_query`, sequence i has query row i alone."""
    by_length = defaultdict(list)
    for index, (start, end) in enumerate(itertools.pairwise(edges)):
        if end > start:
            by_length[end - start].append(index)
    found = []
    for length, members in by_length.items():
        for first in range(0, len(members), MAX_GROUP):
            some = members[first : first + MAX_GROUP]
            keys = rows_from([edges[index] for index in some], length, device)
            found.append((rows_from(some, 1, device) if one_query else keys, keys))
    return found


def aligned(x: Tensor) -> Tensor:
    """Fused kernels read rows of 16 bytes from aligned addresses."""
    offsets = (x.storage_offset(), *x.stride()[:-1])
    if x.stride(-1) == 1 and all(offsets[1:]) and (x.is_cpu or all(n % 8 == 0 for n in offsets)):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _blank(like: Tensor, edges: Sequence[int], one_query: bool, dtype: torch.dtype | None = None) -> Tensor:
    """A result with a row per query, zero where no group will write."""
    result = fresh(like.shape, like, dtype)
    result[0 if one_query else edges[-1] :] = 0
    return result


@without_autocast
def forward(
    q: Tensor, kv: Tensor, edges: Sequence[int], scale: float, one_query: bool, dense: Dense
) -> tuple[Tensor, Tensor]:
    """q [Tq, H, d] and kv [T, 2, H, d] -> the output [Tq, H, d] and the log-sum-exp [H, Tq]."""
    q, (k, v) = aligned(q), aligned(kv).unbind(1)
    found = groups(edges, one_query, q.device)
    if len(found) == 1 and found[0][0].sequences * found[0][0].length == len(q):  # A dense batch needs no copy.
        queries, keys = found[0]
        out, lse = dense.forward(queries.take(q), keys.take(k), keys.take(v), scale)
        return out.transpose(1, 2).flatten(0, 1).to(q.dtype).contiguous(), lse.transpose(0, 1).flatten(1).contiguous()
    out = _blank(q, edges, one_query)
    lse = q.new_zeros((q.shape[1], q.shape[0]), dtype=torch.promote_types(q.dtype, torch.float32))
    for queries, keys in found:
        group_out, group_lse = dense.forward(queries.take(q), keys.take(k), keys.take(v), scale)
        queries.put(out, group_out)
        queries.put(lse.T, group_lse)
    return out, lse


@without_autocast
def backward(
    d_out: Tensor,
    q: Tensor,
    kv: Tensor,
    out: Tensor,
    lse: Tensor,
    d_q: Tensor,
    d_kv: Tensor,
    edges: Sequence[int],
    scale: float,
    one_query: bool,
    dense: Dense,
) -> None:
    """Fill `d_q` and `d_kv`, which may be views of one packed tensor."""
    d_out, q, (k, v) = aligned(d_out.contiguous()), aligned(q), aligned(kv).unbind(1)
    d_q[0 if one_query else edges[-1] :] = 0
    d_kv[edges[-1] :] = 0
    for queries, keys in groups(edges, one_query, q.device):
        saved = queries.take(q), keys.take(k), keys.take(v), queries.take(out), queries.take(lse.T)
        group_q, group_k, group_v = dense.backward(queries.take(d_out), *saved, scale)
        if keys.length == 1:  # A lone key has the weight 1 whatever its score, so these are only rounding noise.
            group_q, group_k = group_q * 0, group_k * 0
        queries.put(d_q, group_q)
        keys.put(d_kv[:, 0], group_k)
        keys.put(d_kv[:, 1], group_v)


def sdpa(qkv: Tensor, edges: Sequence[int], scale: float, dropout: float) -> Tensor:
    """The same through `scaled_dot_product_attention` and plain autograd: for dropout, and for devices such as MPS."""
    out = qkv[:, 0].masked_fill(qkv.new_ones((), dtype=torch.bool), 0)  # Zeros that autograd can reach qkv through.
    for rows, _ in groups(edges, False, qkv.device):
        q, k, v = qkv[rows.at].unflatten(0, (rows.sequences, rows.length)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, scale=scale)
        out[rows.at] = attended.transpose(1, 2).flatten(0, 1)
    return out
