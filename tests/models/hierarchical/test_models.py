import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn

from chvit.errors import InputError
from chvit.models.catalog import MODELS
from chvit.trained.loading import load
from chvit_kernels import use_backend
from tests.kernels.scale_attention.conftest import backend, emulated  # noqa: F401
from tests.models.hierarchical.small import NARROW, OPTIONS, Disjoint, small
from tests.models.hierarchical.test_scale_block import pytorchs_layer
from tests.proof import DEVICE

VARIANTS = [
    *((name, {}) for name in OPTIONS),
    ("hierarchical_transformer", {"scales": 2, "patch_layers": "bare", "img_size": (64, 96), "zoom": 2}),
    ("hierarchical_transformer", {"scales": 3, "drop_path_rate": 0.1, "drop_rate": 0.1, "patch_depth": 1}),
    ("hierarchical_unet", {"scales": 2, "backbone": "resnet18", "backbone_options": NARROW}),
]


@pytest.mark.parametrize(("name", "changes"), VARIANTS, ids=str)
def test_trains_saves_and_loads(name, changes, tmp_path):
    model, x = small(name, **changes), torch.randn(3, 2, 96, 64)
    logits = model(x)
    assert logits.shape == ((3, 3, 96, 64) if (model.gives == "masks") else (3, 3))
    logits.square().mean().backward()
    # Distributed training fails on a parameter that gets no gradient.
    assert [key for key, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    model.save(tmp_path / "model.safetensors")
    loaded = load(tmp_path / "model.safetensors")
    assert type(loaded) is type(model) and torch.equal(loaded.eval()(x), model.eval()(x))


@pytest.mark.parametrize("name", [name for name, entry in MODELS.items() if entry.kind.gives != "features"])
def test_every_name_builds_at_full_size(name):
    with torch.device("meta"):
        model = MODELS[name].build(num_classes=5, in_chans=7, img_size=224)
    assert model.head.weight.shape[0] == 5 and (model.gives == "masks") == ("unet" in name)
    assert next(m for m in model.modules() if isinstance(m, nn.Conv2d)).in_channels == 7


@pytest.mark.parametrize("patch_layers", ["blocks", "bare"])
def test_against_pytorchs_own_layers(patch_layers):
    model, x = small(num_heads=2, patch_layers=patch_layers).double().eval(), torch.randn(2, 2, 64, 64).double()
    for parameter in model.scale_blocks.parameters():
        nn.init.normal_(parameter, std=0.25)
    model.float().double()  # PyTorch's layers are filled in float32.
    tokens, across = model.tokenizer(model.backbone(x)).flatten(0, 1), model.patch_attention
    for block in model.scale_blocks:
        tokens = pytorchs_layer(block).double()(tokens)
    tokens = torch.cat([across.cls_token.expand(2, 1, 32), tokens[:, 0].view(2, 4, 32)], 1) + across.pos_embed
    for layer in across.blocks:
        if patch_layers == "blocks":
            tokens = pytorchs_layer(layer).double()(tokens)
        else:
            q, k, v = layer.qkv(tokens).view(2, 5, 3, 2, 16).permute(2, 0, 3, 1, 4)
            tokens = layer.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    torch.testing.assert_close(model(x), model.head(across.norm(tokens[:, 0])))


def test_the_last_scale_block_computes_one_row_but_for_keys_and_values():
    model = small(backbone=Disjoint(), backbone_options=None, depth=1).eval()
    tokens = torch.randn(1, 4, 86, 32)
    model.tokenizer.forward = lambda maps: tokens
    with use_backend("reference"), torch.profiler.profile(with_flops=True) as profile:  # It puts no hooks on layers.
        model.attend_scales([])
    keys_and_values, one_row, attention = 86 * 2 * 32 * 32, (1 + 1 + 8) * 32 * 32, 2 * 86 * 32
    products = sum(event.flops for event in profile.key_averages() if event.key.endswith("mm"))
    assert products == 2 * 4 * (keys_and_values + one_row + attention)


@pytest.mark.kernel
def test_kernels_and_torch_give_the_same_gradients(backend):  # noqa: F811
    model = small(backbone=Disjoint(), backbone_options=None, scales=3, patch_depth=1).to(DEVICE).eval()
    x, results = torch.randn(1, 2, 32, 64, device=DEVICE), []
    for name in "torch", backend:
        with use_backend(name):
            logits = model(x)
            results.append([logits, *torch.autograd.grad(logits.sum(), list(model.scale_blocks.parameters()))])
    for expected, got in zip(*results, strict=True):
        assert (got - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["hierarchical_transformer", "hierarchical_unet"])
@pytest.mark.parametrize("patch_layers", ["blocks", "bare"])
def test_bfloat16(name, patch_layers):
    model, x = small(name, patch_layers=patch_layers).eval(), torch.randn(2, 2, 64, 64)
    expected = model(x)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = model(x)
    for got in mixed, model.bfloat16()(x.bfloat16()):
        assert got.dtype == torch.bfloat16 and (got - expected).norm() < 0.1 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hierarchical_transformer", "hierarchical_unet"])
def test_compiles_to_one_graph(name):
    changes = {"backbone": Disjoint(), "backbone_options": None, "depth": 1, "scales": 2}
    model, x = small(name, **changes).eval(), torch.randn(2, 2, 64, 64)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))


