"""Residual add, drop-path scale, LayerNorm and the cast, in one pass each way."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scale_ptr"])
def layer_norm_forward(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, scale_ptr: tl.tensor,
    normed_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor,
    rows: int, x_stride: tl.tensor, residual_stride: tl.tensor, eps: float,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns ROWS whole rows. It reads x and the residual, and writes their sum, its norm and its statistics.
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    col = tl.arange(0, BLOCK_D)
    live = (row < rows)[:, None] & (col < D)[None, :]
    x = tl.load(x_ptr + row[:, None] * x_stride + col[None, :], live, 0.0).to(tl.float32)
    residual = tl.load(residual_ptr + row[:, None] * residual_stride + col[None, :], live, 0.0).to(tl.float32)
    if scale_ptr is not None:
        x *= tl.load(scale_ptr + row, row < rows, 0.0).to(tl.float32)[:, None]
    stored = (residual + x).to(total_ptr.dtype.element_ty)
    at = row[:, None] * D + col[None, :]
    tl.store(total_ptr + at, stored, live)

    total = stored.to(tl.float32)  # The backward sees the rounded sum, so the norm is taken of that.
    mean = tl.sum(total, 1) / D
    centred = tl.where(live, total - mean[:, None], 0.0)
    rstd = 1.0 / tl.sqrt(tl.sum(centred * centred, 1) / D + tl.cast(eps, tl.float32))
    weight = tl.load(weight_ptr + col, col < D, 0.0).to(tl.float32)
    bias = tl.load(bias_ptr + col, col < D, 0.0).to(tl.float32)
    tl.store(normed_ptr + at, centred * rstd[:, None] * weight[None, :] + bias[None, :], live)
    tl.store(stats_ptr + 2 * row, mean, row < rows)
    tl.store(stats_ptr + 2 * row + 1, rstd, row < rows)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scale_ptr"])
def layer_norm_backward(
    d_normed_ptr: tl.tensor, d_total_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor,
    weight_ptr: tl.tensor, scale_ptr: tl.tensor,
    d_x_ptr: tl.tensor, d_residual_ptr: tl.tensor, partial_ptr: tl.tensor,
    rows: int, d_normed_stride: tl.tensor, d_total_stride: tl.tensor,
    D: tl.constexpr, BLOCK_D: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    # A program takes every num_programs-th block of rows, and leaves its own sums over them: for the weight, for the
    # bias, and of d_x, which is the bias gradient of the layer that made x.
    program = tl.program_id(0)
    col = tl.arange(0, BLOCK_D)
    weight = tl.load(weight_ptr + col, col < D, 0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, BLOCK_D], tl.float32)
    d_bias = tl.zeros([ROWS, BLOCK_D], tl.float32)
    d_x_sum = tl.zeros([ROWS, BLOCK_D], tl.float32)
    for first in range(program * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)
        live = (row < rows)[:, None] & (col < D)[None, :]
        at = row[:, None] * D + col[None, :]
        total = tl.load(total_ptr + at, live, 0.0).to(tl.float32)
        d_normed = tl.load(d_normed_ptr + row[:, None] * d_normed_stride + col[None, :], live, 0.0).to(tl.float32)
        d_sum = tl.load(d_total_ptr + row[:, None] * d_total_stride + col[None, :], live, 0.0).to(tl.float32)
        mean = tl.load(stats_ptr + 2 * row, row < rows, 0.0)[:, None]
        rstd = tl.load(stats_ptr + 2 * row + 1, row < rows, 0.0)[:, None]
        unit = tl.where(live, (total - mean) * rstd, 0.0)
        d_weight += d_normed * unit
        d_bias += d_normed
        d_unit = d_normed * weight[None, :]
        along = tl.sum(d_unit * unit, 1)[:, None] / D
        d_sum += (d_unit - unit * along - tl.sum(d_unit, 1)[:, None] / D) * rstd
        tl.store(d_residual_ptr + at, d_sum, live)
        if scale_ptr is not None:
            d_sum *= tl.load(scale_ptr + row, row < rows, 0.0).to(tl.float32)[:, None]
        tl.store(d_x_ptr + at, d_sum, live)
        d_x_sum += d_sum
    tl.store(partial_ptr + 3 * program * D + col, tl.sum(d_weight, 0), col < D)
    tl.store(partial_ptr + (3 * program + 1) * D + col, tl.sum(d_bias, 0), col < D)
    tl.store(partial_ptr + (3 * program + 2) * D + col, tl.sum(d_x_sum, 0), col < D)
