"""varlen_attention against the float64 formula, on the cases that have broken other kernels."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit_kernels import tiles, varlen_attention
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.attention.op import OP
from tests.kernels import launches
from tests.kernels.attention import formula as oracle
from tests.proof import DEVICE, DTYPES, assert_error_rule, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel
BACKENDS = ["triton", "torch", "reference"]
backends = pytest.mark.parametrize("backend", BACKENDS)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def edges(lengths):
    return in_nan(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))


def make(lengths, dtype, heads=1, size=16, padding=0):
    rows = sum(lengths) + padding
    qkv, cotangent = torch.randn(rows, 3, heads, size).to(dtype), torch.randn(rows, heads, size).to(dtype)
    qkv[sum(lengths) :] = cotangent[sum(lengths) :] = torch.nan
    return in_nan(qkv), in_nan(cotangent)


def attention(lengths, backend, scale=None, short=False):
    """Unless `short`, the Triton backend is given a bound that makes it take its tiles for long sequences."""
    bound = max([*lengths, 0 if short or backend != "triton" else tiles.SHORT + 1])
    return partial(varlen_attention, cu_seqlens=edges(lengths), max_seqlen=bound, scale=scale, backend=backend)


def check(qkv, cotangent, lengths, backend, scale=None, short=False):
    formula = partial(oracle.varlen_attention, cu_seqlens=edges(lengths), scale=scale)
    return assert_matches(attention(lengths, backend, scale, short), formula, [qkv], [cotangent])


def test_the_oracle_passes_gradcheck():
    qkv = torch.randn(9, 3, 2, 4, dtype=torch.float64, device=DEVICE, requires_grad=True)
    assert torch.autograd.gradcheck(partial(oracle.varlen_attention, cu_seqlens=edges([3, 0, 5])), [qkv])
    assert torch.autograd.gradcheck(attention([3, 0, 5], "torch"), [qkv])


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("size", [16, 32, 48, 64, 80, 128])
@dtypes
def test_shipped_tiles_at_every_head_size(arch, size, dtype):
    lengths = [33, 5] if dtype == torch.float32 and DEVICE.type == "cpu" else [129, 84]
    with tiles.override(tiles.table(arch)["tiles"]):
        check(*make(lengths, dtype, size=size), lengths, "triton")


@pytest.mark.parametrize("arch", [80, 90])
def test_shipped_tiles_for_short_sequences(arch):
    lengths = [17, 65, 113]
    with tiles.override(tiles.table(arch)["tiles"]):
        check(*make(lengths, torch.bfloat16, size=64), lengths, "triton", short=True)


@pytest.mark.parametrize("offset", [16, 1], ids=["aligned", "unaligned, so read by pointers"])
def test_tensor_descriptors(offset):
    lengths = [5, 150, 64]
    qkv, cotangent = (in_nan(x, offset) for x in make(lengths, torch.bfloat16, heads=2, size=32, padding=3))
    with tiles.override(tiles.table(90)["tiles"]):
        expected = passes(attention(lengths, "triton"), [qkv], [cotangent])
        with launches.with_descriptors():
            got = check(qkv, cotangent, lengths, "triton")
    assert DEVICE.type == "cuda" or all(map(torch.equal, got, expected))


@backends
@dtypes
def test_lengths_around_every_tile(backend, dtype):
    table = tiles.table(tiles.arch_of(DEVICE))["tiles"]
    used = [table[tiles.key(f"attention_{kernel}", dtype, 64)] for kernel in ("forward", "dq", "dkv")]
    steps = {tile[name] for tile in used for name in ("OWN", "STEP", "TAIL")} | {t["OWN"] + t["TAIL"] for t in used}
    lengths = [1, *sorted({step + nudge for step in steps - {0} for nudge in (-1, 0, 1)})]
    check(*make(lengths, dtype, size=64), lengths, backend)


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("lengths", [[0, 5, 3], [5, 3, 0], [5, 0, 0, 3], [0, 0], []], ids=str)
@pytest.mark.parametrize("padding", [0, 3])
def test_empty_sequences_and_padding(backend, lengths, padding):
    out, grad = check(*make(lengths, torch.float16, heads=2, padding=padding), lengths, backend)
    assert not out[sum(lengths) :].any()
    assert not grad[sum(lengths) :].any()


@pytest.mark.sanitize
@backends
@dtypes
def test_padding_of_several_tiles(backend, dtype):
    out, grad = check(*make([70], dtype, size=48, padding=140), [70], backend)
    assert not out[70:].any()
    assert not grad[70:].any()


@backends
@dtypes
@pytest.mark.parametrize("level", [1e4, -1e4])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the rows that are not stored.
def test_every_logit_far_from_zero(backend, dtype, level):
    qkv, cotangent = make([70, 9], dtype)
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 200, level / 50
    check(qkv, cotangent, [70, 9], backend)


@dtypes
def test_logits_spread_over_1e4(dtype):
    """For our kernel. PyTorch's fused one, the torch backend, keeps no correction of its log-sum-exp."""
    qkv, cotangent = make([70, 9], dtype)
    qkv[:, :2] *= 45
    assert (qkv[:70, 0, 0].double() @ qkv[:70, 1, 0].double().T / 4).abs().max() > 7e3
    check(qkv, cotangent, [70, 9], "triton")


