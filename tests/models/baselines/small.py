"""Every baseline and ablation at a tiny size, with weights large enough that each term shows."""

from functools import partial

import torch

import chvit
from chvit.models.hierarchical import ConvClassifier

NAMES = ["DNA", "ER", "Mito", "AGP"]
SIZES = {"img_size": 32, "patch_size": 8, "in_chans": 4, "embed_dim": 16, "depth": 2, "num_heads": 2}
NARROW = {"channels": (4, 4, 4, 4), "layers": (1, 1, 1, 1)}
FACTORIES = {
    "channelvit": partial(chvit.channelvit_tiny, **SIZES),
    "vit": partial(chvit.vit_tiny, **SIZES),
    "multivit": partial(chvit.multivit_tiny, **SIZES),
    "multivit_max": partial(chvit.multivit_tiny, pooling="max", **SIZES),
    "fan": partial(chvit.fan_small_12_p16_224, **SIZES),
    "fan_linear": partial(chvit.fan_small_12_p16_224, stem="linear", **SIZES),
    "untied": partial(chvit.hcs_channelvit_tiny, untied=True, hcs=None, **SIZES),
    "mean_embedding": partial(chvit.channelvit_tiny, mean_embedding=True, **SIZES),
    "resnet": partial(ConvClassifier, "resnet50", 5, 64, 4, backbone_options=NARROW),
}
BASELINES = [name for name in FACTORIES if name != "channelvit"]
TRANSFORMERS = [name for name in BASELINES if name != "resnet"]


def small(name, **keywords):
    model = FACTORIES[name](**{"channel_names": NAMES} | keywords).double().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def images(count=3, channels=4, height=32, width=32):
    return torch.randn(count, channels, height, width, dtype=torch.float64)


def close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-10, atol=1e-10)


def differ(one, other):
    assert (one - other).abs().max() > 1e-4
