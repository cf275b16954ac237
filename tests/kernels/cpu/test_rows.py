"""The `cpu` backend of the MLP and the norms, on every instruction set."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from chvit_kernels import add_layer_norm, mlp
from chvit_kernels.chain import steps
from tests.kernels.layer_norm import test_layer_norm as norm
from tests.kernels.linear.formula import draw
from tests.kernels.linear.test_linear import check_norm
from tests.kernels.mlp import test_mlp as layers
from tests.proof import in_nan, passes

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("each_set")]


@given(rows=st.integers(0, 200), width=st.integers(3, 400), scaled=st.booleans())
def test_drawn_shapes(rows, width, scaled):
    torch.manual_seed(0)
    scale = in_nan(torch.randint(0, 2, (rows,)) / 0.9) if scaled else None
    norm.check("cpu", *norm.make((rows, width), torch.float32), scale)
    check_norm("cpu", draw(rows, 24), width, scaled=scaled)
    layers.check("cpu", draw(rows, 24), width, 40)


def test_a_mean_far_from_zero():
    norm.test_a_mean_far_from_zero("cpu")


def test_one_value_far_from_the_others():
    inputs, cotangents = norm.make((40, 384), torch.float32)
    inputs[1][:20, 0] += 1e3
    inputs[1][20:, 7] -= 1e3
    norm.check("cpu", inputs, cotangents)


def test_strided_inputs_and_gradients_of_stride_zero():
    norm.test_strided_inputs_and_gradients_of_stride_zero("cpu")


def test_it_is_the_erf_gelu_at_every_value():
    values = torch.cat([torch.linspace(-15, 15, 16_000 - 8), torch.tensor([0.0, 1e-6, 60, -60, 1e30, -1e30, 3, -3])])
    x, eye = values.view(-1, 16), torch.eye(16)
    hidden, pre = steps.hidden(x, eye, torch.zeros(16), True, "cpu")
    slope, again, _ = steps.hidden_backward(torch.ones_like(x), eye, pre, "cpu")
    assert torch.equal(hidden, again)
    for got, exact in zip((hidden, slope), passes(F.gelu, [x.double()], [torch.ones_like(x)]), strict=True):
        torch.testing.assert_close(got.double(), exact, rtol=3e-7, atol=2e-7)


def test_a_nan_stays_in_its_row():
    inputs = layers.inputs_for(draw(20, 16), 35, 16)
    normed = norm.make((20, 35), torch.float32)
    inputs[0][7, 3] = normed[0][0][7, 3] = torch.nan
    for results in (
        passes(partial(mlp, backend="cpu"), inputs, [draw(20, 16)])[:2],
        passes(partial(add_layer_norm, backend="cpu"), *normed)[:4],
    ):
        assert all(x.isnan().any(1).nonzero().tolist() == [[7]] for x in results)


def test_the_same_bits_on_any_number_of_threads(on_threads):
    inputs = norm.make((700, 100), torch.float32)
    run = partial(passes, partial(add_layer_norm, backend="cpu"), *inputs)
    first, *others = (on_threads(count, run) for count in (1, 2, 7))
    assert all(all(map(torch.equal, first, other)) for other in others)
