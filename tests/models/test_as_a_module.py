"""What training tools expect of any nn.Module, and timm's conventions."""

import copy
import json
from functools import partial

import pytest
import torch
from timm.optim import create_optimizer_v2
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import chvit
import chvit_kernels
from chvit_kernels import use_backend
from chvit_kernels.backends import recording
from tests.models.common import gradients
from tests.models.test_patch_tokens import MASK, X, build, by_hand

close = torch.testing.assert_close
SMALL = {"img_size": 32, "patch_size": 8, "in_chans": 2, "embed_dim": 32, "depth": 2, "num_heads": 2, "num_classes": 3}
RAW = SMALL | {"pixel_mean": [510.5, 620.0], "pixel_std": [110.0, 120.0]}
FACTORIES = {
    "channelvit": partial(chvit.channelvit_tiny, **RAW, layer_scale=0.1, memory_tokens=2, gated_pool=True),
    "hcs": partial(chvit.hcs_channelvit_tiny, **RAW),
    "vit": partial(chvit.vit_tiny, **RAW),
    "multivit": partial(chvit.multivit_tiny, **RAW),
    "fan": partial(chvit.fan_small_12_p16_224, **RAW | {"patch_size": 16}),
}
each_model = pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
PIXELS = 1000 * torch.rand(2, 2, 32, 32)


def spoilt(model):
    model.to_empty(device="cpu")
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 7)
    return model


@each_model
def test_every_state_survives_the_meta_device_and_casts(factory):
    source = factory().eval()
    with torch.device("meta"):
        emptied, assigned = factory().eval(), factory().eval()
    spoilt(emptied).load_state_dict(source.state_dict())
    assigned.load_state_dict(source.state_dict(), assign=True)
    for model in emptied, assigned, copy.deepcopy(source).type(torch.float64).float():
        close(model(PIXELS), source(PIXELS))


@pytest.mark.parametrize(
    "factory",
    [
        *FACTORIES.values(),
        partial(chvit.channelvit_tiny, **SMALL, norm_layer=nn.RMSNorm),
        partial(chvit.HierarchicalTransformer, "resnet10t", img_size=32, embed_dim=32, depth=1, num_heads=2),
    ],
)
def test_reset_parameters_reaches_every_parameter(factory):
    torch.manual_seed(0)
    expected = factory().state_dict()
    with torch.device("meta"):
        model = factory()
    model.extra = nn.LayerNorm(2)
    torch.manual_seed(0)
    spoilt(model).reset_parameters()
    close(model.state_dict(), expected | nn.LayerNorm(2).state_dict(prefix="extra."))


class Recomputed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *arguments, **keywords):
        return checkpoint(self.block, *arguments, use_reentrant=False, **keywords)


def test_a_wrapped_block_keeps_its_drop_path():
    model = build(drop_path_rate=0.5).train()
    wrapped, results = copy.deepcopy(model), []
    wrapped.blocks = nn.ModuleList(map(Recomputed, wrapped.blocks))
    for own in model, wrapped:
        torch.manual_seed(1)
        results.append(own(X))
    close(*results)
    assert not torch.allclose(results[0], model.eval()(X))


def test_a_global_hook_sees_every_layer_and_attention_stays_fused():
    model, seen = build(), set()
    with register_module_forward_hook(lambda layer, *_: seen.add(layer)), recording() as ran:
        features = model(X)
    assert {layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.LayerNorm | nn.GELU)} <= seen
    assert "varlen_attention" in ran
    close(features, model(X))


def counted(call, backend):
    with use_backend(backend), FlopCounterMode(display=False) as counter:
        out = call()
        forward = counter.get_total_flops()
        (out if isinstance(out, torch.Tensor) else out[0]).sum().backward()
    return forward, counter.get_total_flops() - forward


def test_the_flop_counter_counts_each_op_as_it_counts_its_formula():
    k, draw = chvit_kernels, partial(torch.randn, requires_grad=True)
    edges, planes = torch.tensor([0, 7, 14], dtype=torch.int32), chvit_kernels.plan_planes(torch.ones(2, 3).bool())
    embedding = draw(6, 4, 4), None, draw(3, 6), draw(4, 6), draw(6)
    for call, backward in [
        (lambda: k.linear(draw(5, 8), draw(6, 8), draw(6)), 2),
        (lambda: k.mlp_add_layer_norm(draw(5, 8), draw(9, 8), None, draw(6, 9), None, draw(5, 6), draw(6), None), 2),
        (lambda: k.varlen_attention(draw(14, 3, 2, 4), edges, 7), 2.5),
        (lambda: k.scale_attention(draw(3, 6, 3, 2, 4)), 2.5),
        (lambda: k.first_token_attention(draw(3, 2, 4), draw(3, 6, 2, 2, 4)), 2.5),
    ]:
        forward, _ = counted(call, "reference")
        assert forward and counted(call, "torch") == (forward, backward * forward)
    assert counted(lambda: k.patch_embed(torch.randn(2, 3, 8, 8), planes, *embedding), "torch") == (4608, 4608)
    assert counted(lambda: k.cls_attention(draw(2, 2, 4), draw(14, 2, 2, 4), edges), "torch") == (448, 1120)
    pairs = 2 * (7 + 6 * (1 + 3 + 1))
    assert counted(lambda: k.axial_attention(draw(14, 3, 2, 4), edges, 7, 3), "torch")[0] == 4 * 8 * pairs


