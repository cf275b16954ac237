"""ChannelViT: a Vision Transformer with one token per channel and patch."""

from chvit.models.channelvit.ablations import with_mean_embedding
from chvit.models.channelvit.model import ChannelVisionTransformer

__all__ = ["ChannelVisionTransformer", "with_mean_embedding"]
