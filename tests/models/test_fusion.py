"""The blocks' fused layers: the same numbers as the layers one by one, and never in the way of a hook or an adapter."""

import pytest
import torch
from torch import nn

import chvit
from chvit_kernels import use_backend
from chvit_kernels.backends import recording
from tests.proof import DEVICE

MASK = torch.tensor([[True, False, True], [False, True, False]])
PARTS = ["norm1", "attn", "attn.qkv", "attn.proj", "attn.proj_drop", "ls1", "norm2", "mlp", "mlp.fc1", "mlp.act"]
PARTS += ["mlp.drop", "mlp.fc2", "ls2", ""]


def build(depth=3, **keywords):
    model = chvit.ChannelVisionTransformer(8, 4, 3, embed_dim=32, depth=depth, num_heads=2, qkv_bias=True, **keywords)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.to(DEVICE)


def results(model, backend, autocast=False, call=None):
    torch.manual_seed(1)
    x, direction = torch.randn(2, 3, 8, 8, device=DEVICE), torch.randn(2, 32, device=DEVICE)
    with use_backend(backend), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        features = (call or model)(x.to(model.cls_token.dtype), mask=MASK)
    return [features, *torch.autograd.grad((features * direction).sum(), list(model.parameters()))]


def error(got, exact):
    got, exact = (torch.cat([x.double().flatten() for x in each]) for each in (got, exact))
    return (got - exact).norm() / exact.norm()


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_fused_blocks_give_the_formulas_gradients_with_drop_path(backend, checkpointing):
    model = build(drop_path_rate=0.5, grad_checkpointing=checkpointing)
    with recording() as ran:
        got = results(model, backend)
    torch.testing.assert_close(got, results(model, "reference"), atol=1e-4, rtol=1e-4)
    assert ran["mlp"] == ran["linear"] == ran["linear_add_layer_norm"] == {backend}


@pytest.mark.kernel
@pytest.mark.parametrize("narrow", [False, True], ids=["float32 stream", "bfloat16 stream"])
def test_in_bfloat16_the_kernels_err_at_most_twice_as_much_as_the_formula(narrow):
    model = build(bfloat16_stream=narrow)
    got, plain = results(model, "triton", True), results(model, "reference", True)
    exact = results(model.double(), "reference")
    assert error(got, exact) <= 2 * error(plain, exact) < 0.2


@pytest.mark.parametrize("autocast", [False, True])
def test_the_stream_is_bfloat16_only_on_request_and_under_autocast(autocast):
    model, seen = build(drop_path_rate=0.5, layer_scale=0.5), []
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, out: seen.append(out[0].dtype))
    for model.bfloat16_stream in False, True:
        assert results(model, "auto", autocast)[0].dtype == torch.float32
    assert seen == [torch.float32] * 3 + [torch.bfloat16 if autocast else torch.float32] * 3


@pytest.mark.parametrize("part", PARTS)
def test_a_hook_on_any_part_is_called_and_changes_nothing_else(part):
    model, calls = build(), []
    expected = results(model, "torch")
    model.blocks[1].get_submodule(part).register_forward_hook(lambda *_: calls.append(part))
    torch.testing.assert_close(results(model, "torch"), expected, atol=1e-4, rtol=1e-4)
    # A hook on `attn` gets dense batches, as officially: one for each of the two lengths.
    assert len(calls) == (2 if part in ("mlp.drop", "attn") else 1)


@pytest.mark.parametrize("part", ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"])
def test_an_adapter_on_a_layer_takes_effect(part):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = build()
    layer = model.blocks[1].get_submodule(part)
    layer.__class__ = Doubled
    adapted = results(model, "torch")[0]
    layer.__class__ = nn.Linear
    layer.weight.data *= 2
    layer.bias.data *= 2
    torch.testing.assert_close(adapted, results(model, "torch")[0], atol=1e-4, rtol=1e-4)


def test_another_activation_and_dropout_are_not_fused_away():
    model = build()
    for block in model.blocks:
        block.mlp.act = nn.GELU("tanh")
    for each in model, build(drop_rate=0.1):
        with recording() as ran:
            results(each, "torch")
        assert "mlp" not in ran and "linear" in ran
