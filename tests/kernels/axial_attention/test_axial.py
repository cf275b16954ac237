"""axial_attention against full attention under its mask in float64, on the cases that have broken other kernels."""

import itertools
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit_kernels import BackendError, tiles
from chvit_kernels.attention import dense
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.axial_attention import axial_attention, torch_backend
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.axial_attention.op import OP
from tests.kernels.axial_attention import formula as oracle
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel
BACKENDS = ["triton", "torch", "reference"]
backends = pytest.mark.parametrize("backend", BACKENDS)
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def integers(values):
    return in_nan(torch.tensor(values, dtype=torch.int32))


def lengths_of(grids, extra=1):
    return [extra + grid[0] * grid[1] if grid else 0 for grid in grids]


def make(grids, dtype, heads=1, size=16, padding=0, extra=1):
    real = sum(lengths_of(grids, extra))
    qkv, cotangent = (torch.randn(real + padding, *parts, heads, size).to(dtype) for parts in ((3,), ()))
    qkv[real:] = cotangent[real:] = torch.nan
    return in_nan(qkv), in_nan(cotangent)


def attention(grids, backend, extra=1, scale=None):
    lengths = lengths_of(grids, extra)
    layout = (
        integers([0, *itertools.accumulate(lengths)]),
        max([0, *lengths]),
        integers([(g or (1, 1))[1] for g in grids]),
    )
    return lambda qkv: axial_attention(qkv, *layout, extra=extra, scale=scale, backend=backend)


def check(qkv, cotangent, grids, backend, extra=1, scale=None):
    formula = partial(oracle.axial_attention, grids=grids, extra=extra, scale=scale)
    return assert_matches(attention(grids, backend, extra, scale), formula, [qkv], [cotangent])


def test_the_oracle_passes_gradcheck_and_counts_its_keys():
    qkv, grids = (
        torch.randn(13, 3, 1, 2, dtype=torch.float64, device=DEVICE, requires_grad=True),
        [(2, 3), None, (1, 2)],
    )
    assert torch.autograd.gradcheck(partial(oracle.axial_attention, grids=grids, extra=2), [qkv], fast_mode=True)
    assert torch.autograd.gradcheck(attention(grids, "torch", 2), [qkv], fast_mode=True)
    assert oracle.mask(8, 49, 1).sum(1).tolist() == [393] + [49 + 8] * 392


@pytest.mark.parametrize("size", [24, 64, 80])
@dtypes
def test_shipped_tiles(size, dtype):
    tables = [{key: tile for key, tile in tiles.table(arch)["tiles"].items() if "axial" in key} for arch in (80, 90)]
    grids = [(3, 6)] if dtype == torch.float32 and DEVICE.type == "cpu" else [(3, 23)]
    for table in tables[: 1 + (tables[0] != tables[1])]:
        with tiles.override(table):
            check(*make(grids, dtype, size=size), grids, "triton")


@backends
@pytest.mark.parametrize(
    "grids", [[(2, 63), (1, 1)], [(2, 64)], [(2, 65)], [(65, 2)], [(31, 2), (9, 7), (8, 8)]], ids=str
)
def test_lines_and_sequences_around_a_tile(backend, grids):
    check(*make(grids, torch.bfloat16), grids, backend)


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize(
    ("grids", "padding"),
    [([None, (2, 3), None, (0, 4), (3, 1), None], 0), ([(2, 2), (1, 4), (2, 2)], 70), ([None, None], 3), ([], 0)],
    ids=str,
)
def test_empty_sequences_and_padding(backend, grids, padding):
    out, grad = check(*make(grids, torch.float16, padding=padding), grids, backend)
    assert not out[len(out) - padding :].any() and not grad[len(out) - padding :].any()


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("extra", [5, 17])  # The second fills more than a tile of float32.
def test_extra_rows_see_and_are_seen_by_all(backend, extra):
    check(*make([(3, 5)], torch.float32, padding=2, extra=extra), [(3, 5)], backend, extra)


