"""The Hierarchical Transformer, its U-Net, their baselines, and the parts that other models can reuse."""

from chvit.models.hierarchical.attended_unet import HierarchicalUNet
from chvit.models.hierarchical.baselines import ConvClassifier, HybridViT
from chvit.models.hierarchical.scale_block import ScaleBlock
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from chvit.models.hierarchical.transformer import HierarchicalTransformer
from chvit.models.hierarchical.unet import UNet

__all__ = [
    "ConvClassifier",
    "HierarchicalTransformer",
    "HierarchicalUNet",
    "HybridViT",
    "ScaleBlock",
    "ScaleTokenizer",
    "UNet",
]
