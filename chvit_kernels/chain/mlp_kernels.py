"""The two products of an MLP that touch its wide activations, with GELU in their epilogues.

A program owns BLOCK_M rows by BLOCK_N hidden units. Programs of the same rows adjoin, and share the cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from chvit_kernels.chain.linear_kernels import load_row, load_tile, store_tile


class Normal(NamedTuple):
    """The standard normal distribution at x. GELU is x * cdf, and its derivative is cdf + x * pdf."""

    cdf: tl.tensor
    pdf: tl.tensor


@triton.jit
def _normal(x: tl.tensor, dtype: tl.constexpr) -> Normal:
    pdf = tl.exp2(x * x * -0.7213475204444817 - 1.3257480647361595)
    if dtype == tl.float32:
        cdf = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:  # A fit of the tail's logarithm, to 2e-7 of the tail. It needs no division, and falls for ever.
        t = tl.abs(x)
        high = 0.00785915833 + t * (-0.000710226886 + t * (2.96314556e-05 - t * 6e-07))
        tail = tl.exp2(-1.0 + t * (-1.15112305 + t * (-0.459031045 + t * (-0.0530569889 + t * high))))
        cdf = tl.where(x > 0, 1.0 - tail, tail)
    return Normal(cdf, pdf)


@triton.jit
def _corner(N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    across: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    return tl.program_id(0) // across * BLOCK_M, tl.program_id(0) % across * BLOCK_N


@triton.jit(do_not_specialize=["T"])
def mlp_forward(
    x: tl.tensor, weight1: tl.tensor, bias_ptr: tl.tensor, hidden_ptr: tl.tensor, pre_ptr: tl.tensor, T: int,
    N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # It writes hidden = gelu(pre) for pre = x @ weight1.T + bias, and `pre` too if a backward pass will need it.
    first_row, first_unit = _corner(N, BLOCK_M, BLOCK_N)
    product = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        rows = load_tile(x, first_row, k, T, K, BLOCK_M, BLOCK_K)
        units = load_tile(weight1, first_unit, k, N, K, BLOCK_N, BLOCK_K)
        product = tl.dot(rows, tl.trans(units), product, input_precision=PRECISION)
    # GELU takes the rounded value, so that the backward pass recomputes the very same `hidden`.
    rounded = (product + load_row(bias_ptr, first_unit, N, BLOCK_N)).to(hidden_ptr.dtype.element_ty)
    if pre_ptr is not None:
        store_tile(pre_ptr, first_row, first_unit, T, rounded, N)
    pre = rounded.to(tl.float32)
    store_tile(hidden_ptr, first_row, first_unit, T, pre * _normal(pre, rounded.dtype).cdf, N)


@triton.jit(do_not_specialize=["T"])
def mlp_backward(
    d_y: tl.tensor, weight2: tl.tensor, pre_ptr: tl.tensor,
    d_pre_ptr: tl.tensor, hidden_ptr: tl.tensor, d_bias_ptr: tl.tensor, T: int,
    N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # It writes d_pre = (d_y @ weight2) * gelu'(pre), the sum of that over its rows for the first bias, and `hidden`
    # again for the gradient of weight2. So `hidden` need not be kept from the forward pass.
    first_row, first_unit = _corner(N, BLOCK_M, BLOCK_N)
    d_hidden = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for k in range(0, K, BLOCK_K):
        d_rows = load_tile(d_y, first_row, k, T, K, BLOCK_M, BLOCK_K)
        units = load_tile(weight2, k, first_unit, K, N, BLOCK_K, BLOCK_N)
        d_hidden = tl.dot(d_rows, units, d_hidden, input_precision=PRECISION)
    pre = load_tile(pre_ptr, first_row, first_unit, T, N, BLOCK_M, BLOCK_N).to(tl.float32)
    normal = _normal(pre, pre_ptr.dtype.element_ty)
    store_tile(hidden_ptr, first_row, first_unit, T, pre * normal.cdf, N)
    d_pre = d_hidden * (normal.cdf + pre * normal.pdf)
    store_tile(d_pre_ptr, first_row, first_unit, T, d_pre, N)
    unit = first_unit + tl.arange(0, BLOCK_N)
    tl.store(d_bias_ptr + (first_row // BLOCK_M).to(tl.int64) * N + unit, tl.sum(d_pre, 0), unit < N)
