"""The CUDA and the Triton kernels against float64, through the public op."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chvit_kernels.scale_attention import scale_attention
from chvit_kernels.scale_attention.op import OP
from tests.kernels.scale_attention.formula import KERNELS, check, check_first_token, draw, formula, short
from tests.proof import DEVICE, assert_error_rule, in_nan, passes

pytestmark = pytest.mark.kernel
each_kernel = pytest.mark.parametrize(("backend", "dtype"), KERNELS, indirect=["backend"], ids=short)


@pytest.mark.sanitize
@each_kernel
@pytest.mark.parametrize(("patches", "tokens"), [(3, 6), (3, 22), (1, 86)])
def test_the_models_sizes(backend, dtype, patches, tokens):
    check(backend, draw(patches, tokens, 3, 3, 64, dtype=dtype))


@each_kernel
@pytest.mark.parametrize("tokens", [1, 2, 15, 16, 17, 32, 33, 48, 49, 64, 65, 96, 97, 113, 127, 128])
def test_lengths_around_the_tiles(backend, dtype, tokens):
    check(backend, draw(1, tokens, 3, 1, 32, dtype=dtype))


@pytest.mark.sanitize
@each_kernel
@pytest.mark.parametrize("tokens", [7, 31, 64])
def test_head_size_128(backend, dtype, tokens):
    check(backend, draw(1, tokens, 3, 2, 128, dtype=dtype))


@pytest.mark.sanitize
@pytest.mark.parametrize(("backend", "dtype"), KERNELS[:3], indirect=["backend"], ids=short)
def test_the_largest_problem(backend, dtype):
    check(backend, draw(1, 128, 3, 1, 128, dtype=dtype))


@pytest.mark.parametrize(("tokens", "head_size"), [(22, 1), (22, 8), (22, 24), (22, 80), (86, 128)])
def test_triton_takes_other_head_sizes(tokens, head_size):
    qkv = draw(1, tokens, 3, 2, head_size, dtype=torch.float16)
    if "shared memory" in (reason := OP.reasons(qkv, None, 1.0)["triton"] or ""):
        pytest.skip(reason)
    check("triton", qkv)


@pytest.mark.sanitize
@each_kernel
@pytest.mark.parametrize("tokens", [1, 6, 22, 86])
def test_first_token(backend, dtype, tokens):
    check_first_token(backend, draw(1, 3, 64, dtype=dtype), draw(1, tokens, 2, 3, 64, dtype=dtype))


@given(
    lead=st.sampled_from([(), (2,), (1, 2)]),
    tokens=st.integers(1, 70),
    heads=st.integers(1, 2),
    head_size=st.sampled_from([32, 64]),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    scale=st.sampled_from([None, 0.0, 0.05, -0.3]),
)
def test_drawn_shapes(backend, lead, tokens, heads, head_size, dtype, scale):
    torch.manual_seed(tokens)
    check(backend, draw(*lead, tokens, 3, heads, head_size, dtype=dtype), scale=scale)


@each_kernel
@pytest.mark.parametrize("sign", [1, -1], ids=["near 1e4", "all very negative"])
def test_extreme_logits(backend, dtype, sign):
    qkv = torch.randn(2, 22, 3, 2, 64)
    qkv[:, :, 0, :, 0], qkv[:, :, 1, :, 0] = 100, sign * 100
    check(backend, in_nan(qkv.to(dtype)), scale=1.0)


LAYOUTS = {
    "odd offset": lambda x: in_nan(x, offset=3),
    "every other head": lambda x: in_nan(x.repeat_interleave(2, -2))[..., ::2, :],
    "every other column": lambda x: in_nan(x.repeat_interleave(2, -1))[..., ::2],
    "rows of odd pitch": lambda x: in_nan(torch.nn.functional.pad(x, (0, 1), value=torch.nan))[..., :-1],
    "heads first": lambda x: in_nan(x.movedim(-2, 0).contiguous()).movedim(0, -2),
    "expanded": lambda x: in_nan(x[:1]).expand_as(x),
}


@pytest.mark.sanitize
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    qkv, d_out = torch.randn(3, 6, 3, 2, 32).half(), torch.randn(3, 6, 2, 32).half()
    check(backend, LAYOUTS[layout](qkv), LAYOUTS[layout](d_out))


def test_gradient_of_a_sum(backend):
    ones = torch.ones((), device=DEVICE).expand(2, 6, 2, 32)
    check(backend, draw(2, 6, 3, 2, 32, dtype=torch.float32), ones)


@each_kernel
@pytest.mark.parametrize("tokens", [6, 22])
@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN).*:RuntimeWarning")
def test_a_nan_stays_in_its_problem(backend, dtype, tokens):
    qkv, d_out = draw(3, tokens, 3, 3, 32, dtype=dtype), draw(3, tokens, 3, 32, dtype=dtype)
    clean = passes(lambda x: scale_attention(x, backend=backend), [qkv], [d_out])
    qkv[1, :, :, 1], d_out[1, :, 1] = torch.nan, torch.nan
    for before, after in zip(clean, passes(lambda x: scale_attention(x, backend=backend), [qkv], [d_out]), strict=True):
        before[1, ..., 1, :] = torch.nan
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("shape", [(0, 6, 3, 2, 32), (2, 0, 6, 3, 2, 32), (2, 6, 3, 0, 32)])
def test_nothing_to_do(backend, shape):
    out, *_ = check(backend, draw(*shape, dtype=torch.float16))
    assert out.shape == shape[:-3] + shape[-2:]


@pytest.mark.parametrize("axis", [0, 1, 3], ids=["patch", "token", "head"])
def test_offsets_past_2_to_the_31(backend, axis):
    """The strides fit 32 bits, but their multiples do not. On a CPU the pages between the rows are never touched."""
    dense = torch.randn(3, 3, 3, 3, 32).half().to(DEVICE)
    strides = list(dense.stride())
    strides[axis] = 2**30 + 1024
    spread = torch.empty(2**31 + 8192, dtype=torch.float16, device=DEVICE).as_strided(dense.shape, strides)
    spread.copy_(dense)
    assert_error_rule(scale_attention(spread, backend=backend), formula(dense), formula(dense.double()))
