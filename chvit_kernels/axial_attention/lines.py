"""Triton helpers for axial attention: which tokens a program owns, and which it streams past them.

Each kernel runs twice. ACROSS, it takes a sequence's patch tokens patch by patch, and a line is one patch in all
planes. Else it takes them as they lie, and a line is a plane. Either way a program owns OWN tokens that follow each
other in that order, and streams the lines that they touch, under a mask that it computes. So many short lines share one
tile, and the grid is that of varlen attention, which needs nothing from the device.

The pass across comes first, and leaves out each token's own key and the extra rows. The pass along the planes takes
those too, and finishes what the first left. The pattern is symmetric, so all this holds for queries and for keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from chvit_kernels.attention.ragged import locate


class Tokens(NamedTuple):
    """Some tokens of a sequence: their places in the order of the pass, their rows, and which of them there are."""

    place: tl.tensor
    row: tl.tensor
    live: tl.tensor


class Sequence(NamedTuple):
    start: tl.tensor
    planes: tl.tensor
    patches: tl.tensor


class Work(NamedTuple):
    """A program's share. It streams `count` tokens: the extra rows unless ACROSS, then the places from `begin` on."""

    own: Tokens
    rows: tl.tensor  # Not positive where there is nothing to do.
    low: tl.tensor  # Each own token's line is the places from `low` to before `high`.
    high: tl.tensor
    crossed: tl.tensor  # The own tokens for which the pass across has left a part
    sequence: Sequence
    begin: tl.tensor
    count: tl.tensor


class Head(NamedTuple):
    """One head of a packed tensor."""

    ptr: tl.tensor
    stride: tl.tensor


@triton.jit
def _tokens(place: tl.tensor, live: tl.tensor, sequence: Sequence, EXTRA: tl.constexpr, ACROSS: tl.constexpr) -> Tokens:
    row = place
    if ACROSS:
        patch = (place - EXTRA) // sequence.planes
        row = EXTRA + (place - EXTRA - patch * sequence.planes) * sequence.patches + patch
    return Tokens(place, sequence.start + row, live)


@triton.jit
def _line_start(place: tl.tensor, line: tl.tensor, EXTRA: tl.constexpr) -> tl.tensor:
    return EXTRA + tl.maximum(place - EXTRA, 0) // line * line


@triton.jit
def find_work(
    cu_ptr: tl.tensor, patches_ptr: tl.tensor, slot: tl.tensor, B: tl.tensor, T: tl.tensor,
    OWN: tl.constexpr, EXTRA: tl.constexpr, ACROSS: tl.constexpr,
) -> Work:  # fmt: skip
    """Sizes are clamped, so no `patches` leads out of a sequence. Padding streams nothing."""
    tile = locate(cu_ptr, slot, B, T, OWN)
    length, first = tile.sequence_length, (tile.first_row - tile.sequence_start).to(tl.int32)
    patches = tl.maximum(tl.minimum(tl.load(patches_ptr + tile.sequence, length > 0, 1), length), 1)
    planes = tl.maximum((length - EXTRA) // patches, 1)
    crossed_end = tl.where(planes > 1, EXTRA + planes * patches, 0)
    place = first + tl.arange(0, OWN)
    crossed = (place >= EXTRA) & (place < crossed_end)
    if ACROSS:
        line, end, rows, live = planes, crossed_end, tl.minimum(tile.rows, crossed_end - first), crossed
    else:
        line, end, rows, live = patches, length, tile.rows, place < first + tile.rows
    begin, low = _line_start(first, line, EXTRA), _line_start(place, line, EXTRA)
    stop, high = tl.minimum(_line_start(first + rows - 1, line, EXTRA) + line, end), tl.minimum(low + line, end)
    count = stop - begin
    if not ACROSS:  # An extra row's line is the whole sequence.
        high = tl.where(place < EXTRA, end, high)
        count = tl.where(first < EXTRA, end, EXTRA + count)
    sequence = Sequence(tile.sequence_start, planes, patches)
    return Work(_tokens(place, live, sequence, EXTRA, ACROSS), rows, low, high, crossed, sequence, begin, count)


@triton.jit
def streamed(work: Work, done: tl.tensor, STEP: tl.constexpr, EXTRA: tl.constexpr, ACROSS: tl.constexpr) -> Tokens:
    """The STEP tokens after the first `done`."""
    turn = done + tl.arange(0, STEP)
    place = work.begin + turn if ACROSS else tl.where(turn < EXTRA, turn, work.begin - EXTRA + turn)
    return _tokens(place, turn < work.count, work.sequence, EXTRA, ACROSS)


@triton.jit
def visible(work: Work, others: Tokens, EXTRA: tl.constexpr, ACROSS: tl.constexpr) -> tl.tensor:
    """bool [OWN, STEP]: the pairs that belong to this pass."""
    place = others.place[None, :]
    in_line = (place >= work.low[:, None]) & (place < work.high[:, None])
    return in_line & (place != work.own.place[:, None]) if ACROSS else in_line | (place < EXTRA)


@triton.jit
def load(head: Head, row: tl.tensor, live: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr) -> tl.tensor:
    """[rows, BLOCK_D]: zero past column D, and where not `live`."""
    col = tl.arange(0, BLOCK_D)[None, :]
    return tl.load(head.ptr + row[:, None] * head.stride + col, live[:, None] & (col < D), 0.0)


@triton.jit
def store(head: Head, own: Tokens, tile: tl.tensor, D: tl.constexpr) -> None:
    col = tl.arange(0, tile.shape[1])[None, :]
    at = head.ptr + own.row[:, None] * head.stride + col
    tl.store(at, tile.to(head.ptr.dtype.element_ty), own.live[:, None] & (col < D))
