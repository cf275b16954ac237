"""Attention of one query per sequence.

A program owns one head of one sequence and streams its keys and values once each way. With one query there is no
matrix product, and memory is the bound.
"""

import triton
import triton.language as tl

from chvit_kernels.attention.ragged import Rows, edge, load_rows, store_rows


@triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr"])
def cls_forward(
    kv_ptr: tl.tensor, q_ptr: tl.tensor, cu_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    sequence, head = program // H, program % H
    start, end = edge(cu_ptr, sequence + 1, B, T), edge(cu_ptr, sequence + 2, B, T)
    col = tl.arange(0, BLOCK_D)
    q = tl.load(q_ptr + program * D + col, col < D, 0.0).to(tl.float32)
    # Each of the STEP lanes keeps a softmax of its own, so the loop needs no reduction across warps.
    lane_max = tl.full([STEP], -3e38, tl.float32)
    lane_sum = tl.zeros([STEP], tl.float32)
    weighted_values = tl.zeros([STEP, BLOCK_D], tl.float32)
    for first in range(start, end, STEP):
        k_ptr = kv_ptr + tl.cast(first, tl.int64) * stride + head * head_stride
        k = load_rows(Rows(k_ptr, stride, end - first), STEP, D, BLOCK_D).to(tl.float32)
        v = load_rows(Rows(k_ptr + part_stride, stride, end - first), STEP, D, BLOCK_D).to(tl.float32)
        scores = tl.sum(k * q[None, :], 1) * tl.cast(scale, tl.float32)
        scores = tl.where(tl.arange(0, STEP) < end - first, scores, -float("inf"))
        new_max = tl.maximum(lane_max, scores)
        weights, rescale = tl.exp(scores - new_max), tl.exp(lane_max - new_max)
        weighted_values = weighted_values * rescale[:, None] + weights[:, None] * v
        lane_sum = lane_sum * rescale + weights
        lane_max = new_max
    row_max = tl.max(lane_max, 0)
    lane_weight = tl.exp(lane_max - row_max)
    row_sum = tl.where(end > start, tl.sum(lane_sum * lane_weight, 0), 1.0)
    tl.store(out_ptr + program * D + col, tl.sum(weighted_values * lane_weight[:, None], 0) / row_sum, col < D)
    tl.store(lse_ptr + head * B + sequence, tl.where(end > start, row_max + tl.log(row_sum), 0.0))


@triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr"])
def cls_backward(
    kv_ptr: tl.tensor, q_ptr: tl.tensor, cu_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    d_out_ptr: tl.tensor, d_kv_ptr: tl.tensor, d_q_ptr: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    # The grid has two more spans than sequences: they read nothing, and write the zeros of the padding.
    span, head = tl.program_id(0) // H, (tl.program_id(0) % H).to(tl.int64)
    start, end = edge(cu_ptr, span, B, T), edge(cu_ptr, span + 1, B, T)
    real = (span >= 1) & (span <= B)
    col = tl.arange(0, BLOCK_D)
    at = ((span - 1).to(tl.int64) * H + head) * D + col
    live = col < tl.where(real, D, 0)  # Triton 3.9's interpreter cannot spread a scalar condition over a mask.
    q = tl.load(q_ptr + at, live, 0.0).to(tl.float32)[None, :]
    d_out = tl.load(d_out_ptr + at, live, 0.0).to(tl.float32)[None, :]
    delta = tl.sum(tl.load(out_ptr + at, live, 0.0).to(tl.float32)[None, :] * d_out, 1)
    lse = tl.load(lse_ptr + head * B + span - 1, real, 0.0)
    factor = tl.cast(scale, tl.float32)
    d_q = tl.zeros([STEP, BLOCK_D], tl.float32)
    for first in range(start, end, STEP):
        row = tl.cast(first, tl.int64)
        readable = tl.where(real, end - first, 0)
        k_ptr = kv_ptr + row * stride + head * head_stride
        k = load_rows(Rows(k_ptr, stride, readable), STEP, D, BLOCK_D).to(tl.float32)
        v = load_rows(Rows(k_ptr + part_stride, stride, readable), STEP, D, BLOCK_D).to(tl.float32)
        weights = tl.exp(tl.where(tl.arange(0, STEP) < readable, tl.sum(k * q, 1) * factor - lse, -float("inf")))
        d_scores = (weights * (tl.sum(v * d_out, 1) - delta) * factor)[:, None]
        d_q += d_scores * k
        d_k_ptr = d_kv_ptr + (row * 2 * H + head) * D
        store_rows(Rows(d_k_ptr, 2 * H * D, end - first), d_scores * q, D)
        store_rows(Rows(d_k_ptr + H * D, 2 * H * D, end - first), weights[:, None] * d_out, D)
    tl.store(d_q_ptr + at, tl.sum(d_q, 0), live)
