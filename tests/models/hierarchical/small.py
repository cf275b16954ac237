"""Models small enough to test."""

import itertools

import torch
from torch import nn

from chvit.models.catalog import MODELS

CHANNELS = (4, 6, 8, 10)
NARROW = {"channels": [8, 8, 16, 16]}
ATTENTION = {"embed_dim": 32, "depth": 2, "num_heads": 1}
OPTIONS = {
    "hierarchical_transformer": {"backbone_options": NARROW, **ATTENTION},
    "hybrid_vit": {"backbone_options": NARROW, **ATTENTION},
    "resnet18": {"backbone_options": NARROW},
    "hierarchical_unet": {"width": 2, **ATTENTION},
    "unet": {"width": 2},
}


def small(name="hierarchical_transformer", **changes):
    return MODELS[name].build(**{"num_classes": 3, "in_chans": 2, "img_size": 64, **OPTIONS[name], **changes})


def feature_maps(images=2, rows=2, columns=3):
    return [torch.randn(images, c, rows * side, columns * side) for c, side in zip(CHANNELS, (8, 4, 2, 1), strict=True)]


class Disjoint(nn.Module):
    """A four-stage CNN whose cells do not overlap: each sees its own pixels alone."""

    def __init__(self, in_chans=2):
        super().__init__()
        widths = itertools.pairwise((in_chans, *CHANNELS))
        self.stages = nn.ModuleList(nn.Conv2d(a, b, k, k) for (a, b), k in zip(widths, (4, 2, 2, 2), strict=True))

    def forward(self, x):
        return [x := stage(x).tanh() for stage in self.stages]