@backends
@dtypes
@pytest.mark.parametrize("level", [1e4, -1e4])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's NumPy sees the rows that are not stored.
def test_every_logit_far_from_zero(backend, dtype, level):
    qkv, cotangent = make([(3, 7)], dtype)
    qkv[:, 0, :, 0], qkv[:, 1, :, 0] = 200, level / 50
    check(qkv, cotangent, [(3, 7)], backend)


@dtypes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_spread_over_1e4(dtype):
    """For our kernel. One of a query's two parts then has no weight at all."""
    from tests.kernels.interpreter import exact_products_in_order

    qkv, cotangent = make([(3, 23), (2, 4)], dtype)
    qkv[:, :2] *= 45
    assert (qkv[:70, 0, 0].double() @ qkv[:70, 1, 0].double().T / 4).abs().max() > 7e3
    with exact_products_in_order():
        check(qkv, cotangent, [(3, 23), (2, 4)], "triton")


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("form", ["odd offset", "sliced", "permuted", "expanded"])
def test_strided_inputs(backend, form):
    qkv, cotangent = make([(3, 4)], torch.float16, heads=2)
    if form == "odd offset":
        qkv, cotangent = in_nan(qkv, 1), in_nan(cotangent, 3)
    elif form == "sliced":
        qkv = qkv.new_full((26, 3, 3, 19), torch.nan)[::2, :, 1:, 3:].copy_(qkv)
    elif form == "permuted":
        qkv, cotangent = qkv.transpose(0, 2).contiguous().transpose(0, 2), cotangent.mT.contiguous().mT
    else:
        qkv, cotangent = qkv[:, :, :1].expand_as(qkv), cotangent.new_ones(()).expand_as(cotangent)
    check(qkv, cotangent, [(3, 4)], backend)


@backends
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_sequence_and_the_rest_keep_their_bits(backend):
    grids = [(3, 3)] * 3 if DEVICE.type == "cpu" else [(8, 196)] * 3
    (qkv, cotangent), length = make(grids, torch.float16), lengths_of(grids)[0]
    clean = passes(attention(grids, backend), [qkv], [cotangent])
    qkv[length:-length] = cotangent[length:-length] = torch.nan
    for before, after in zip(clean, passes(attention(grids, backend), [qkv], [cotangent]), strict=True):
        assert torch.equal(before[:length], after[:length]) and torch.equal(before[-length:], after[-length:])


@settings(max_examples=6)
@given(
    grids=st.lists(st.none() | st.tuples(st.integers(1, 7), st.integers(1, 14)), min_size=1, max_size=2),
    size=st.sampled_from([1, 8, 40]),
    padding=st.integers(0, 5),
    extra=st.integers(1, 3),
    scale=st.sampled_from([None, 0.3]),
)
def test_drawn_shapes(grids, size, padding, extra, scale):
    for backend in BACKENDS:
        check(*make(grids, torch.float16, 1, size, padding, extra), grids, backend, extra, scale)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "as in float64 on a GPU"])
def test_the_torch_backend_in_chunks_and_in_groups(fused, monkeypatch):
    monkeypatch.setattr(torch_backend, "_CHUNK_ON_CPU", 1000)
    monkeypatch.setattr(dense, "_CHUNK_SCORES", 100)
    if not fused:
        monkeypatch.setattr(dense, "best", lambda _: dense.CHUNKED)
    grids = [(3, 8), (3, 8), (4, 6), (1, 5), (3, 8)]
    check(*make(grids, torch.float64, heads=2, padding=3, extra=2), grids, "torch", 2)


