import itertools
from functools import partial

import pytest
import torch

from chvit_kernels.attention import cls_attention
from tests.kernels.attention import formula as oracle
from tests.proof import DTYPES, assert_matches, in_nan

pytestmark = [pytest.mark.kernel, pytest.mark.parametrize("backend", ["triton", "torch", "reference"])]


def check(backend, lengths, dtype, size=16, padding=0, level=0.0, offset=16):
    cu = in_nan(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))
    q, cotangent = (in_nan(x.to(dtype), offset) for x in torch.randn(2, len(lengths), 2, size))
    kv = in_nan(torch.randn(sum(lengths) + padding, 2, 2, size).to(dtype), offset)
    kv[sum(lengths) :] = torch.nan
    if level:
        q[..., 0], kv[:, 0, :, 0] = 200, level / 50
    op, formula = (
        partial(cls_attention, cu_seqlens=cu, backend=backend),
        partial(oracle.cls_attention, cu_seqlens=cu),
    )
    *_, d_kv = assert_matches(op, formula, [q, kv], [cotangent])
    assert not d_kv[sum(lengths) :].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [16, 48, 64, 128])
def test_lengths_around_the_tile(backend, dtype, size):
    check(backend, [1, 127, 128, 129, 257], dtype, size)


@pytest.mark.sanitize
@pytest.mark.parametrize("lengths", [[0, 5, 0, 5, 3, 5, 0], [0, 0], []], ids=str)
def test_empty_sequences_padding_and_an_odd_offset(backend, lengths):
    check(backend, lengths, torch.float16, padding=300, offset=1)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("level", [1e4, -1e4])
def test_large_logits(backend, dtype, level):
    check(backend, [70] * 6, dtype, level=level)
