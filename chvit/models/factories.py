"""The official factories: ChannelViT, and the ViT, MultiViT and FAN that the paper compares it with."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from chvit.models.baselines.fan import FAN
from chvit.models.baselines.multivit import MultiViT
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.ablations import class_for
from chvit.models.channelvit.model import ChannelVisionTransformer

Model = TypeVar("Model", bound=nn.Module)

SIZES = {
    "tiny": {"embed_dim": 192, "depth": 12, "num_heads": 3},
    "small": {"embed_dim": 384, "depth": 12, "num_heads": 6},
    "base": {"embed_dim": 768, "depth": 12, "num_heads": 12},
    "large": {"embed_dim": 1024, "depth": 24, "num_heads": 16},
}
_FAN_SMALL = {"embed_dim": 384, "depth": 12, "num_heads": 8, "layer_scale": 1.0}
MODELS: dict[str, Callable[..., nn.Module]] = {}


def _factory(kind: type[Model], name: str, sizes: dict[str, Any], sampled: bool) -> Callable[..., Model]:
    def build(patch_size: int = 16, in_chans: int = 3, **keywords: Any) -> Model:
        defaults: dict[str, Any] = {
            **sizes,
            "qkv_bias": True,
            "norm_layer": partial(nn.LayerNorm, eps=1e-6),
            "enable_sample": True if sampled and "hcs" not in keywords else None,
        }
        if kind is ChannelVisionTransformer:
            defaults["layout"] = "hcs" if sampled else "channelvit"
        return class_for(kind, keywords)(patch_size=patch_size, in_chans=in_chans, **defaults | keywords)

    build.__name__ = build.__qualname__ = f"hcs_{name}" if sampled else name
    sampling = ", with hierarchical channel sampling" if sampled else ""
    build.__doc__ = f"The official {name}{sampling}. It takes the keywords of `{kind.__name__}`."
    MODELS[build.__name__] = build
    return build


def _pair(kind: type[Model], family: str, size: str) -> tuple[Callable[..., Model], Callable[..., Model]]:
    """The factory without HCS, and the one with it."""
    name, sizes = f"{family}_{size}", _FAN_SMALL if kind is FAN else SIZES[size]
    return _factory(kind, name, sizes, False), _factory(kind, name, sizes, True)


channelvit_tiny, hcs_channelvit_tiny = _pair(ChannelVisionTransformer, "channelvit", "tiny")
channelvit_small, hcs_channelvit_small = _pair(ChannelVisionTransformer, "channelvit", "small")
channelvit_base, hcs_channelvit_base = _pair(ChannelVisionTransformer, "channelvit", "base")
channelvit_large, hcs_channelvit_large = _pair(ChannelVisionTransformer, "channelvit", "large")
vit_tiny, hcs_vit_tiny = _pair(VisionTransformer, "vit", "tiny")
vit_small, hcs_vit_small = _pair(VisionTransformer, "vit", "small")
vit_base, hcs_vit_base = _pair(VisionTransformer, "vit", "base")
vit_large, hcs_vit_large = _pair(VisionTransformer, "vit", "large")
multivit_tiny, hcs_multivit_tiny = _pair(MultiViT, "multivit", "tiny")
multivit_small, hcs_multivit_small = _pair(MultiViT, "multivit", "small")
multivit_base, hcs_multivit_base = _pair(MultiViT, "multivit", "base")
multivit_large, hcs_multivit_large = _pair(MultiViT, "multivit", "large")
fan_small_12_p16_224, hcs_fan_small_12_p16_224 = _pair(FAN, "fan", "small_12_p16_224")