def test_the_flop_counter_counts_a_model():
    model = build()
    assert sum(counted(lambda: model(X), "auto")) == pytest.approx(sum(counted(lambda: model(X), "reference")), rel=0.1)


def test_config_takes_what_hugging_faces_trainer_does_to_it():
    model = build(norm_layer=nn.RMSNorm)
    model.config.use_cache = False
    assert json.loads(model.config.to_json_string()) == model.config.to_dict() == dict(model.config)
    for rebuild in partial(chvit.with_channels, model, ["DNA"]), partial(model.save, "never written"):
        with pytest.raises(chvit.InputError, match="is a RMSNorm, not a LayerNorm"):
            rebuild()


@each_model
def test_timms_optimiser_factory(factory):
    model = factory()
    groups = create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.05, layer_decay=0.5).param_groups
    found = {parameter: group for group in groups for parameter in group["params"]}
    inner = model.vits[0] if hasattr(model, "vits") else model
    stem, first, second = (
        found[next(part.parameters())]["lr_scale"] for part in (inner.patch_embed, *inner.blocks[:2])
    )
    assert 4 * stem == 2 * first == second < found[model.head.weight]["lr_scale"] == 1
    assert found[inner.cls_token]["weight_decay"] == 0 < found[model.head.weight]["weight_decay"]
    model.set_grad_checkpointing()
    assert model.grad_checkpointing


@pytest.mark.parametrize("factory", [chvit.channelvit_tiny, chvit.vit_tiny])
def test_forward_intermediates(factory):
    model = build(factory, memory_tokens=1)
    layers = model.get_intermediate_layers(X, n=2)
    final, found = model.forward_intermediates(X, norm=True, output_fmt="NLC", return_prefix_tokens=True)
    close((final, found), (layers[1], [(layer[:, 2:], layer[:, :2]) for layer in layers]))
    close(model.forward_intermediates(X, 1, norm=True, mask=MASK)[1], [model.feature_map(X, mask=MASK)])
    (first,) = model.forward_intermediates(X, [0], stop_early=True, output_fmt="NLC", intermediates_only=True)
    close(first, model.blocks[0](model.prepare_tokens(X))[:, 2:])
    with pytest.raises(chvit.InputError, match="count of 1 to 2"):
        model.forward_intermediates(X, 3)


@pytest.mark.parametrize(
    "model",
    [build, partial(build, attention="isolated"), partial(build, attention="axial"), partial(build, chvit.vit_tiny)],
)
def test_crops_of_several_sizes_are_one_pass(model):
    model, crops, calls = model(memory_tokens=1), [X, X[..., :4, :4], X[..., :8]], []
    model.blocks.register_forward_hook(lambda *_: calls.append(None))
    found = model(crops, mask=MASK, output="tokens")
    assert len(calls) == 1
    close(found, [model.forward_tokens(crop, mask=MASK) for crop in crops])
    close(model(X, output="feature_map"), model.feature_map(X))


@pytest.mark.parametrize("recomputing", [False, True], ids=["one run", "op by op"])
def test_layer_scale_and_layers_with_no_bias_stay_fused(recomputing):
    model = build(layer_scale=0.1, norm_layer=partial(nn.LayerNorm, bias=False), grad_checkpointing=recomputing)
    for block in model.blocks:
        block.attn.proj.bias = block.mlp.fc1.bias = None
    model.patch_embed.proj.bias = None
    hooked = copy.deepcopy(model)
    for part in hooked.modules():
        if isinstance(part, nn.Linear | nn.LayerNorm | nn.Conv3d):
            part.register_forward_hook(lambda *_: None)
    with use_backend("torch"), recording() as ran:
        features = model(X[:1])
    expected = by_hand(hooked, X[0], torch.arange(4))[0][None]
    close((features, gradients(model, features)), (expected, gradients(hooked, expected)))
    assert ran.keys() >= {"patch_embed", "mlp", "linear_add_layer_norm"}


@pytest.mark.parametrize("factory", [chvit.channelvit_tiny, chvit.vit_tiny])
@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.slow_except(factory=chvit.channelvit_tiny, dynamic=None)
def test_compiled_models_each_keep_their_own_statistics(factory, dynamic):
    torch._dynamo.reset()
    raw = torch.randint(1000, (3, 2, 16, 16)).to(torch.uint16)
    for mean in 100.5, 300.5, 700.5:
        model = factory(**RAW | {"pixel_mean": [mean, 2 * mean]}).eval()
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=dynamic)
        torch.testing.assert_close(compiled(raw), model(raw))


@pytest.mark.parametrize("factory", [chvit.channelvit_tiny, chvit.vit_tiny])
@pytest.mark.slow_except(factory=chvit.channelvit_tiny)
def test_a_strict_export_loads_again(tmp_path, factory):
    model, x = factory(**RAW).eval(), 500 * torch.rand(3, 2, 16, 16)
    torch.export.save(torch.export.export(model, (x,), strict=True), tmp_path / "model.pt2")
    close(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))