def test_32_px_has_16_patches():
    model = small(img_size=32).eval()
    assert model.attend_scales(model.backbone(torch.randn(1, 2, 32, 32))).shape == (1, 16, 32)


def test_a_frozen_backbone_keeps_weights_and_statistics():
    model = small(freeze_backbone=True).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    model(torch.randn(2, 2, 64, 64)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    changed = {key.split(".")[0] for key, value in model.state_dict().items() if not torch.equal(value, before[key])}
    assert changed == {"tokenizer", "scale_blocks", "patch_attention", "head"}


def test_pretrained_weights_are_fetched_once_and_never_on_load(tmp_path):
    source = timm.create_model("resnet18", **NARROW)
    torch.save(source.state_dict(), weights := tmp_path / "resnet18.pth")
    options = {**NARROW, "pretrained_cfg_overlay": {"file": str(weights)}}
    model = small(pretrained=True, in_chans=1, backbone_options=options)
    torch.testing.assert_close(model.backbone.cnn.conv1.weight, source.conv1.weight.sum(1, keepdim=True))
    weights.unlink()
    model.save(tmp_path / "model.safetensors")
    assert torch.equal(load(tmp_path / "model.safetensors").backbone.cnn.conv1.weight, model.backbone.cnn.conv1.weight)


@pytest.mark.parametrize("cnn", ["resnet50", "convnext_atto", "mobilenetv3_small_050"])
def test_other_backbones(cnn):
    model = small(backbone=cnn, backbone_options=NARROW if cnn == "resnet50" else None, num_classes=0)
    assert model(torch.randn(2, 2, 64, 64)).shape == (2, 32)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_size_that_does_not_fit_names_those_that_do(name):
    with pytest.raises(InputError, match=r"multiple of 32.*96 x 96 or 128 x 128"):
        small(name, img_size=100)
    with pytest.raises(InputError, match=r"multiple of 32.*64 x 32 or 64 x 64"):
        small(name)(torch.zeros(2, 2, 64, 48))
    with pytest.raises(InputError, match=r"needs \[B, 2, H, W\]"):
        small(name)(torch.zeros(2, 3, 64, 64))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": 5}, "2, 3 or 4"),
        ({"num_heads": 5}, "divide embed_dim"),
        ({"patch_layers": "plain"}, '"blocks" or "bare"'),
        ({"zoom": 0}, "1 or more"),
        ({"backbone": "resnet19"}, "timm has no backbone"),
        ({"backbone_options": {**NARROW, "output_stride": 8}}, r"it needs \[4, 8, 16, 32\]"),
        ({"backbone": nn.Conv2d(2, 2, 1), "backbone_options": None}, "list of feature maps"),
        ({"backbone": nn.Conv2d(2, 2, 1), "pretrained": True}, "timm name"),
    ],
)
def test_bad_options(changes, message):
    with pytest.raises(InputError, match=message):
        small(**changes)
