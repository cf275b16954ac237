"""Axial attention in PyTorch's operators, on each group of sequences that have one grid.

A patch token's softmax comes in two parts, which merge through their log-sum-exps. A fused dense kernel takes its own
plane. Small matrix products take its column, which is the extra rows and its patch in the other planes. The extra rows
attend to everything in one more dense call. Given the merged output and log-sum-exp, each part's backward pass gives
its exact share of the gradients.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from chvit_kernels.attention import dense, grouped
from chvit_kernels.axial_attention.layout import Axes, Grid
from chvit_kernels.runtime import fresh, without_autocast

_CHUNK_ON_CPU, _CHUNK_ELSEWHERE = 1 << 18, 1 << 25  # Elements of a workspace. On a CPU they stay in the cache.


def _groups(axes: Axes, device: torch.device) -> Iterator[tuple[Grid, grouped.Rows]]:
    starts = defaultdict(list)
    for start, grid in axes.grids:
        starts[grid].append(start)
    for grid, members in starts.items():
        most = max(1, grouped.MAX_GROUP // max(grid.planes, 1))
        for first in range(0, len(members), most):
            yield grid, grouped.rows_from(members[first : first + most], grid.length, device)


def _extras(x: Tensor, grid: Grid) -> Tensor:
    """[b, H, L, ...] -> [b, H, extra, ...]"""
    return x[:, :, : grid.extra]


def _planes(x: Tensor, grid: Grid) -> Tensor:
    """[b, H, L, ...] -> a view [b, planes, H, patches, ...]"""
    return x[:, :, grid.extra :].unflatten(2, (grid.planes, grid.patches)).transpose(1, 2)


def _plane_batch(x: Tensor, grid: Grid) -> Tensor:
    """[b, H, L, ...] -> [b * planes, H, patches, ...], with the heads side by side in memory, as fused kernels like."""
    return _planes(x, grid).transpose(2, 3).flatten(0, 1).transpose(1, 2)


def _columns(x: Tensor, grid: Grid, some: slice) -> Tensor:
    """[b, H, L, ...] -> a view [b, some patches, H, planes, ...]"""
    return _planes(x, grid).transpose(1, 3)[:, some]


def _column_keys(x: Tensor, grid: Grid, some: slice, dtype: torch.dtype) -> Tensor:
    """[b, H, L, d] -> [b, some patches, H, extra + planes, d]"""
    own = _columns(x, grid, some)
    return torch.cat([_extras(x, grid)[:, None].expand(-1, own.shape[1], -1, -1, -1), own], 3).to(dtype)


def _column_scores(scaled_q: Tensor, k: Tensor, grid: Grid) -> Tensor:
    scores = scaled_q @ k.mT
    scores.diagonal(grid.extra, -2, -1).fill_(-torch.inf)  # A token meets itself in its plane.
    return scores


def _chunks(q: Tensor, grid: Grid) -> list[slice]:
    keys = grid.extra + grid.planes
    per_patch = q.shape[0] * q.shape[1] * keys * max(keys, q.shape[3])
    step = max(1, (_CHUNK_ON_CPU if q.is_cpu else _CHUNK_ELSEWHERE) // per_patch)
    return [slice(first, first + step) for first in range(0, grid.patches, step)]


def _dense_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _part_backward(
    d_out: Tensor, scaled_q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scores: Tensor, scale: float
) -> dense.Grads:
    """The share of some keys in the gradients, where `out` and `lse` are those over all keys."""
    weights = scores.sub_(lse[..., None]).exp_()
    d_scores = (d_out @ v.mT).sub_((d_out * out).sum(-1, keepdim=True)).mul_(weights)
    return (d_scores @ k).mul_(scale), d_scores.mT @ scaled_q, weights.mT @ d_out


def _unfused_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> dense.Grads:
    """For a plane, where there is no fused kernel. That of `dense.CHUNKED` would take its keys to be all there are."""
    d_out, q, k, v = (x.to(lse.dtype) for x in (d_out, q, k, v))
    d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows in dense.chunks(q, k):
        scaled = q[:, :, rows] * scale
        own = d_out[:, :, rows], scaled, k, v, out[:, :, rows], lse[:, :, rows]
        d_q[:, :, rows], part_k, part_v = _part_backward(*own, scaled @ k.mT, scale)
        d_k += part_k
        d_v += part_v
    return d_q, d_k, d_v


def _attend(q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grid: Grid, scale: float) -> None:
    """Fill `out` [b, H, L, d] and `lse` [b, H, L]."""
    kernel, wide = dense.best(q), lse.dtype
    if grid.planes <= 1 or grid.patches == 1:  # Every token sees every other.
        out[:], lse[:] = kernel.forward(q, k, v, scale)
        return
    _extras(out, grid)[:], _extras(lse, grid)[:] = kernel.forward(_extras(q, grid), k, v, scale)
    in_planes = kernel.forward(_plane_batch(q, grid), _plane_batch(k, grid), _plane_batch(v, grid), scale)
    plane_out, plane_lse = (x.unflatten(0, (len(q), grid.planes)).transpose(1, 3) for x in in_planes)
    for some in _chunks(q, grid):
        scaled = _dense_copy(_columns(q, grid, some), wide).mul_(scale)
        scores = _column_scores(scaled, _column_keys(k, grid, some, wide), grid)
        top = torch.maximum(scores.amax(-1), plane_lse[:, some])
        weights, plane_weight = scores.sub_(top[..., None]).exp_(), (plane_lse[:, some] - top).exp_()
        total = weights.sum(-1).add_(plane_weight)
        merged = (weights @ _column_keys(v, grid, some, wide)).addcmul_(plane_out[:, some], plane_weight[..., None])
        _columns(out, grid, some)[:] = merged.div_(total[..., None])
        _columns(lse, grid, some)[:] = total.log_().add_(top)


def _differentiate(saved: tuple[Tensor, ...], grads: list[Tensor], grid: Grid, scale: float) -> None:
    """Fill the gradients of q, k and v, from d_out, q, k, v, out and lse. All are [b, H, L, ...]."""
    d_out, q, k, v, out, lse = saved
    kernel, wide = dense.best(q), lse.dtype
    if grid.planes <= 1 or grid.patches == 1:
        for grad, whole in zip(grads, kernel.backward(d_out, q, k, v, out, lse, scale), strict=True):
            grad.copy_(whole)
        if grid.length == 1:  # A lone key has the weight 1 whatever its score, so these are only rounding noise.
            grads[0].mul_(0), grads[1].mul_(0)
        return
    own = _extras(d_out, grid), _extras(q, grid), k, v, _extras(out, grid), _extras(lse, grid)
    _extras(grads[0], grid)[:], grads[1][:], grads[2][:] = kernel.backward(*own, scale)
    backward: Callable[..., dense.Grads] = _unfused_backward if kernel is dense.CHUNKED else kernel.backward
    in_planes = backward(*(_plane_batch(x, grid) for x in saved), scale)
    plane_grads = [x.unflatten(0, (len(q), grid.planes)).transpose(1, 3) for x in in_planes]
    of_extras = [_dense_copy(_extras(grad, grid), wide) for grad in grads[1:]]
    for some in _chunks(q, grid):
        d_rows, scaled = (_dense_copy(_columns(x, grid, some), wide) for x in (d_out, q))
        keys, values = (_column_keys(x, grid, some, wide) for x in (k, v))
        scores = _column_scores(scaled.mul_(scale), keys, grid)
        merged = _columns(out, grid, some), _columns(lse, grid, some)
        d_q, *d_kv = _part_backward(d_rows, scaled, keys, values, *merged, scores, scale)
        _columns(grads[0], grid, some)[:] = d_q.add_(plane_grads[0][:, some])
        for grad, part, of_plane, total in zip(grads[1:], d_kv, plane_grads[1:], of_extras, strict=True):
            total += part[:, :, :, : grid.extra].sum(1)
            _columns(grad, grid, some).add_(part[:, :, :, grid.extra :].add_(of_plane[:, some]))
    for grad, total in zip(grads[1:], of_extras, strict=True):
        _extras(grad, grid)[:] = total


def _write_back(rows: grouped.Rows, packed: list[Tensor], taken: list[Tensor]) -> None:
    """Sequences that do not adjoin were taken as copies."""
    if not isinstance(rows.at, slice):
        for x, values in zip(packed, taken, strict=True):
            rows.put(x, values)


@without_autocast
def forward(qkv: Tensor, axes: Axes, scale: float) -> tuple[Tensor, Tensor]:
    qkv, end = grouped.aligned(qkv), axes.lengths.edges[-1]
    out = fresh(qkv[:, 0].shape, qkv)
    lse = fresh((qkv.shape[2], len(qkv)), qkv, torch.promote_types(qkv.dtype, torch.float32))
    out[end:], lse[:, end:] = 0, 0
    for grid, rows in _groups(axes, qkv.device):
        q, k, v = map(rows.take, qkv.unbind(1))
        results = [rows.take(out), rows.take(lse.T)]
        _attend(q, k, v, results[0], results[1], grid, scale)
        _write_back(rows, [out, lse.T], results)
    return out, lse


@without_autocast
def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, axes: Axes, scale: float) -> Tensor:
    d_out, qkv, d_qkv = grouped.aligned(d_out.contiguous()), grouped.aligned(qkv), fresh(qkv.shape, qkv)
    d_qkv[axes.lengths.edges[-1] :] = 0
    for grid, rows in _groups(axes, qkv.device):
        grads = [rows.take(x) for x in d_qkv.unbind(1)]
        _differentiate(tuple(map(rows.take, (d_out, *qkv.unbind(1), out, lse.T))), grads, grid, scale)
        _write_back(rows, list(d_qkv.unbind(1)), grads)
    return d_qkv
