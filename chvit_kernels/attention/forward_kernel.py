"""The forward pass of varlen FlashAttention.

A program owns up to OWN query rows of one head of one sequence. It streams that sequence's keys and values past them,
STEP at a time, under an online softmax, and writes their outputs and log-sum-exps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from chvit_kernels.attention.ragged import (
    LN_2,
    LOG2_E,
    Rows,
    Streamed,
    Tile,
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


class Queries(NamedTuple):
    q: Rows
    out: Rows
    lse_ptr: tl.tensor


class Keys(NamedTuple):
    k: Streamed
    v: Streamed
    length: tl.tensor
    scale: tl.tensor
    scale_log2: tl.tensor


class Softmax(NamedTuple):
    """Over the keys so far: the largest score of each query, and its weights and weighted values relative to that."""

    row_max: tl.tensor
    row_sum: tl.tensor
    weighted_values: tl.tensor


@triton.jit
def keys_of(
    tile: Tile, q_ptr: tl.tensor, stride: tl.tensor, part_stride: tl.tensor, scale: float,
    qkv_matrix: tl.tensor, q_column: tl.tensor, WIDTH: tl.constexpr,
) -> Keys:  # fmt: skip
    """The keys and values of the tile's sequence, for the head whose queries start at `q_ptr` and `q_column`."""
    k = sequence_rows(q_ptr + part_stride, stride, tile, qkv_matrix, q_column + WIDTH)
    v = sequence_rows(q_ptr + part_stride + part_stride, stride, tile, qkv_matrix, q_column + 2 * WIDTH)
    return Keys(k, v, tile.sequence_length, tl.cast(scale, tl.float32), tl.cast(scale, tl.float32) * LOG2_E)


@triton.jit
def _step(
    softmax: Softmax, q: tl.tensor, keys: Keys, done: tl.tensor,
    STEP: tl.constexpr, D: tl.constexpr, MASKED: tl.constexpr, PRECISION: tl.constexpr,
) -> Softmax:  # fmt: skip
    k = load_step(keys.k, done, STEP, D, q.shape[1], MASKED)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    if MASKED:
        scores = tl.where(tl.arange(0, STEP)[None, :] < keys.length - done, scores, -float("inf"))
    row_max = tl.maximum(softmax.row_max, tl.max(scores, 1))
    weights = tl.exp2(exponent(scores, row_max[:, None], keys.scale_log2, q.dtype))
    rescale = tl.exp2((softmax.row_max - row_max) * keys.scale_log2)
    v = load_step(keys.v, done, STEP, D, q.shape[1], MASKED)
    weighted = tl.dot(weights.to(v.dtype), v, softmax.weighted_values * rescale[:, None], input_precision=PRECISION)
    return Softmax(row_max, softmax.row_sum * rescale + tl.sum(weights, 1), weighted)


@triton.jit
def _attend(
    queries: Queries, keys: Keys, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    q = load_rows(queries.q, OWN, D, BLOCK_D)
    lowest = tl.full([OWN], -float("inf"), tl.float32)
    softmax = Softmax(lowest, tl.zeros([OWN], tl.float32), tl.zeros([OWN, BLOCK_D], tl.float32))
    softmax = stream(_step, softmax, q, keys, keys.length, D, OWN, STEP, TAIL, PRECISION)
    row_sum = tl.where(keys.length > 0, softmax.row_sum, 1.0)  # Padding has no keys, and comes out as zeros.
    store_rows(queries.out, softmax.weighted_values / row_sum[:, None], D)
    lse = tl.where(keys.length > 0, (softmax.row_max * keys.scale_log2 + tl.log2(row_sum)) * LN_2, 0.0)
    tl.store(queries.lse_ptr + tl.arange(0, OWN), lse, tl.arange(0, OWN) < queries.q.length)


@triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr", "needed_ptr"])
def attention_forward(
    qkv_ptr: tl.tensor, qkv_matrix: tl.tensor, cu_ptr: tl.tensor, needed_ptr: tl.tensor,
    out_ptr: tl.tensor, lse_ptr: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    tile = if_needed(locate(cu_ptr, tl.program_id(0) // H, B, T, OWN), needed_ptr)
    q_ptr = qkv_ptr + head * head_stride
    keys = keys_of(tile, q_ptr, stride, part_stride, scale, qkv_matrix, head * D, H * D)
    out = own_rows(out_ptr + head * D, H * D, tile)
    queries = Queries(own_rows(q_ptr, stride, tile), out, lse_ptr + head * T + tile.first_row)
    at_fitting_height(_attend, queries, keys, tile.rows, D, BLOCK_D, OWN, STEP, TAIL, PRECISION)
