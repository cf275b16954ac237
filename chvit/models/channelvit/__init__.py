"""ChannelViT: a Vision Transformer with one token per channel and patch."""

from chvit.models.channelvit.model import ChannelVisionTransformer, with_mean_embedding

__all__ = ["ChannelVisionTransformer", "with_mean_embedding"]
