"""Eager code takes its plain blocks as one run. That gives what the ops give one by one."""

import contextlib
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import chvit
from chvit.models.layers.block import draw_drop_path
from chvit_kernels import BackendError, blocks, use_backend
from chvit_kernels.backends import recording
from tests.proof import DEVICE, assert_error_rule

MASK = torch.tensor([[True, False, True], [False, True, False], [True, True, True]])
CALLS = {
    "features": lambda model, x: model(x, mask=MASK),
    "all channels": lambda model, x: model(x),
    "padded": lambda model, x: model(x, plan=model.plan(x, mask=MASK, static=True)),
    "tokens": lambda model, x: model.forward_tokens(x, mask=MASK).tokens,
    "two layers": lambda model, x: torch.cat(model.get_intermediate_layers(x, n=2)),
}


def build(depth=3, width=32, **keywords):
    keywords.setdefault("qkv_bias", True)
    model = chvit.ChannelVisionTransformer(8, 4, 3, embed_dim=width, depth=depth, num_heads=2, **keywords)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3 * (32 / width) ** 0.5)
    return model.to(DEVICE)


@contextlib.contextmanager
def runs():
    """The number of blocks in each run."""
    lengths, run = [], blocks.run
    with mock.patch.object(blocks, "run", lambda *args: lengths.append(len(args[2])) or run(*args)):
        yield lengths


def results(model, backend="torch", call="features", autocast=False):
    torch.manual_seed(1)
    x = torch.randn(3, 3, 8, 8, device=DEVICE).to(model.cls_token.dtype).requires_grad_()
    with use_backend(backend), torch.autocast(DEVICE.type, torch.bfloat16, autocast):
        out = CALLS[call](model, x)
        with torch.no_grad():
            inferred = CALLS[call](model, x)
    leaves = [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]
    return [out, inferred, *torch.autograd.grad(out, leaves, torch.randn(out.shape, device=DEVICE).to(out.dtype))]


def by_ops(model, *args):
    with mock.patch.object(blocks, "accepts", return_value=False):
        return results(model, *args)


@settings(max_examples=40)
@given(
    depth=st.integers(2, 4),
    call=st.sampled_from(list(CALLS)),
    frozen=st.sets(st.sampled_from(["qkv.weight", "qkv.bias", "proj", "fc1", "fc2", "norm", "blocks.0."]), max_size=3),
    trim=st.booleans(),
    keywords=st.fixed_dictionaries(
        {
            "qkv_bias": st.booleans(),
            "drop_path_rate": st.sampled_from([0, 0.5]),
            "attention": st.sampled_from(["full", "axial"]),
            "memory_tokens": st.integers(0, 2),
            "qk_scale": st.sampled_from([None, 0.4]),
        }
    ),
)
def test_a_run_equals_the_ops(depth, call, frozen, trim, keywords):
    model = build(depth, **keywords).double()
    model.blocks.trim_last = trim
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen))
    with runs() as lengths:
        got = results(model, "torch", call)
    whole = call == "tokens" or (trim and call != "two layers")
    assert lengths == [length for length in [depth - (0 if whole else 1 + (call == "two layers"))] * 2 if length]
    torch.testing.assert_close(got, by_ops(model, "torch", call), atol=1e-10, rtol=1e-10)


@pytest.mark.kernel
@pytest.mark.parametrize("precision", ["autocast", "bfloat16 stream", "half"])
def test_in_16_bits_a_run_of_the_kernels_rounds_as_the_ops_do(precision):
    model = build(2, drop_path_rate=0.5, bfloat16_stream=precision == "bfloat16 stream")
    model, args = model.half() if precision == "half" else model, ("triton", "features", precision != "half")
    with runs() as lengths, recording() as ran:
        got = results(model, *args)
    assert lengths == [2, 2] and set.union(*ran.values()) == {"triton"}
    expected = by_ops(model, *args)
    assert torch.equal(got[0], expected[0]) and torch.equal(got[1], expected[1])
    # The closing norm's backward pass rounds less often in a run.
    for each in zip(got[2:], expected[2:], results(model.double(), "reference")[2:], strict=True):
        assert_error_rule(*each)


@pytest.mark.kernel
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("attention", ["full", "axial"])
def test_inference_reuses_its_buffers_and_gives_what_training_does(backend, attention):
    model, x = build(depth=6, attention=attention), torch.randn(3, 3, 8, 8, device=DEVICE)
    with use_backend(backend):
        expected = model.get_intermediate_layers(x, n=2, mask=MASK), model(x, mask=MASK)
        with torch.no_grad():
            found = model.get_intermediate_layers(x, n=2, mask=MASK), model(x, mask=MASK)
            model(-x, mask=MASK)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_the_default_model_is_one_run():
    with runs() as lengths:
        chvit.hcs_channelvit_small(16, 2, drop_path_rate=0.1).to(DEVICE)(torch.randn(1, 2, 16, 16, device=DEVICE))
    assert lengths == [12]


