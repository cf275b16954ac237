"""Offsets past 2^31 in the loads and stores that all of the product kernels share."""

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from chvit_kernels.chain.linear_kernels import load_tile, store_tile  # noqa: E402
from tests.proof import DEVICE  # noqa: E402

pytestmark = pytest.mark.kernel


@triton.jit
def _double(ptr, first_row, rows, WIDTH: tl.constexpr):
    store_tile(ptr, first_row, 16, rows, load_tile(ptr, first_row, 16, rows, WIDTH, 16, 16).to(tl.float32) * 2, WIDTH)


def test_the_last_rows_of_a_matrix_of_more_than_2_to_the_31_elements():
    """On a CPU the rows before them are never touched, so they cost no memory."""
    matrix = torch.empty(2**31 // 1536 + 100, 1536, dtype=torch.float16, device=DEVICE)
    matrix[-8:] = 1
    _double[(1,)](matrix, len(matrix) - 7, len(matrix) - 1, 1536)
    expected = torch.ones(8, 1536)
    expected[1:7, 16:32] = 2
    assert torch.equal(matrix[-8:].float().cpu(), expected)
