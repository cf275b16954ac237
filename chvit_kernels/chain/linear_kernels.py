"""Matrix products with more work in their epilogues: the residual add and LayerNorm, and a bias gradient.

A matrix here is dense, with a width that is known at compile time. The operands of a product are pointers or tensor
descriptors.
"""

# Triton has no `*` in tuples, and mypy cannot follow tuples that grow.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl


@triton.jit
def _places(
    ptr: tl.tensor, first_row: tl.tensor, first_col: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    row, col = tl.arange(0, BLOCK_ROWS)[:, None], first_col + tl.arange(0, BLOCK_COLS)[None, :]
    inside = row < rows - first_row
    if WIDTH // BLOCK_COLS * BLOCK_COLS < WIDTH:
        inside = inside & (col < WIDTH)
    return ptr + tl.cast(first_row, tl.int64) * WIDTH + (row * WIDTH + col), inside


@triton.jit
def load_tile(
    matrix: tl.tensor, first_row: tl.tensor, first_col: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of a [rows, WIDTH] matrix, zero outside it. `first_col` is a multiple of BLOCK_COLS, below WIDTH."""
    if isinstance(matrix, tl.tensor_descriptor):
        tile = matrix.load([first_row, first_col])
    else:
        at, inside = _places(matrix, first_row, first_col, rows, WIDTH, BLOCK_ROWS, BLOCK_COLS)
        tile = tl.load(at, inside, 0.0)
    return tile


@triton.jit
def store_tile(
    ptr: tl.tensor, first_row: tl.tensor, first_col: tl.tensor, rows: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr
) -> None:
    at, inside = _places(ptr, first_row, first_col, rows, WIDTH, tile.shape[0], tile.shape[1])
    tl.store(at, tile.to(ptr.dtype.element_ty), inside)


@triton.jit
def load_row(ptr: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """float32 [1, BLOCK] of a vector such as a bias."""
    col = first + tl.arange(0, BLOCK)
    return tl.load(ptr + col, col < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["T"], do_not_specialize_on_alignment=["scale_ptr"])
def linear_norm(
    x: tl.tensor, weight: tl.tensor, bias_ptr: tl.tensor, residual_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor, norm_bias_ptr: tl.tensor, scale_ptr: tl.tensor,
    normed_ptr: tl.tensor, total_ptr: tl.tensor, stats_ptr: tl.tensor, T: int, eps: float,
    N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_M whole rows of x @ weight.T, which never reach memory: it adds the residual, and writes the
    # sum, its norm and its statistics. A tile's sides are powers of two, so a row is held in parts of BLOCK_N.
    PARTS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    first_row = tl.program_id(0) * BLOCK_M
    row = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)
    products = ()
    for _ in tl.static_range(PARTS):
        products = products + (tl.zeros([BLOCK_M, BLOCK_N], tl.float32),)
    for k in range(0, K, BLOCK_K):
        rows = load_tile(x, first_row, k, T, K, BLOCK_M, BLOCK_K)
        sums = ()
        for part in tl.static_range(PARTS):
            units = load_tile(weight, part * BLOCK_N, k, N, K, BLOCK_N, BLOCK_K)
            sums = sums + (tl.dot(rows, tl.trans(units), products[part], input_precision=PRECISION),)
        products = sums

    totals = ()  # They are zero past column N.
    mean = tl.zeros([BLOCK_M], tl.float32)
    for part in tl.static_range(PARTS):
        branch = products[part] + load_row(bias_ptr, part * BLOCK_N, N, BLOCK_N)
        if scale_ptr is not None:
            branch *= tl.load(scale_ptr + row, row < T, 0.0).to(tl.float32)[:, None]
        residual = load_tile(residual_ptr, first_row, part * BLOCK_N, T, N, BLOCK_M, BLOCK_N)
        stored = (residual.to(tl.float32) + branch).to(total_ptr.dtype.element_ty)
        store_tile(total_ptr, first_row, part * BLOCK_N, T, stored, N)
        totals = totals + (
            stored.to(tl.float32),
        )  # The backward pass sees the rounded sum, so the norm is taken of that.
        mean += tl.sum(totals[part], 1)
    mean /= N
    variance = tl.zeros([BLOCK_M], tl.float32)
    for part in tl.static_range(PARTS):
        centred = tl.where(tl.arange(0, BLOCK_N)[None, :] < N - part * BLOCK_N, totals[part] - mean[:, None], 0.0)
        variance += tl.sum(centred * centred, 1)
    rstd = 1.0 / tl.sqrt(variance / N + tl.cast(eps, tl.float32))
    for part in tl.static_range(PARTS):
        normed = (totals[part] - mean[:, None]) * rstd[:, None] * load_row(norm_weight_ptr, part * BLOCK_N, N, BLOCK_N)
        normed += load_row(norm_bias_ptr, part * BLOCK_N, N, BLOCK_N)
        store_tile(normed_ptr, first_row, part * BLOCK_N, T, normed, N)
    tl.store(stats_ptr + 2 * row, mean, row < T)
    tl.store(stats_ptr + 2 * row + 1, rstd, row < T)


@triton.jit(do_not_specialize=["T"])
def linear_dweight(
    d_y: tl.tensor, x: tl.tensor, d_weight_ptr: tl.tensor, d_bias_ptr: tl.tensor, T: int,
    N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_N by BLOCK_K of d_y.T @ x over one share of the rows, and writes a partial sum of its own.
    # The bias gradient is the product with columns of ones, which spares moving d_y from shared memory to registers.
    first_k, first_n, share = tl.program_id(0) * BLOCK_K, tl.program_id(1) * BLOCK_N, tl.program_id(2)
    d_weight = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    d_bias = tl.zeros([BLOCK_N, 16], tl.float32)
    for first_row in range(share * BLOCK_M, T, tl.num_programs(2) * BLOCK_M):
        d_columns = tl.trans(load_tile(d_y, first_row, first_n, T, N, BLOCK_M, BLOCK_N))
        rows = load_tile(x, first_row, first_k, T, K, BLOCK_M, BLOCK_K)
        d_weight = tl.dot(d_columns, rows, d_weight, input_precision=PRECISION)
        d_bias = tl.dot(d_columns, tl.full([BLOCK_M, 16], 1.0, rows.dtype), d_bias, input_precision=PRECISION)
    store_tile(d_weight_ptr + share.to(tl.int64) * (N * K), first_n, first_k, N, d_weight, K)
    n = first_n + tl.arange(0, BLOCK_N)
    tl.store(d_bias_ptr + share * N + n, tl.sum(d_bias, 1) / 16, n < tl.where(first_k == 0, N, 0))
