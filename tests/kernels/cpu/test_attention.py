"""The `cpu` backend of varlen_attention, on every instruction set, and on the cases of the Triton kernel's tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.attention.op import OP
from tests.kernels.attention import test_varlen as varlen
from tests.proof import in_nan, passes

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("each_set")]


def make(lengths, **sizes):
    return varlen.make(lengths, torch.float32, **sizes)


def check(inputs, lengths, scale=None):
    return varlen.check(*inputs, lengths, "cpu", scale)


def run(qkv, cotangent, lengths):
    return passes(varlen.attention(lengths, "cpu"), [qkv], [cotangent])


@pytest.mark.parametrize("size", [16, 32, 48, 64, 80, 128, 256])
def test_every_head_size(size):
    check(make([129, 84], heads=2, size=size), [129, 84])


@pytest.mark.parametrize("edge", [4, 6, 8, 16, 64, 72, 256])
def test_lengths_around_every_tile(edge):
    for length in edge - 1, edge, edge + 1:
        check(make([length], size=64), [length])


def test_a_long_sequence():
    check(make([1569], size=64), [1569])


def test_a_lone_key_gives_exactly_its_value():
    qkv, cotangent = make([1, 1], heads=2, size=64)
    out, grad = run(qkv, cotangent, [1, 1])
    assert torch.equal(out, qkv[:, 2]) and torch.equal(grad[:, 2], cotangent) and not grad[:, :2].any()


@pytest.mark.parametrize("lengths", [[0, 5, 3], [5, 3, 0], [5, 0, 0, 3], [0, 0], []], ids=str)
@pytest.mark.parametrize("padding", [0, 140])
def test_empty_sequences_and_padding(lengths, padding):
    out, grad = check(make(lengths, heads=2, padding=padding), lengths)
    assert not out[sum(lengths) :].any() and not grad[sum(lengths) :].any()


@pytest.mark.parametrize("level", [1e4, -1e4])
def test_every_logit_far_from_zero(level):
    qkv, cotangent = make([150, 9])
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 200, level / 50
    check((qkv, cotangent), [150, 9])


@pytest.mark.parametrize("spread", [3, 10, 45])
def test_logits_spread_up_to_1e4(spread):
    qkv, cotangent = make([150, 9])
    qkv[:, :2] *= spread
    check((qkv, cotangent), [150, 9])


@pytest.mark.parametrize("form", varlen.STRIDED)
def test_strided_inputs(form):
    check(varlen.strided(*make([20, 7], heads=2), form), [20, 7])


def test_a_nan_stays_in_its_sequence():
    lengths = [20, 20, 7]
    qkv, cotangent = make(lengths, size=10)
    clean = run(qkv, cotangent, lengths)
    qkv[25, 1, 0, 3] = torch.nan
    for before, after in zip(clean, run(qkv, cotangent, lengths), strict=True):
        assert torch.equal(before[:20], after[:20]) and torch.equal(before[40:], after[40:])
        assert after[20:40].isnan().all()


def test_a_sequence_that_drop_path_drops_is_skipped():
    varlen.check_skipping("cpu", torch.float32)


@given(
    lengths=st.lists(st.integers(0, 300), max_size=3),
    heads=st.integers(1, 3),
    size=st.integers(1, 70),
    padding=st.integers(0, 5),
    scale=st.sampled_from([None, 0.3, -0.2]),
)
def test_drawn_shapes(lengths, heads, size, padding, scale):
    torch.manual_seed(0)
    check(make(lengths, heads=heads, size=size, padding=padding), lengths, scale)


def test_more_than_65535_sequences():
    qkv, cotangent = make([2] * 70_000)
    last = check((qkv[-6:], cotangent[-6:]), [2] * 3)
    for got, expected in zip(run(qkv, cotangent, [2] * 70_000), last, strict=True):
        assert got.isfinite().all() and torch.equal(got[-6:], expected)


def test_offsets_past_2_to_the_31():
    qkv, cotangent = make([300, 10])
    spread = torch.empty(310 * 2**23).as_strided(qkv.shape, (2**23, 16, 16, 1)).copy_(qkv)
    assert all(map(torch.equal, run(spread, cotangent, [300, 10]), run(qkv, cotangent, [300, 10])))


def test_the_same_bits_on_any_number_of_threads(on_threads):
    lengths = [700, 3, 197]
    qkv, cotangent = make(lengths, heads=2, size=64)
    first, *others = (on_threads(count, lambda: run(qkv, cotangent, lengths)) for count in (1, 1, 2, 7))
    assert all(all(map(torch.equal, first, other)) for other in others)


def test_its_log_sum_exp_is_that_of_the_other_backends():
    qkv, _ = make([150, 9], heads=2, padding=2)
    args = qkv, Lengths("", in_nan(torch.tensor([0, 150, 159], dtype=torch.int32)), None, 161, 150), 0.25
    torch.testing.assert_close(OP.backends["cpu"].forward(*args), OP.backends["torch"].forward(*args))


def test_the_callers_tiny_numbers_are_not_flushed_afterwards():
    run(*make([5]), [5])
    assert torch.tensor(1e-30) * 1e-10 > 0
