"""The backward pass of varlen FlashAttention, as two kernels that recompute the weights from the log-sum-exp.

A program of `attention_dq` owns up to OWN queries and streams the keys; one of `attention_dkv` owns up to OWN keys and
streams the queries. Each gradient row has one writer and one order of summation, so there are no atomics and every
run gives the same bits.

`attention_dq` runs first and leaves two numbers per query for the other: `delta`, the sum of out * d_out, and a
`correction` of its weights. In the half formats that is the log-sum-exp in base 2, which spares the loop a product.
In float32 it is one over the sum of the recomputed weights: a log-sum-exp near 1e4 is off by 1e-3, and so is every
weight of that row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from chvit_kernels.attention.forward_kernel import Keys, keys_of
from chvit_kernels.attention.ragged import (
    LOG2_E,
    Rows,
    Streamed,
    at_fitting_height,
    exponent,
    if_needed,
    load_rows,
    load_step,
    locate,
    own_rows,
    sequence_rows,
    store_rows,
    stream,
)  # fmt: skip


class Statistics(NamedTuple):
    """Pointers to one number per query."""

    lse: tl.tensor
    delta: tl.tensor
    correction: tl.tensor


class OwnQueries(NamedTuple):
    q: Rows
    out: Rows
    d_out: Rows
    d_q: Rows
    statistics: Statistics


class QueryTile(NamedTuple):
    q: tl.tensor
    d_out: tl.tensor
    unscaled_lse: tl.tensor  # In the units of q . k
    delta: tl.tensor


class QuerySums(NamedTuple):
    d_q: tl.tensor
    row_sum: tl.tensor


@triton.jit
def _dq_step(
    sums: QuerySums, own: QueryTile, keys: Keys, done: tl.tensor,
    STEP: tl.constexpr, D: tl.constexpr, MASKED: tl.constexpr, PRECISION: tl.constexpr,
) -> QuerySums:  # fmt: skip
    k = load_step(keys.k, done, STEP, D, own.q.shape[1], MASKED)
    v = load_step(keys.v, done, STEP, D, own.q.shape[1], MASKED)
    scores = tl.dot(own.q, tl.trans(k), input_precision=PRECISION)
    exponents = exponent(scores, own.unscaled_lse[:, None], keys.scale_log2, k.dtype)
    if MASKED:
        exponents = tl.where(tl.arange(0, STEP)[None, :] < keys.length - done, exponents, -float("inf"))
    weights = tl.exp2(exponents)
    row_sum = sums.row_sum + tl.sum(weights, 1) if k.dtype == tl.float32 else sums.row_sum
    d_scores = weights * (tl.dot(own.d_out, tl.trans(v), input_precision=PRECISION) - own.delta[:, None])
    return QuerySums(tl.dot(d_scores.to(k.dtype), k, sums.d_q, input_precision=PRECISION), row_sum)


@triton.jit
def _dq(
    own: OwnQueries, keys: Keys, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.arange(0, OWN)
    live = row < own.q.length
    q = load_rows(own.q, OWN, D, BLOCK_D)
    d_out = load_rows(own.d_out, OWN, D, BLOCK_D)
    delta = tl.sum(load_rows(own.out, OWN, D, BLOCK_D).to(tl.float32) * d_out.to(tl.float32), 1)
    tl.store(own.statistics.delta + row, delta, live)
    tile = QueryTile(q, d_out, tl.load(own.statistics.lse + row, live, 0.0) * (1.0 / keys.scale), delta)
    if q.dtype != tl.float32:
        tl.store(own.statistics.correction + row, tile.unscaled_lse * keys.scale_log2, live)
    sums = QuerySums(tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN], tl.float32))
    sums = stream(_dq_step, sums, tile, keys, keys.length, D, OWN, STEP, TAIL, PRECISION)
    d_q = sums.d_q
    if q.dtype == tl.float32:
        renorm = 1.0 / tl.where(keys.length > 0, sums.row_sum, 1.0)
        tl.store(own.statistics.correction + row, renorm, live)
        d_q *= renorm[:, None]
    store_rows(own.d_q, d_q * keys.scale, D)


@triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr", "needed_ptr"])
def attention_dq(
    qkv_ptr: tl.tensor, qkv_matrix: tl.tensor, cu_ptr: tl.tensor, needed_ptr: tl.tensor,
    out_ptr: tl.tensor, d_out_ptr: tl.tensor,
    lse_ptr: tl.tensor, delta_ptr: tl.tensor, correction_ptr: tl.tensor, d_qkv_ptr: tl.tensor,
    d_out_stride: tl.tensor, d_out_head_stride: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    tile = if_needed(locate(cu_ptr, tl.program_id(0) // H, B, T, OWN), needed_ptr)
    q_ptr, first = qkv_ptr + head * head_stride, head * T + tile.first_row
    own = OwnQueries(
        own_rows(q_ptr, stride, tile),
        own_rows(out_ptr + head * D, H * D, tile),
        own_rows(d_out_ptr + head * d_out_head_stride, d_out_stride, tile),
        own_rows(d_qkv_ptr + head * D, 3 * H * D, tile),
        Statistics(lse_ptr + first, delta_ptr + first, correction_ptr + first),
    )
    keys = keys_of(tile, q_ptr, stride, part_stride, scale, qkv_matrix, head * D, H * D)
    at_fitting_height(_dq, own, keys, tile.rows, D, BLOCK_D, OWN, STEP, TAIL, PRECISION)


class OwnKeys(NamedTuple):
    k: Rows
    v: Rows
    d_k: Rows
    d_v: Rows


class Queries(NamedTuple):
    q: Streamed
    d_out: Streamed
    statistics: Statistics
    length: tl.tensor
    scale: tl.tensor


class KeyTile(NamedTuple):
    """Keys and values, or their gradients."""

    k: tl.tensor
    v: tl.tensor


@triton.jit
def _per_query(
    ptr: tl.tensor, count: tl.tensor, other: tl.constexpr, STEP: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    row = tl.arange(0, STEP)
    return (tl.load(ptr + row, row < count, other) if MASKED else tl.load(ptr + row))[None, :]


@triton.jit
def _dkv_step(
    grads: KeyTile, own: KeyTile, queries: Queries, done: tl.tensor,
    STEP: tl.constexpr, D: tl.constexpr, MASKED: tl.constexpr, PRECISION: tl.constexpr,
) -> KeyTile:  # fmt: skip
    statistics, left, scale_log2 = queries.statistics, queries.length - done, queries.scale * LOG2_E
    q = load_step(queries.q, done, STEP, D, own.k.shape[1], MASKED)
    d_out = load_step(queries.d_out, done, STEP, D, own.k.shape[1], MASKED)
    # A query past the end gets an infinite log-sum-exp, and so weights of 0.
    if q.dtype == tl.float32:  # The correction holds for scores rounded as in the other kernel: take the same product.
        unscaled_lse = _per_query(statistics.lse + done, left, float("inf"), STEP, MASKED) * (1.0 / queries.scale)
        scores = tl.trans(tl.dot(q, tl.trans(own.k), input_precision=PRECISION))
        weights = tl.exp2(exponent(scores, unscaled_lse, scale_log2, q.dtype))
        weights *= _per_query(statistics.correction + done, left, 0.0, STEP, MASKED)
    else:
        lse_log2 = _per_query(statistics.correction + done, left, float("inf"), STEP, MASKED)
        weights = tl.exp2(tl.dot(own.k, tl.trans(q)) * scale_log2 - lse_log2)
    delta = _per_query(statistics.delta + done, left, 0.0, STEP, MASKED)
    d_scores = weights * (tl.dot(own.v, tl.trans(d_out), input_precision=PRECISION) - delta)
    d_v = tl.dot(weights.to(q.dtype), d_out, grads.v, input_precision=PRECISION)
    return KeyTile(tl.dot(d_scores.to(q.dtype), q, grads.k, input_precision=PRECISION), d_v)


@triton.jit
def _dkv(
    own: OwnKeys, queries: Queries, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # The weights of a key past the end may overflow, but they reach only its own rows, which are not stored.
    tile = KeyTile(load_rows(own.k, OWN, D, BLOCK_D), load_rows(own.v, OWN, D, BLOCK_D))
    grads = KeyTile(tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_D], tl.float32))
    grads = stream(_dkv_step, grads, tile, queries, queries.length, D, OWN, STEP, TAIL, PRECISION)
    store_rows(own.d_k, grads.k * queries.scale, D)
    store_rows(own.d_v, grads.v, D)


@triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr", "needed_ptr"])
def attention_dkv(
    qkv_ptr: tl.tensor, qkv_matrix: tl.tensor, cu_ptr: tl.tensor, needed_ptr: tl.tensor,
    d_out_ptr: tl.tensor, d_out_matrix: tl.tensor,
    lse_ptr: tl.tensor, delta_ptr: tl.tensor, correction_ptr: tl.tensor, d_qkv_ptr: tl.tensor,
    d_out_stride: tl.tensor, d_out_head_stride: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    tile = if_needed(locate(cu_ptr, tl.program_id(0) // H, B, T, OWN), needed_ptr)
    q_ptr, first = qkv_ptr + head * head_stride, head * T + tile.sequence_start
    queries = Queries(
        sequence_rows(q_ptr, stride, tile, qkv_matrix, head * D),
        sequence_rows(d_out_ptr + head * d_out_head_stride, d_out_stride, tile, d_out_matrix, head * D),
        Statistics(lse_ptr + first, delta_ptr + first, correction_ptr + first),
        tile.sequence_length,
        tl.cast(scale, tl.float32),
    )
    own = OwnKeys(
        own_rows(q_ptr + part_stride, stride, tile),
        own_rows(q_ptr + part_stride + part_stride, stride, tile),
        own_rows(d_qkv_ptr + (H + head) * D, 3 * H * D, tile),
        own_rows(d_qkv_ptr + (2 * H + head) * D, 3 * H * D, tile),
    )
    at_fitting_height(_dkv, own, queries, tile.rows, D, BLOCK_D, OWN, STEP, TAIL, PRECISION)
