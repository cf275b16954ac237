"""Axial FlashAttention: the forward pass, and a backward pass that recomputes the weights from the log-sum-exp.

A program owns up to OWN tokens of one head, and streams their lines past them, STEP at a time. `lines.py` says how.
The pass across leaves its part in the result itself, and its sums per query in `part_ptr`. The pass along the planes
reads those and writes the whole. Each row has one writer per pass, so there are no atomics and every run gives the same
bits. `delta` and `renorm` are those of varlen attention's backward pass.
"""

import triton
import triton.language as tl

from chvit_kernels.attention.ragged import LN_2, LOG2_E, exponent
from chvit_kernels.axial_attention.lines import Head, find_work, load, store, streamed, visible

_LOWEST = tl.constexpr(-1e30)  # Finite, since a step may hide all its keys from a query that has seen none yet.
_kernel = triton.jit(do_not_specialize=["B", "T"], do_not_specialize_on_alignment=["cu_ptr", "patches_ptr"])


@triton.jit
def _heads(ptr: tl.tensor, stride: tl.tensor, part_stride: tl.tensor) -> tuple:
    """Of q, k and v."""
    return Head(ptr, stride), Head(ptr + part_stride, stride), Head(ptr + part_stride + part_stride, stride)


@_kernel
def axial_forward(
    qkv_ptr: tl.tensor, cu_ptr: tl.tensor, patches_ptr: tl.tensor, out_ptr: tl.tensor, lse_ptr: tl.tensor,
    part_ptr: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EXTRA: tl.constexpr, ACROSS: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    work = find_work(cu_ptr, patches_ptr, tl.program_id(0) // H, B, T, OWN, EXTRA, ACROSS)
    if work.rows > 0:
        own, scale_log2 = work.own, tl.cast(scale, tl.float32) * LOG2_E
        queries, keys, values = _heads(qkv_ptr + head * head_stride, stride, part_stride)
        out = Head(out_ptr + head * D, H * D)
        max_at, sum_at = part_ptr + head * T + own.row, part_ptr + (H + head) * T + own.row
        q = load(queries, own.row, own.live, D, BLOCK_D)
        if ACROSS:
            row_max, row_sum = tl.full([OWN], _LOWEST, tl.float32), tl.zeros([OWN], tl.float32)
            weighted = tl.zeros([OWN, BLOCK_D], tl.float32)
        else:
            row_max, row_sum = tl.load(max_at, work.crossed, _LOWEST), tl.load(sum_at, work.crossed, 0.0)
            weighted = load(out, own.row, work.crossed, D, BLOCK_D).to(tl.float32) * row_sum[:, None]
        for done in range(0, work.count, STEP):
            others = streamed(work, done, STEP, EXTRA, ACROSS)
            k, v = load(keys, others.row, others.live, D, BLOCK_D), load(values, others.row, others.live, D, BLOCK_D)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            scores = tl.where(visible(work, others, EXTRA, ACROSS), scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(exponent(scores, new_max[:, None], scale_log2, q.dtype))
            rescale = tl.exp2((row_max - new_max) * scale_log2)
            weighted = tl.dot(weights.to(v.dtype), v, weighted * rescale[:, None], input_precision=PRECISION)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights, 1)
        empty = row_sum == 0  # Padding has no keys, and comes out as zeros.
        row_sum = tl.where(empty, 1.0, row_sum)
        store(out, own, weighted / row_sum[:, None], D)
        if ACROSS:
            tl.store(max_at, row_max, own.live)
            tl.store(sum_at, row_sum, own.live)
        else:
            lse = tl.where(empty, 0.0, (row_max * scale_log2 + tl.log2(row_sum)) * LN_2)
            tl.store(lse_ptr + head * T + own.row, lse, own.live)


@_kernel
def axial_dq(
    qkv_ptr: tl.tensor, cu_ptr: tl.tensor, patches_ptr: tl.tensor, out_ptr: tl.tensor, part_ptr: tl.tensor,
    d_out_ptr: tl.tensor, lse_ptr: tl.tensor, delta_ptr: tl.tensor, renorm_ptr: tl.tensor, d_qkv_ptr: tl.tensor,
    d_out_stride: tl.tensor, d_out_head_stride: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EXTRA: tl.constexpr, ACROSS: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    work = find_work(cu_ptr, patches_ptr, tl.program_id(0) // H, B, T, OWN, EXTRA, ACROSS)
    if work.rows > 0:
        own, factor = work.own, tl.cast(scale, tl.float32)
        queries, keys, values = _heads(qkv_ptr + head * head_stride, stride, part_stride)
        result, at = Head(d_qkv_ptr + head * D, 3 * H * D), head * T + own.row
        q = load(queries, own.row, own.live, D, BLOCK_D)
        d_out = load(Head(d_out_ptr + head * d_out_head_stride, d_out_stride), own.row, own.live, D, BLOCK_D)
        out = load(Head(out_ptr + head * D, H * D), own.row, own.live, D, BLOCK_D)
        delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)
        if not ACROSS:
            tl.store(delta_ptr + at, delta, own.live)
        unscaled_lse = tl.load(lse_ptr + at, own.live, 0.0) * (1.0 / factor)
        d_q, row_sum = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN], tl.float32)
        for done in range(0, work.count, STEP):
            others = streamed(work, done, STEP, EXTRA, ACROSS)
            k, v = load(keys, others.row, others.live, D, BLOCK_D), load(values, others.row, others.live, D, BLOCK_D)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
            exponents = exponent(scores, unscaled_lse[:, None], factor * LOG2_E, q.dtype)
            weights = tl.exp2(tl.where(visible(work, others, EXTRA, ACROSS), exponents, -float("inf")))
            if q.dtype == tl.float32:
                row_sum += tl.sum(weights, 1)
            d_scores = weights * (tl.dot(d_out, tl.trans(v), input_precision=PRECISION) - delta[:, None])
            d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision=PRECISION)
        d_q *= factor
        if not ACROSS:
            d_q += load(result, own.row, work.crossed, D, BLOCK_D).to(tl.float32)
        if q.dtype == tl.float32:
            if ACROSS:
                tl.store(part_ptr + at, row_sum, own.live)
            else:
                row_sum += tl.load(part_ptr + at, work.crossed, 0.0)
                renorm = 1.0 / tl.where(row_sum == 0, 1.0, row_sum)
                tl.store(renorm_ptr + at, renorm, own.live)
                d_q *= renorm[:, None]
        store(result, own, d_q, D)


