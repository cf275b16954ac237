"""Triton helpers for packed sequences: which tile a program owns, and how it reads and writes rows.

The rows are cut into B + 2 spans: those before `cu_seqlens[0]`, the B sequences, and the padding. Span i starts at
edge(i) and owns the slots from edge(i) // BLOCK + i on, which are enough for its tiles and at most one more. So the
grid has T // BLOCK + B + 2 slots whatever the lengths are: it needs no `max_seqlen` and nothing from the device, and
a short sequence costs no more than its own tiles. Edges are clamped, so no `cu_seqlens` leads out of bounds.
"""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


class Tile(NamedTuple):
    """The rows that a program owns, and the sequence that they belong to."""

    first_row: tl.tensor
    rows: tl.tensor  # Not positive in a spare slot.
    sequence_start: tl.tensor
    sequence_length: tl.tensor  # 0 for padding
    sequence: tl.tensor


class Rows(NamedTuple):
    """`length` rows of one head, from `ptr` on."""

    ptr: tl.tensor
    stride: tl.tensor
    length: tl.tensor


class Streamed(NamedTuple):
    """The rows of a whole sequence. If `matrix` is a tensor descriptor, they start at `row` and `column` of it."""

    rows: Rows
    matrix: tl.tensor
    row: tl.tensor
    column: tl.tensor


def slots(rows: int, sequences: int, block: int) -> int:
    return rows // block + sequences + 2


@triton.jit
def edge(cu_ptr: tl.tensor, span: tl.tensor, B: tl.tensor, T: tl.tensor) -> tl.tensor:
    at = tl.load(cu_ptr + span - 1, (span >= 1) & (span <= B + 1), 0)
    return tl.where(span > B + 1, T, tl.minimum(tl.maximum(at, 0), T))