@pytest.mark.parametrize(
    ("change", "length"),
    [
        (lambda model: model.blocks[2].mlp.fc1.register_forward_hook(lambda *_: None), 2),
        (lambda model: model.blocks[2].register_forward_pre_hook(lambda *_: None), 1),
        (lambda model: model.blocks[2].norm1.register_full_backward_hook(lambda *_: None), 1),
        (lambda model: model.blocks[2].compile(backend="eager"), 1),
        (lambda model: model.norm.register_forward_hook(lambda *_: None), 3),
        (lambda model: setattr(model.blocks[1].attn.attn_drop, "p", 0.5), 1),
        (lambda model: setattr(model.blocks[1].mlp.fc2, "bias", None), 4),
        (lambda model: setattr(model.blocks[1].attn, "num_heads", 4), 0),
        (lambda model: setattr(model, "grad_checkpointing", True), 0),
    ],
)
def test_a_run_ends_before_a_part_that_is_not_plain(change, length):
    model = build(4)
    change(model)
    with runs() as lengths:
        got = results(model)
    assert lengths[:-1] == [length] * bool(length)  # The last call takes no gradient, and so no checkpoint.
    torch.testing.assert_close(got, by_ops(model), atol=1e-4, rtol=1e-4)


def test_a_global_hook_sees_every_block():
    model, seen = build(), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)), use_backend("torch"):
        model(torch.randn(1, 3, 8, 8, device=DEVICE))
    assert all(block in seen for block in model.blocks)


def test_a_malformed_block_is_refused_by_name():
    model = build()
    model.blocks[1].mlp.fc1.bias = nn.Parameter(torch.zeros(5, device=DEVICE))
    with pytest.raises(ValueError, match=r"bias1 has shape \[5\]; it needs \[128\]"):
        results(model)


def test_a_second_derivative_by_any_weight_is_refused():
    model, x = build(), torch.randn(1, 8, 32, device=DEVICE, requires_grad=True)
    _, sequences = model.packed_tokens(torch.randn(1, 3, 8, 8, device=DEVICE))
    rows = x[0].repeat(2, 1)[:13]
    with use_backend("torch"), runs() as lengths:
        (gradient,) = torch.autograd.grad(model.blocks(rows, sequences, model.norm)[0].sum(), x, create_graph=True)
    assert lengths == [3]
    for weight in model.blocks[0].attn.qkv.bias, model.blocks[2].mlp.fc2.weight:
        with pytest.raises(BackendError, match="no second derivative"):
            torch.autograd.grad(gradient.square().sum(), weight, retain_graph=True)


def test_a_plan_made_in_inference_mode_serves_training():
    model, x = build(), torch.randn(7, 3, 8, 8, device=DEVICE)
    with torch.inference_mode():
        expected = model(x)
    got = model(x)
    got.sum().backward()
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(got, model(x, plan=model.plan(x)))


def test_drop_path_factors_that_need_a_gradient_are_refused():
    factors = torch.ones(3, 6, device=DEVICE, requires_grad=True)
    with use_backend("torch"), pytest.raises(ValueError, match="scale requires a gradient"):
        build()(torch.randn(3, 3, 8, 8, device=DEVICE), drop_path=factors)


def test_drop_path_is_real_after_a_step_on_fake_tensors():
    rates = [0.0, 0.0, 0.25, 0.25, 0.75, 0.75]
    with FakeTensorMode():
        draw_drop_path(rates, 4000, DEVICE)
    factors = draw_drop_path(rates, 4000, DEVICE).cpu()
    torch.testing.assert_close(factors.amax(0), 1 / (1 - torch.tensor(rates)))
    torch.testing.assert_close((factors == 0).float().mean(0), torch.tensor(rates), atol=0.03, rtol=0)


def test_a_seed_gives_each_image_the_same_factors_whatever_its_place_in_the_packing():
    model, x = build(drop_path_rate=0.5).train(), torch.randn(3, 3, 8, 8, device=DEVICE)
    shortest_first = torch.ones(3, 3).tril().bool()
    torch.manual_seed(1)
    factors = draw_drop_path(model.drop_path_rates(), 3, DEVICE)
    torch.manual_seed(1)
    assert not torch.equal(factors[0], factors[2])
    torch.testing.assert_close(model(x, mask=shortest_first), model(x, mask=shortest_first, drop_path=factors))