def test_offsets_past_2_to_the_31():
    """Rows far apart in a buffer that is never touched in between, so that it costs no memory on a CPU."""
    grids, stride = [(13, 20)], 2**23 - 16
    qkv, cotangent = make(grids, torch.float16)
    spread = torch.empty(261 * stride, dtype=qkv.dtype, device=DEVICE).as_strided(qkv.shape, (stride, 16, 16, 1))
    assert 260 * stride > 2**31
    check(spread.copy_(qkv), cotangent, grids, "triton")


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("edges", "patches"), [([0, 9, 500], [0, -3]), ([-7, 2, 40], [2**31 - 1, 5]), ([0, 1, 2**31 - 1], [7, 7])], ids=str
)
def test_an_unchecked_layout_stays_in_bounds(edges, patches):
    """On a GPU the values are not checked, since that would wait. The NaN around the input shows any stray read."""
    qkv, cotangent = make([(3, 13)], torch.float16)
    args, backend = (
        (qkv, Axes(Lengths("", integers(edges), None, 40, 1), integers(patches), None, 2), 0.25),
        OP.backends["triton"],
    )
    out, lse = backend.forward(*args)
    assert out.isfinite().all() and backend.backward(cotangent, out, lse, *args).isfinite().all()
    trial = OP.trial(*args)  # The chooser's check mends such a layout.
    assert trial.error(OP.backends["torch"]) <= trial.tolerance


def test_a_lone_key_gives_its_score_no_gradient():
    qkv = (30 * torch.randn(8, 3, 2, 64, device=DEVICE)).requires_grad_()
    cotangent = torch.randn_like(qkv[:, 0])
    axial_attention(qkv, integers(list(range(9))), 1, 4, backend="torch").backward(cotangent)
    assert not qkv.grad[:, :2].any()
    torch.testing.assert_close(qkv.grad[:, 2], cotangent)


def test_one_number_for_all_and_autocast():
    qkv, _ = make([(3, 4), (2, 4)], torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        got = axial_attention(qkv, integers([0, 13, 22]), 13, 4, backend="torch")
    assert torch.equal(got, attention([(3, 4), (2, 4)], "torch")(qkv.bfloat16()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"patches": 5}, ValueError, r"sequence 0 has 13 rows; it needs none, or 1 \(extra\) and a multiple of 5"),
        ({"patches": 5, "backend": "reference"}, ValueError, "sequence 0 has 13 rows"),
        ({"patches": 0}, ValueError, "patches is 0"),
        ({"patches": torch.zeros(1, dtype=torch.int32)}, ValueError, "patches is 0 for sequence 0"),
        ({"patches": torch.tensor([4])}, TypeError, r"a Python int, or int32 \[1\]"),
        ({"patches": torch.tensor([4]).int(), "patches_host": torch.tensor([3]).int()}, ValueError, "differs"),
        ({"extra": 0}, ValueError, "extra is 0"),
        ({"max_seqlen": 12}, ValueError, "max_seqlen is 12"),
        ({"scale": -1, "backend": "triton"}, BackendError, "a positive one"),
    ],
)
def test_bad_input(change, error, message):
    arguments = {"max_seqlen": 13, "patches": 4} | change
    if isinstance(arguments["patches"], torch.Tensor):
        arguments["patches"] = arguments["patches"].to(DEVICE)
    with pytest.raises(error, match=message):
        axial_attention(make([(3, 4)], torch.float32)[0], integers([0, 13]), **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [*OP.backends, "auto"])
@pytest.mark.parametrize("grids", [[(40, 196), (7, 196)], [(8, 784), (1, 784)], [(18, 16), (3, 16), (200, 4)]], ids=str)
def test_the_workloads_sizes(backend, grids):
    check(*make(grids, torch.bfloat16, heads=6, size=64, padding=5), grids, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_more_than_65535_sequences_and_2_to_the_31_elements(backend):
    grids = [(5, 16)] * 70_000
    qkv = torch.randn(81 * len(grids), 3, 6, 64, dtype=torch.bfloat16, device=DEVICE)
    cotangent = torch.randn_like(qkv[:, 0])
    assert cotangent.numel() > 2**31
    whole = passes(attention(grids, backend), [qkv], [cotangent])
    last = check(qkv[-81:].clone(), cotangent[-81:].clone(), grids[:1], backend)
    torch.testing.assert_close([x[-81:] for x in whole], last)
