"""Every model takes `plan(...)` and `forward(x, plan=)`, and gives what its plain call gives."""

import inspect
import subprocess
import sys

import pytest
import torch

import chvit
from chvit.models.hierarchical import ConvClassifier, HybridViT, UNet
from chvit.models.layers.calls import Selection
from chvit.trained.model import TrainedModel

VIT = {"img_size": 32, "patch_size": 16, "embed_dim": 16, "depth": 1, "num_heads": 2}
CNN = {"img_size": 32, "backbone_options": {"channels": (4, 4, 4, 4), "layers": (1, 1, 1, 1)}}
ATTENTION = {"embed_dim": 8, "depth": 1, "num_heads": 1}
MODELS = {
    "channelvit": lambda: chvit.channelvit_tiny(**VIT),
    "vit": lambda: chvit.vit_tiny(**VIT),
    "multivit": lambda: chvit.multivit_tiny(**VIT),
    "fan": lambda: chvit.fan_small_12_p16_224(**VIT),
    "resnet": lambda: ConvClassifier(**CNN),
    "hybrid_vit": lambda: HybridViT(**CNN, **ATTENTION),
    "hierarchical": lambda: chvit.HierarchicalTransformer(**CNN, **ATTENTION, zoom=1),
    "unet": lambda: UNet(img_size=32, width=1),
    "hierarchical_unet": lambda: chvit.HierarchicalUNet(img_size=32, width=1, **ATTENTION),
}
KEEP = torch.tensor([[False, True, False], [True, True, True], [True, False, True]])


@pytest.mark.parametrize("name", MODELS)
def test_a_plan_gives_what_the_call_gives(name):
    backbone, x = MODELS[name]().double().eval(), torch.randn(3, 3, 32, 32, dtype=torch.float64)
    torch.testing.assert_close(backbone(x, plan=backbone.plan(x)), backbone(x))
    if name in ("channelvit", "vit", "multivit", "fan", "resnet"):
        expected = backbone(x, mask=KEEP)
    else:  # They take no mask. Absent channels are 0, and the m others are scaled by C / m.
        expected = backbone(x * (3 * KEEP / KEEP.sum(1, keepdim=True))[..., None, None])
    stack = torch.cat([x[KEEP], torch.full_like(x[0], torch.nan)])[None]
    run = TrainedModel(backbone, list("abc"), {"mean": [0.0] * 3, "std": [1.0] * 3}, {"img_size": 32})
    for model in backbone, run:
        torch.testing.assert_close(model(x, plan=model.plan(x, mask=KEEP)), expected)
        torch.testing.assert_close(model(stack, plan=model.plan(Selection.stacked(KEEP, 32, 9))), expected)


@pytest.mark.parametrize("kind", [ConvClassifier, HybridViT, UNet, chvit.HierarchicalUNet, chvit.vit_tiny])
def test_an_unknown_keyword_is_refused(kind):
    with pytest.raises(TypeError, match="unexpected keyword argument 'drop_path'"):
        kind(drop_path=0.1)


@pytest.mark.parametrize("name", ["channelvit", "vit", "multivit", "fan"])
def test_the_signature_lists_the_official_keywords_in_order(name):
    names = list(inspect.signature(type(MODELS[name]())).parameters)
    assert names[:4] == ["img_size", "patch_size", "in_chans", "num_classes"] and "keywords" not in names


@pytest.mark.parametrize("name", ["channelvit", "vit"])
def test_a_subclass_may_use_everyday_names(name):
    model, x = MODELS[name](), torch.randn(2, 3, 32, 32)
    expected = model(x), model.feature_map(x), model.get_intermediate_layers(x)
    model.embed = model.encode = model.tokenize = model.features = torch.nn.Identity()
    torch.testing.assert_close((model(x), model.feature_map(x), model.get_intermediate_layers(x)), expected)


def test_importing_chvit_loads_no_reader_and_no_trainer():
    code = "import sys, chvit; print(*{name.split('.')[1] for name in sys.modules if name.startswith('chvit.')})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "models" in loaded and not loaded & {"data", "runs", "training", "inference", "analysis", "cli"}
