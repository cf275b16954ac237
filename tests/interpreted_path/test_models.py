"""The models of both papers, at their own depth but narrow, hold to the error rule on the route that a GPU takes."""

import copy

import pytest
import torch

from chvit.models.catalog import MODELS
from chvit_kernels import use_backend, varlen_attention
from chvit_kernels.backends import recording
from tests.gpu_path.cards import EVERYTHING
from tests.gpu_route import assert_triton_ran
from tests.proof import DEVICE, DTYPES, assert_error_rule

pytestmark = pytest.mark.kernel

NARROW = {"embed_dim": 16, "num_heads": 1}
PATCHES = {**NARROW, "patch_size": 16}
CNN = {**NARROW, "zoom": 1, "backbone_options": {"channels": [4, 4, 8, 8]}}
CASES = {
    "channelvit": ("channelvit_small", PATCHES),
    "axial": ("channelvit_small", PATCHES | {"attention": "axial"}),
    "vit": ("vit_small", PATCHES),
    "multivit": ("multivit_small", PATCHES),
    "fan": ("fan_small_12_p16_224", PATCHES),
    "hierarchical_transformer": ("hierarchical_transformer", CNN),
    "hierarchical_unet": ("hierarchical_unet", NARROW | {"width": 2}),
    "hybrid_vit": ("hybrid_vit", CNN),
}


def passes(model, images, dtype=torch.float32):
    """The output, and all gradients as one vector."""
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        out = model(images)
    cotangent = torch.linspace(-1, 2, out.numel(), device=DEVICE).view_as(out)
    gradients = torch.autograd.grad(out, list(model.parameters()), cotangent.to(out.dtype))
    return out, torch.cat([gradient.flatten() for gradient in gradients])


def cases():
    """ChannelViT in each dtype, and the others in that of training. CHVIT_COMPILE_ALL=1 runs the whole product."""
    for case, (name, keywords) in CASES.items():
        for dtype in DTYPES if EVERYTHING or name == "channelvit_small" else [torch.bfloat16]:
            yield pytest.param(name, keywords, dtype, id=f"{case}-{dtype}")


@pytest.mark.slow_except(name="channelvit_small", dtype=torch.bfloat16)
@pytest.mark.parametrize(("name", "keywords", "dtype"), list(cases()))
def test_a_model_gives_the_references_output_and_gradients(name, keywords, dtype):
    model = MODELS[name].build(in_chans=2, img_size=32, **keywords).to(DEVICE).eval()
    with torch.no_grad():  # New weights are so small that a block would hardly show.
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    images = torch.randn(2, 2, 32, 32, device=DEVICE)
    with recording() as ran:
        got = passes(model, images, dtype)
    assert_triton_ran(ran)
    with use_backend("reference"):
        plain, oracle = passes(model, images, dtype), passes(copy.deepcopy(model).double(), images.double())
    for what, *results in zip(("output", "gradients"), got, plain, oracle, strict=True):
        assert_error_rule(*results, what)


def test_a_kernel_that_is_wrong_is_dropped_although_it_is_the_fastest(monkeypatch):
    """So the chooser's check is a real one here. No other test has heads of this size, whose verdict this spoils."""
    from triton.runtime.interpreter import InterpreterBuilder

    if DEVICE.type == "cuda":
        pytest.skip("it spoils the interpreter")
    monkeypatch.setattr(InterpreterBuilder, "create_exp2", InterpreterBuilder.create_exp)
    qkv, edges = torch.randn(20, 3, 5, 16), torch.tensor([0, 7, 20], dtype=torch.int32)
    with recording() as ran, pytest.warns(UserWarning, match="dropped the triton backend.*relative error"):
        out = varlen_attention(qkv, edges, 13)
    assert ran == {"varlen_attention": {"torch"}}
    torch.testing.assert_close(out, varlen_attention(qkv, edges, 13, backend="reference"))
