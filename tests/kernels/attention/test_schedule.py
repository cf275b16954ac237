"""The map from a program's slot to its tile."""

import itertools

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from chvit_kernels.attention.ragged import locate, slots  # noqa: E402
from tests.proof import DEVICE  # noqa: E402

pytestmark = pytest.mark.kernel


@triton.jit
def _find(cu_ptr, slot_ptr, out_ptr, B, T, BLOCK: tl.constexpr):
    tile = locate(cu_ptr, tl.load(slot_ptr + tl.program_id(0)), B, T, BLOCK)
    at = out_ptr + 4 * tl.program_id(0)
    tl.store(at, tile.sequence_start)
    tl.store(at + 1, tile.sequence_length)
    tl.store(at + 2, tile.first_row)
    tl.store(at + 3, tile.rows)


def tiles_of(lengths, padding, chosen):
    cu = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=DEVICE)
    count = slots(sum(lengths) + padding, len(lengths), 64)
    picked = torch.arange(count, dtype=torch.int32, device=DEVICE)[chosen]
    out = torch.empty(len(picked), 4, dtype=torch.int64, device=DEVICE)
    _find[(len(picked),)](cu, picked, out, len(lengths), sum(lengths) + padding, 64)
    return [tile for tile in out.tolist() if tile[3] > 0]


def expected_tiles(lengths, padding):
    starts = [0, *itertools.accumulate(lengths)]
    spans = [*zip(starts, lengths, lengths, strict=False), (starts[-1], padding, 0)]
    return [[a, keys, a + at, min(64, size - at)] for a, size, keys in spans for at in range(0, size, 64)]


def test_each_tile_has_one_slot_and_a_short_sequence_no_more():
    lengths = [1, 0, 64, 65, 1000, 63, 0, 129]
    assert tiles_of(lengths, 70, slice(None)) == expected_tiles(lengths, 70)


@pytest.mark.parametrize("count", [126, 127, 16_383, 70_000])
def test_the_search_finds_the_ends_of_a_long_batch(count):
    lengths = torch.randint(0, 130, (count,)).tolist()
    first, last, expected = (
        tiles_of(lengths, 5, slice(12)),
        tiles_of(lengths, 5, slice(-12, None)),
        expected_tiles(lengths, 5),
    )
    assert len(first) > 4 and first == expected[: len(first)]
    assert len(last) > 4 and last == expected[-len(last) :]
