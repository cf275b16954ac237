"""Scale attention in Triton, for a GPU without the CUDA extension and for the head sizes that it does not take."""

from typing import NamedTuple

import triton
import triton.language as tl


class Strides(NamedTuple):
    patch: int
    token: int
    head: int


@triton.jit
def _rows(ptr: tl.tensor, strides: Strides, first: int, H: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """Pointers [ROWS, 1] to the tokens of this program's patch and head, from token `first` on."""
    problem = tl.program_id(0)
    start = ptr + (problem // H).to(tl.int64) * strides.patch + (problem % H).to(tl.int64) * strides.head
    return start + (first + tl.arange(0, ROWS)).to(tl.int64)[:, None] * strides.token


@triton.jit
def _load(row_ptr: tl.tensor, count: int, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    row, col = tl.arange(0, row_ptr.shape[0])[:, None], tl.arange(0, BLOCK_D)[None, :]
    return tl.load(row_ptr + col, (row < count) & (col < D), 0.0)


@triton.jit
def _store(row_ptr: tl.tensor, count: int, tile: tl.tensor, D: tl.constexpr) -> None:
    row, col = tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]
    tl.store(row_ptr + col, tile, (row < count) & (col < D))


@triton.jit
def _probabilities(q: tl.tensor, k: tl.tensor, scale: float, KEYS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * tl.cast(scale, tl.float32)
    scores = tl.where(tl.arange(0, k.shape[0])[None, :] < KEYS, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    return weights * (1.0 / tl.sum(weights, 1))[:, None]


@triton.jit
def scale_forward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, out_ptr: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, out_strides: Strides, scale: float,
    H: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns one head of one patch. It holds all keys and values, and reads each query once.
    k = _load(_rows(k_ptr, k_strides, 0, H, BLOCK_K), KEYS, D, BLOCK_D)
    v = _load(_rows(v_ptr, v_strides, 0, H, BLOCK_K), KEYS, D, BLOCK_D)
    for first in range(0, QUERIES, BLOCK_Q):
        q = _load(_rows(q_ptr, q_strides, first, H, BLOCK_Q), QUERIES - first, D, BLOCK_D)
        p = _probabilities(q, k, scale, KEYS, PRECISION)
        out = tl.dot(p.to(v.dtype), v, input_precision=PRECISION)
        _store(_rows(out_ptr, out_strides, first, H, BLOCK_Q), QUERIES - first, out, D)


@triton.jit
def scale_backward(
    q_ptr: tl.tensor, k_ptr: tl.tensor, v_ptr: tl.tensor, d_out_ptr: tl.tensor,
    dq_ptr: tl.tensor, dk_ptr: tl.tensor, dv_ptr: tl.tensor,
    q_strides: Strides, k_strides: Strides, v_strides: Strides, d_out_strides: Strides,
    dq_strides: Strides, dk_strides: Strides, dv_strides: Strides, scale: float,
    H: tl.constexpr, D: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    # The same ownership. It recomputes P, and sums dK and dV in registers: padded queries add 0, as their dO is 0.
    k = _load(_rows(k_ptr, k_strides, 0, H, BLOCK_K), KEYS, D, BLOCK_D)
    v = _load(_rows(v_ptr, v_strides, 0, H, BLOCK_K), KEYS, D, BLOCK_D)
    factor = tl.cast(scale, tl.float32)
    dk = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    dv = tl.zeros([BLOCK_K, BLOCK_D], tl.float32)
    for first in range(0, QUERIES, BLOCK_Q):
        q = _load(_rows(q_ptr, q_strides, first, H, BLOCK_Q), QUERIES - first, D, BLOCK_D)
        d_out = _load(_rows(d_out_ptr, d_out_strides, first, H, BLOCK_Q), QUERIES - first, D, BLOCK_D)
        p = _probabilities(q, k, scale, KEYS, PRECISION)
        dv = tl.dot(tl.trans(p.to(v.dtype)), d_out, dv, input_precision=PRECISION)
        dp = tl.dot(d_out, tl.trans(v), input_precision=PRECISION)
        ds = (p * (dp - tl.sum(p * dp, 1)[:, None])).to(v.dtype)
        dk = tl.dot(tl.trans(ds), q, dk, input_precision=PRECISION)
        dq = tl.dot(ds, k, input_precision=PRECISION)
        _store(_rows(dq_ptr, dq_strides, first, H, BLOCK_Q), QUERIES - first, factor * dq, D)
    _store(_rows(dk_ptr, dk_strides, 0, H, BLOCK_K), KEYS, factor * dk, D)
    _store(_rows(dv_ptr, dv_strides, 0, H, BLOCK_K), KEYS, dv, D)
