"""`linear` and `linear_add_layer_norm` against float64."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit_kernels import BackendError, tiles
from chvit_kernels.linear import linear, linear_add_layer_norm
from tests.kernels import launches
from tests.kernels.linear import formula
from tests.kernels.linear.formula import draw, each_backend, layer
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel


def check_linear(backend, x, outputs, cotangent=None):
    cotangent = draw(*x.shape[:-1], outputs) if cotangent is None else cotangent
    return assert_matches(
        partial(linear, backend=backend), formula.linear, [x, *layer(outputs, x.shape[-1])], [cotangent]
    )


def check_norm(backend, x, outputs, stream=torch.float32, scaled=True, shift=0.0):
    shape = (*x.shape[:-1], outputs)
    scale = in_nan((torch.rand(shape[:-1]) > 0.3) / 0.7, 1) if scaled else None
    inputs = [x, *layer(outputs, x.shape[-1]), draw(*shape, dtype=stream).add_(shift), draw(outputs), draw(outputs)]
    op = partial(linear_add_layer_norm, scale=scale, backend=backend)
    return assert_matches(op, formula.then_add_norm(formula.linear, scale), inputs, [draw(*shape), draw(*shape)])


@pytest.mark.sanitize
@each_backend("triton", "torch", "reference")
def test_linear(backend, dtype):
    check_linear(backend, draw(3, 23, 40, dtype=dtype), 72)


@pytest.mark.sanitize
@each_backend("triton", "cublas", "torch", "reference")
@pytest.mark.parametrize("wide_stream", [True, False])
def test_add_and_norm(backend, dtype, wide_stream):
    check_norm(backend, draw(3, 7, 40, dtype=dtype), 200, torch.float32 if wide_stream else dtype)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_shipped_tiles(arch, dtype):
    rows = 33 if dtype == torch.float32 else 129
    with tiles.override(tiles.table(arch)["tiles"]):
        check_linear("triton", draw(rows, 136, dtype=dtype), 144)
        check_norm("triton", draw(rows // 2 + 1, 72, dtype=dtype), 384)


@settings(max_examples=10)
@given(rows=st.integers(0, 70), inputs=st.integers(1, 80), outputs=st.integers(3, 140), descriptors=st.booleans())
def test_drawn_shapes(rows, inputs, outputs, descriptors):
    with launches.with_descriptors(descriptors):
        check_linear("triton", draw(rows, inputs, dtype=torch.float16), outputs)
        check_norm("triton", draw(rows, inputs, dtype=torch.float16), outputs, scaled=descriptors)


def test_rows_around_the_widest_with_a_mean_far_from_zero():
    for outputs in 200, 512, 513:
        check_norm("triton", draw(9, 16), outputs, shift=1e3)


def test_a_program_that_sums_several_blocks_of_rows():
    tile = {"BLOCK_M": 16, "BLOCK_N": 16, "BLOCK_K": 16, "PROGRAMS": 8, "num_warps": 4, "num_stages": 2}
    with tiles.override({"linear_dweight/float": tile}):
        check_linear("triton", draw(90, 20), 24)


@pytest.mark.sanitize
@each_backend("triton")
@pytest.mark.parametrize("form", ["odd offset", "sliced", "transposed", "expanded"])
def test_strided_inputs(backend, dtype, form):
    x, cotangent = draw(9, 32, dtype=dtype), None
    if form == "odd offset":
        x = in_nan(x, 1)
    elif form == "sliced":
        x = x.new_full((18, 35), torch.nan)[::2, 3:].copy_(x)
    elif form == "transposed":
        x = x.T.contiguous().T
    else:
        x, cotangent = x[:1].expand_as(x), x.new_ones(()).expand(9, 48)
    check_linear(backend, x, 48, cotangent)
    check_norm(backend, x, 48)


@each_backend("triton", "torch")
def test_no_rows_and_no_bias(backend, dtype):
    check_linear(backend, draw(0, 16, dtype=dtype), 24)
    check_norm(backend, draw(0, 16, dtype=dtype), 24)
    inputs = [draw(5, 16, dtype=dtype), layer(24, 16)[0]]
    assert_matches(partial(linear, backend=backend), formula.linear, inputs, [draw(5, 24)])


@pytest.mark.parametrize("trained", [0, 1, 2], ids=["x", "weight", "bias"])
def test_frozen_inputs(trained):
    inputs = [draw(5, 16), *layer(24, 16)]
    expected = passes(formula.linear, inputs, [cotangent := draw(5, 24)])[1 + trained]
    inputs[trained] = inputs[trained].detach().requires_grad_()
    (got,) = torch.autograd.grad(linear(*inputs, backend="torch"), inputs[trained], cotangent)
    torch.testing.assert_close(got, expected)


def test_the_same_bits_twice():
    x = draw(150 if DEVICE.type == "cpu" else 56_512, 48, dtype=torch.bfloat16)
    inputs, cotangents = [x, *layer(48, 48)], [draw(*x.shape)]
    first, second = (passes(partial(linear, backend="triton"), inputs, cotangents) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_bad_input():
    x, (weight, bias), residual = draw(5, 16), layer(24, 16), draw(5, 24)
    with pytest.raises(ValueError, match=r"weight has shape \[16, 24\]; it needs \[N, 16\]"):
        linear(x, weight.T)
    with pytest.raises(ValueError, match=r"bias has shape \[23\]; it needs \[24\]"):
        linear(x, weight, bias[1:])
    with pytest.raises(TypeError, match="bias is a float"):
        linear_add_layer_norm(x, weight, 0.0, residual, bias, bias)
    with pytest.raises(ValueError, match=r"residual has shape \[5, 16\]; it needs \[5, 24\]"):
        linear_add_layer_norm(x, weight, bias, x, bias, bias)
    with pytest.raises(ValueError, match="norm_bias is on meta"):
        linear_add_layer_norm(x, weight, bias, residual, bias, bias.to("meta"))
    with pytest.raises(ValueError, match="scale requires a gradient"):
        linear_add_layer_norm(x, weight, bias, residual, bias, bias, scale=draw(5).clone().requires_grad_())
    with pytest.raises(BackendError, match=r"not torch\.float64"):
        linear(x.double(), weight.double(), backend="triton")


@pytest.mark.gpu
def test_the_workloads_sizes():
    check_linear("triton", draw(56_512, 384, dtype=torch.bfloat16), 1152)
    for inputs in 384, 1536:
        check_norm("triton", draw(56_512, inputs, dtype=torch.bfloat16), 384)