@_kernel
def axial_dkv(
    qkv_ptr: tl.tensor, cu_ptr: tl.tensor, patches_ptr: tl.tensor,
    d_out_ptr: tl.tensor, lse_ptr: tl.tensor, delta_ptr: tl.tensor, renorm_ptr: tl.tensor, d_qkv_ptr: tl.tensor,
    d_out_stride: tl.tensor, d_out_head_stride: tl.tensor,
    B: int, T: int, stride: tl.tensor, part_stride: tl.tensor, head_stride: tl.tensor, scale: float,
    H: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, EXTRA: tl.constexpr, ACROSS: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    head = (tl.program_id(0) % H).to(tl.int64)
    work = find_work(cu_ptr, patches_ptr, tl.program_id(0) // H, B, T, OWN, EXTRA, ACROSS)
    if work.rows > 0:
        own, factor = work.own, tl.cast(scale, tl.float32)
        queries, keys, values = _heads(qkv_ptr + head * head_stride, stride, part_stride)
        d_outs = Head(d_out_ptr + head * d_out_head_stride, d_out_stride)
        # The weights of a key that is not live may overflow, but they reach only its own rows, which are not stored.
        k, v = load(keys, own.row, own.live, D, BLOCK_D), load(values, own.row, own.live, D, BLOCK_D)
        d_k, d_v = tl.zeros([OWN, BLOCK_D], tl.float32), tl.zeros([OWN, BLOCK_D], tl.float32)
        for done in range(0, work.count, STEP):
            others = streamed(work, done, STEP, EXTRA, ACROSS)
            q = load(queries, others.row, others.live, D, BLOCK_D)
            d_out, at = load(d_outs, others.row, others.live, D, BLOCK_D), head * T + others.row
            if q.dtype == tl.float32:  # `renorm` holds for scores rounded as in `axial_dq`, so take the same product.
                scores = tl.trans(tl.dot(q, tl.trans(k), input_precision=PRECISION))
            else:
                scores = tl.dot(k, tl.trans(q))
            unscaled_lse = tl.load(lse_ptr + at, others.live, 0.0) * (1.0 / factor)
            exponents = exponent(scores, unscaled_lse[None, :], factor * LOG2_E, q.dtype)
            weights = tl.exp2(tl.where(visible(work, others, EXTRA, ACROSS), exponents, -float("inf")))
            if q.dtype == tl.float32:
                weights *= tl.load(renorm_ptr + at, others.live, 0.0)[None, :]
            d_v = tl.dot(weights.to(q.dtype), d_out, d_v, input_precision=PRECISION)
            delta = tl.load(delta_ptr + at, others.live, 0.0)
            d_scores = weights * (tl.dot(v, tl.trans(d_out), input_precision=PRECISION) - delta[None, :])
            d_k = tl.dot(d_scores.to(q.dtype), q, d_k, input_precision=PRECISION)
        _, d_keys, d_values = _heads(d_qkv_ptr + head * D, 3 * H * D, H * D)
        d_k *= factor
        if not ACROSS:
            d_k += load(d_keys, own.row, work.crossed, D, BLOCK_D).to(tl.float32)
            d_v += load(d_values, own.row, work.crossed, D, BLOCK_D).to(tl.float32)
        store(d_keys, own, d_k, D)
        store(d_values, own, d_v, D)
