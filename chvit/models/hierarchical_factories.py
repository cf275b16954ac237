"""The CNN-based models by name. Each takes `num_classes`, `in_chans` and `img_size`, and returns logits."""

from collections.abc import Callable
from functools import partial

from torch import nn

from chvit.models.hierarchical.attended_unet import HierarchicalUNet
from chvit.models.hierarchical.baselines import ConvClassifier, HybridViT
from chvit.models.hierarchical.transformer import HierarchicalTransformer
from chvit.models.hierarchical.unet import UNet

MODELS: dict[str, Callable[..., nn.Module]] = {
    "hierarchical_transformer": HierarchicalTransformer,
    "hierarchical_unet": HierarchicalUNet,
    "unet": UNet,
    "hybrid_vit": HybridViT,
    **{name: partial(ConvClassifier, backbone=name) for name in ("resnet18", "resnet50", "resnet152")},
}