STRIDED = ["odd offset", "sliced", "permuted", "dense axis strided", "expanded"]


def strided(qkv, cotangent, form):
    if form == "odd offset":
        qkv, cotangent = in_nan(qkv, 1), in_nan(cotangent, 3)
    elif form == "sliced":
        qkv = qkv.new_full((54, 3, 3, 19), torch.nan)[::2, :, 1:, 3:].copy_(qkv)
    elif form == "permuted":
        qkv, cotangent = qkv.transpose(0, 2).contiguous().transpose(0, 2), cotangent.mT.contiguous().mT
    elif form == "dense axis strided":
        qkv = qkv.mT.contiguous().mT
    else:
        qkv, cotangent = qkv[:, :, :1].expand_as(qkv), cotangent.new_ones(()).expand_as(cotangent)
    return qkv, cotangent


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("form", STRIDED)
def test_strided_inputs(backend, form):
    check(*strided(*make([20, 7], torch.float16, heads=2), form), [20, 7], backend)


@backends
def test_a_nan_stays_in_its_sequence(backend):
    lengths = [20, 20, 7]
    qkv, cotangent = make(lengths, torch.float16)
    clean = passes(attention(lengths, backend), [qkv], [cotangent])
    qkv[20:40] = cotangent[20:40] = torch.nan
    for before, after in zip(clean, passes(attention(lengths, backend), [qkv], [cotangent]), strict=True):
        assert torch.equal(before[:20], after[:20])
        assert torch.equal(before[40:], after[40:])


def check_skipping(backend, dtype):
    lengths, (qkv, cotangent) = [20, 0, 70, 7], make([20, 70, 7], dtype, heads=2, padding=3)
    needed = in_nan(torch.tensor([1.1] * 20 + [0.0] * 70 + [1.1] * 10))
    cotangent[20:90] = 0
    whole = passes(attention(lengths, backend), [qkv], [cotangent])
    whole[0][20:90] = 0
    qkv[20:90] = torch.nan  # It is not even read.
    assert all(map(torch.equal, passes(partial(attention(lengths, backend), needed=needed), [qkv], [cotangent]), whole))


@pytest.mark.sanitize
@dtypes
def test_a_sequence_that_drop_path_drops_is_skipped(dtype):
    check_skipping("triton", dtype)