@triton.jit
def locate(cu_ptr: tl.tensor, slot: tl.tensor, B: tl.tensor, T: tl.tensor, BLOCK: tl.constexpr) -> Tile:
    # Scalars only. After a reduction across lanes, the assembler cannot tell that all threads agree, and keeps the
    # tensor cores' operand descriptors out of the uniform registers for the rest of the kernel.
    span = slot * 0
    candidates = B + 2
    while candidates > 1:
        half = candidates // 2
        span += tl.where(edge(cu_ptr, span + half, B, T) // BLOCK + span + half <= slot, half, 0)
        candidates -= half
    start = edge(cu_ptr, span, B, T)
    end = edge(cu_ptr, span + 1, B, T)
    first = start + (slot - start // BLOCK - span) * BLOCK
    length = tl.where((span >= 1) & (span <= B), end - start, 0)
    return Tile(first.to(tl.int64), tl.minimum(end - first, BLOCK), start.to(tl.int64), length, span - 1)


@triton.jit
def if_needed(tile: Tile, needed_ptr: tl.tensor) -> Tile:
    """A sequence whose first row holds 0 at `needed_ptr` counts as padding."""
    length = tile.sequence_length
    if needed_ptr is not None:
        length = tl.where(tl.load(needed_ptr + tile.sequence_start, length > 0, 0) != 0, length, 0)
    return Tile(tile.first_row, tile.rows, tile.sequence_start, length, tile.sequence)


@triton.jit
def own_rows(head_ptr: tl.tensor, stride: tl.tensor, tile: Tile) -> Rows:
    return Rows(head_ptr + tile.first_row * stride, stride, tile.rows)


@triton.jit
def sequence_rows(head_ptr: tl.tensor, stride: tl.tensor, tile: Tile, matrix: tl.tensor, column: tl.tensor) -> Streamed:
    rows = Rows(head_ptr + tile.sequence_start * stride, stride, tile.sequence_length)
    return Streamed(rows, matrix, tile.sequence_start.to(tl.int32), column.to(tl.int32))


@triton.jit
def at_fitting_height(
    compute: tl.constexpr, own: tl.tuple, others: tl.tuple, rows: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Call `compute` for a tile of OWN rows, or of TAIL where that is enough. TAIL = 0 turns the short tile off.

    ChannelViT's lengths are 1 + mN, often one past a multiple of the tile, so a short last tile is the rule.
    """
    if rows > TAIL:
        compute(own, others, D, BLOCK_D, OWN, STEP, TAIL, PRECISION)
    elif TAIL > 0:  # noqa: SIM102 (settled at compile time, unlike the next test)
        if rows > 0:
            compute(own, others, D, BLOCK_D, TAIL, STEP, TAIL, PRECISION)


@triton.jit
def stream(
    step: tl.constexpr, state: tl.tuple, own: tl.tuple, others: tl.tuple, length: tl.tensor,
    D: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr, TAIL: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Fold `step` over a sequence: STEP rows at a time with no mask, then the rest in a masked step of STEP or TAIL."""
    if OWN == TAIL:  # A short tile is little work, so it takes one masked loop and keeps the code small.
        for done in range(0, length, STEP):
            state = step(state, own, others, done, STEP, D, True, PRECISION)
    else:
        whole = length // STEP * STEP
        for done in range(0, whole, STEP):
            state = step(state, own, others, done, STEP, D, False, PRECISION)
        if length - whole > TAIL:
            state = step(state, own, others, whole, STEP, D, True, PRECISION)
        elif TAIL > 0:  # noqa: SIM102
            if length > whole:
                state = step(state, own, others, whole, TAIL, D, True, PRECISION)
    return state


@triton.jit
def exponent(scores: tl.tensor, offset: tl.tensor, scale_log2: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(scores - offset) * scale_log2. For half inputs that is one FMA per score; float32 needs the exact difference."""
    return (scores - offset) * scale_log2 if dtype == tl.float32 else scores * scale_log2 - offset * scale_log2


@triton.jit
def load_rows(
    rows: Rows, ROWS: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr = True
) -> tl.tensor:
    """[ROWS, BLOCK_D]: zero past column D and, if MASKED, past the last row."""
    row = tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, BLOCK_D)[None, :]
    at = rows.ptr + (row * rows.stride + col)
    if MASKED:
        tile = tl.load(at, (row < rows.length) & (col < D), 0.0)
    elif D < BLOCK_D:
        tile = tl.load(at, col < D, 0.0)
    else:
        tile = tl.load(at)
    return tile


@triton.jit
def load_step(
    source: Streamed, done: tl.tensor, STEP: tl.constexpr, D: tl.constexpr, BLOCK_D: tl.constexpr, MASKED: tl.constexpr
) -> tl.tensor:
    """The STEP rows after the first `done`. A descriptor cannot stop at a sequence's end, so it reads whole steps."""
    if not MASKED and isinstance(source.matrix, tl.tensor_descriptor):
        tile = source.matrix.load([source.row + done, source.column])
    else:
        rows = source.rows
        rest = Rows(rows.ptr + tl.cast(done, tl.int64) * rows.stride, rows.stride, rows.length - done)
        tile = load_rows(rest, STEP, D, BLOCK_D, MASKED)
    return tile


@triton.jit
def store_rows(rows: Rows, tile: tl.tensor, D: tl.constexpr) -> None:
    row = tl.arange(0, tile.shape[0])[:, None]
    col = tl.arange(0, tile.shape[1])[None, :]
    tl.store(rows.ptr + (row * rows.stride + col), tile.to(rows.ptr.dtype.element_ty), (row < rows.length) & (col < D))


@triton.jit(do_not_specialize=["T"], do_not_specialize_on_alignment=["end_ptr"])
def clear_padding(x_ptr: tl.tensor, end_ptr: tl.tensor, T: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    # Zero the rows of a dense [T, WIDTH] matrix from row `*end_ptr` on. The programs take turns along those elements.
    start = tl.maximum(tl.load(end_ptr), 0).to(tl.int64) * WIDTH
    end = tl.cast(T, tl.int64) * WIDTH
    for first in range(start + tl.program_id(0) * BLOCK, end, tl.num_programs(0) * BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        tl.store(x_ptr + at, 0.0, at < end)
