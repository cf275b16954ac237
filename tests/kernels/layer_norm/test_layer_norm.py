from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from chvit_kernels import BackendError, add_layer_norm, tiles
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan, passes

pytestmark = pytest.mark.kernel
backends = pytest.mark.parametrize("backend", ["triton", "torch", "reference"])


def formula(x, residual, weight, bias, scale=None):
    total = residual + (x if scale is None else x * scale[..., None]).to(torch.promote_types(x.dtype, residual.dtype))
    return F.layer_norm(total, weight.shape, weight.to(total.dtype), bias.to(total.dtype), 1e-6).to(x.dtype), total


def make(shape, dtype, stream=torch.float32):
    tensors = torch.randn(shape).to(dtype), torch.randn(shape).to(stream), *torch.randn(2, shape[-1]).to(stream)
    return [in_nan(x) for x in tensors], [in_nan(torch.randn(shape)) for _ in range(2)]


def check(backend, inputs, cotangents, scale=None):
    op = partial(add_layer_norm, scale=scale, backend=backend)
    return assert_matches(op, partial(formula, scale=scale), inputs, cotangents)


@pytest.mark.sanitize
@backends
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wide_stream", [True, False])
@pytest.mark.parametrize("width", [192, 384, 1024])
def test_with_drop_path(backend, dtype, wide_stream, width):
    scale = in_nan(torch.randint(0, 2, (3, 3)) / 0.9)
    check(backend, *make((3, 3, width), dtype, torch.float32 if wide_stream else dtype), scale)


@given(rows=st.integers(0, 70), width=st.integers(3, 300))
def test_drawn_shapes(rows, width):
    check("triton", *make((rows, width), torch.float16))


def test_a_program_that_takes_several_blocks():
    with tiles.override({"layer_norm_backward": {"ELEMENTS": 64, "PER_THREAD": 2, "PROGRAMS": 3}}):
        check("triton", *make((23, 32), torch.float32))


@backends
def test_a_mean_far_from_zero(backend):
    inputs, cotangents = make((40, 384), torch.float32)
    inputs[1] += 1e3
    check(backend, inputs, cotangents)


@pytest.mark.sanitize
@backends
def test_strided_inputs_and_gradients_of_stride_zero(backend):
    (x, residual, weight, bias), _ = make((7, 40), torch.float32)
    x = x.new_full((7, 83), torch.nan)[:, 3:43].copy_(x)
    ones = x.new_ones(()).expand_as(x)
    check(backend, [x, residual.T.contiguous().T, in_nan(weight, 1), bias[:1].expand(40)], [ones, ones])


def test_offsets_past_2_to_the_31():
    (x, *rest), cotangents = make((4, 32), torch.float16)
    spread = torch.empty(3 * 2**30 + 32, dtype=x.dtype, device=DEVICE).as_strided(x.shape, (2**30, 1))
    check("triton", [spread.copy_(x), *rest], cotangents)


def test_the_same_bits_twice():
    inputs, cotangents = make((30 if DEVICE.type == "cpu" else 56_512, 384), torch.float16)
    first, second = (check("triton", inputs, cotangents) for _ in range(2))
    assert all(map(torch.equal, first, second))


@backends
def test_autocast_casts_the_norm_alone(backend):
    inputs, cotangents = make((5, 32), torch.float32)
    with torch.autocast(DEVICE.type, torch.float16):
        normed, total, *grads = passes(partial(add_layer_norm, backend=backend), inputs, cotangents)
    assert (normed.dtype, total.dtype, grads[0].dtype) == (torch.float16, torch.float32, torch.float32)
    torch.testing.assert_close(normed, formula(*inputs)[0].half())


def test_bad_input():
    (x, residual, weight, bias), _ = make((5, 32), torch.float32)
    with pytest.raises(ValueError, match=r"residual has shape \[4, 32\]; it needs \[5, 32\]"):
        add_layer_norm(x, residual[:4], weight, bias)
    with pytest.raises(TypeError, match=r"x is torch\.int64"):
        add_layer_norm(x.long(), residual, weight, bias)
    with pytest.raises(ValueError, match="weight is on meta"):
        add_layer_norm(x, residual, weight.to("meta"), bias)
    with pytest.raises(ValueError, match="scale requires a gradient"):
        add_layer_norm(x, residual, weight, bias, scale=x[:, 0].clone().requires_grad_())
    with pytest.raises(BackendError, match="up to 8192"):
        add_layer_norm(*make((1, 8200), torch.float32)[0], backend="triton")
