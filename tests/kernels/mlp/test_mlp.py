"""`mlp` and `mlp_add_layer_norm` against float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit_kernels import mlp, tiles
from chvit_kernels.chain import steps
from chvit_kernels.mlp import mlp_add_layer_norm
from tests.kernels import launches
from tests.kernels.linear import formula
from tests.kernels.linear.formula import draw, each_backend, layer
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel
dtypes = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def inputs_for(x, hidden, outputs):
    return [x, *layer(hidden, x.shape[-1]), *layer(outputs, hidden)]


def check(backend, x, hidden, outputs, arithmetic=None):
    op, inputs = partial(mlp, backend=backend), inputs_for(x, hidden, outputs)
    out, *_ = assert_matches(op, formula.mlp, inputs, [draw(*x.shape[:-1], outputs)], arithmetic)
    with torch.no_grad():  # This pass keeps nothing for a backward one.
        assert torch.equal(op(*inputs), out)


@pytest.mark.sanitize
@each_backend("triton", "torch", "reference")
def test_mlp(backend, dtype):
    check(backend, draw(3, 11, 24, dtype=dtype), 72, 40)


@pytest.mark.sanitize
@each_backend("triton", "torch", "reference")
def test_with_add_and_norm(backend, dtype):
    scale = in_nan((torch.rand(3, 7) > 0.3) / 0.7)
    inputs = [*inputs_for(draw(3, 7, 24, dtype=dtype), 72, 40), draw(3, 7, 40), draw(40), draw(40)]
    op = partial(mlp_add_layer_norm, scale=scale, backend=backend)
    assert_matches(op, formula.then_add_norm(formula.mlp, scale), inputs, [draw(3, 7, 40), draw(3, 7, 40)])


@pytest.mark.parametrize("arch", [80, 90])
@dtypes
def test_shipped_tiles(arch, dtype):
    with tiles.override(tiles.table(arch)["tiles"]):
        check("triton", draw(33 if dtype == torch.float32 else 129, 72, dtype=dtype), 136, 72)


@settings(max_examples=10)
@given(rows=st.integers(0, 70), sizes=st.tuples(*[st.integers(2, 80)] * 3), descriptors=st.booleans())
def test_drawn_shapes(rows, sizes, descriptors):
    with launches.with_descriptors(descriptors):
        check("triton", draw(rows, sizes[0], dtype=torch.float16), *sizes[1:], arithmetic=torch.float16)


@pytest.mark.sanitize
def test_an_odd_offset_and_a_gradient_of_stride_zero():
    inputs = [in_nan(x, 1) for x in inputs_for(draw(9, 16, dtype=torch.bfloat16), 32, 16)]
    cotangent = inputs[0].new_ones(()).expand(9, 16)
    assert_matches(partial(mlp, backend="triton"), formula.mlp, inputs, [cotangent], arithmetic=torch.bfloat16)


@dtypes
def test_it_is_the_erf_gelu_at_every_value(dtype):
    """Element by element, so that the tanh form, which is off by 5e-4 near 2.7, would fail in float16."""
    values = torch.cat([torch.linspace(-9, 9, 1000), torch.tensor([0.0, 1e-6, 60, -60, 6e4, -6e4, 3, -3])])
    x, eye = in_nan(values.to(dtype).view(-1, 16)), in_nan(torch.eye(16, dtype=dtype))
    hidden, pre = steps.hidden(x, eye, torch.zeros(16, device=DEVICE), True, "triton")
    slope, again, _ = steps.hidden_backward(torch.ones_like(x), eye, pre, "triton")
    assert torch.equal(hidden, again)
    for got, exact in zip((hidden, slope), passes(F.gelu, [x.double()], [torch.ones_like(x)]), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=2 * torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gelu_is_within_one_rounding_at_every_number_of_a_half_format(dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x, eye = in_nan(values.where(values.isfinite(), 0).view(-1, 16)), in_nan(torch.eye(16, dtype=dtype))
    hidden, pre = steps.hidden(x, eye, torch.zeros(16, device=DEVICE), True, "triton")
    slope, _, _ = steps.hidden_backward(torch.ones_like(x), eye, pre, "triton")
    for got, exact in zip((hidden, slope), passes(F.gelu, [x.double()], [torch.ones_like(x)]), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_stays_in_its_row():
    inputs = inputs_for(draw(20, 16, dtype=torch.bfloat16), 32, 16)
    inputs[0][7, 3] = torch.nan
    out, d_x, *_ = passes(partial(mlp, backend="triton"), inputs, [draw(20, 16)])
    assert out.isnan().any(1).nonzero().tolist() == d_x.isnan().any(1).nonzero().tolist() == [[7]]


def test_under_autocast_it_keeps_one_wide_activation_and_casts_each_weight_once():
    inputs, kept = [x.requires_grad_() for x in inputs_for(draw(50, 16), 64, 16)], []
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x)
    with torch.autocast(DEVICE.type, torch.bfloat16), keeping:
        assert mlp(*inputs, backend="triton").dtype == torch.bfloat16
    assert sorted(tuple(x.shape) for x in kept if x.dtype == torch.bfloat16) == [(16, 64), (50, 16), (50, 64), (64, 16)]


def test_bad_input():
    x, weight1, bias1, weight2, bias2 = inputs_for(draw(5, 16), 32, 16)
    with pytest.raises(ValueError, match=r"weight2 has shape \[32, 16\]; it needs \[N, 32\]"):
        mlp(x, weight1, bias1, weight1, bias2)
    with pytest.raises(ValueError, match=r"bias1 has shape \[16\]; it needs \[32\]"):
        mlp(x, weight1, bias2, weight2, bias2)
    with pytest.raises(TypeError, match=r"x is torch\.int64"):
        mlp(x.long(), weight1, bias1, weight2, bias2)


@pytest.mark.gpu
def test_the_workloads_sizes():
    check("triton", draw(56_512, 384, dtype=torch.bfloat16), 1536, 384)
