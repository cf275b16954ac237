"""The Hierarchical Transformer, its U-Net, their baselines, and the parts that other models can reuse."""

from chvit.models.hierarchical.classifiers import ConvClassifier, HierarchicalTransformer, HybridViT
from chvit.models.hierarchical.scale_block import ScaleBlock
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from chvit.models.hierarchical.unet import HierarchicalUNet, UNet

__all__ = [
    "ConvClassifier",
    "HierarchicalTransformer",
    "HierarchicalUNet",
    "HybridViT",
    "ScaleBlock",
    "ScaleTokenizer",
    "UNet",
]