@settings(max_examples=8)
@given(
    lengths=st.lists(st.integers(0, 70) | st.sampled_from([129, 145]), max_size=3),
    heads=st.integers(1, 2),
    size=st.sampled_from([1, 8, 24, 40]),
    padding=st.integers(0, 5),
    scale=st.sampled_from([None, 0.3]),
)
def test_drawn_shapes(lengths, heads, size, padding, scale):
    for backend in BACKENDS:
        check(*make(lengths, torch.float16, heads, size, padding), lengths, backend, scale)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_more_than_65535_sequences(backend):
    count = 70_000
    if backend == "triton" and DEVICE.type == "cpu":
        # The interpreter would take an hour over that grid. Here the slots are found for it, in `test_schedule`.
        count = 20
    lengths = [0] * (count - 3) + [2, 1, 2] if count == 20 else [2] * count
    qkv, cotangent = make(lengths, torch.float16)
    out, grad = passes(attention(lengths, backend), [qkv], [cotangent])
    assert out.isfinite().all() and grad.isfinite().all()
    tail, rows = lengths[-3:], sum(lengths[-3:])
    formula = partial(oracle.varlen_attention, cu_seqlens=edges(tail))
    plain, exact = (passes(formula, [x], [cotangent[-rows:]]) for x in (qkv[-rows:], qkv[-rows:].double()))
    for results in zip((out[-rows:], grad[-rows:]), plain, exact, strict=True):
        assert_error_rule(*results)


def test_offsets_past_2_to_the_31():
    """Rows far apart in a buffer that is never touched in between, so that it costs no memory on a CPU."""
    lengths, stride = [300, 10], 2**23 - 16
    qkv, cotangent = make(lengths, torch.float16)
    spread = torch.empty(310 * stride, dtype=qkv.dtype, device=DEVICE).as_strided(qkv.shape, (stride, 16, 16, 1))
    assert 300 * stride > 2**31
    attend = attention(lengths, "triton")
    for got, expected in zip(
        passes(attend, [spread.copy_(qkv)], [cotangent]), passes(attend, [qkv], [cotangent]), strict=True
    ):
        assert torch.equal(got, expected)


@dtypes
def test_the_same_bits_twice(dtype):
    lengths = [70, 3] if DEVICE.type == "cpu" else [1569, 197, 785] * 8
    qkv, cotangent = make(lengths, dtype, size=64)
    first, second = (passes(attention(lengths, "triton"), [qkv], [cotangent]) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.sanitize
@pytest.mark.parametrize("bad", [[0, 9, 500], [0, 30, 10, 40], [-7, 9, 40], [5, 9, 40], [0, 2**31 - 1, 40]], ids=str)
def test_unchecked_lengths_stay_in_bounds(bad):
    """On a GPU the values are not checked, since that would wait. The NaN around the input shows any stray read."""
    from chvit_kernels.attention import triton_backend as launch

    qkv, cotangent = make([40], torch.float16)
    args = (
        qkv,
        Lengths("", in_nan(torch.tensor(bad, dtype=torch.int32)), None, 40, 1),
        0.25,
    )  # A wrong max_seqlen.
    out, lse = launch.forward(*args)
    grad = launch.backward(cotangent, out, lse, *args)
    if bad == [0, 9, 500]:
        expected = passes(attention([9, 31], "triton"), [qkv], [cotangent])
        assert all(map(torch.equal, (out, grad), expected))
    assert out.isfinite().all() or bad == [0, 30, 10, 40]  # Where edges fall, some rows belong to no tile.
    assert out[30:].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [*OP.backends, "auto"])
@pytest.mark.parametrize("lengths", [[1569, 197, 785], [6273, 785], [289, 17, 257], [433, 145, 145]], ids=str)
def test_the_workloads_sizes(backend, lengths):
    optional = backend.startswith("flash") or backend == "cudnn_varlen"
    if optional and (reason := OP.reasons(*OP.examples(DEVICE, torch.bfloat16)[0])[backend]):
        pytest.skip(reason)
    check(*make(lengths, torch.bfloat16, heads=6, size=64, padding=5), lengths, backend, short=True)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    lengths = [1000] * 5600
    qkv = torch.randn(sum(lengths), 3, 6, 64, dtype=torch.bfloat16, device=DEVICE)
    cotangent = torch.randn_like(qkv[:, 0])
    assert cotangent.numel() > 2**31
    whole = passes(attention(lengths, "triton"), [qkv], [cotangent])
    last = check(qkv[-1000:].clone(), cotangent[-1000:].clone(), [1000], "triton")
    assert all(torch.equal(a[-1000:], b) for a, b in zip(whole, last, strict=True))
