"""The CNN that these models are built on: four stages at strides 4, 8, 16 and 32, and the image sizes that it takes."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError, require
from chvit.models.base import Backbone
from chvit.models.parts import evaluating

STRIDES = (4, 8, 16, 32)
PATCH = STRIDES[-1]
ImageSize = int | Sequence[int]

# The keywords that several models take, with their defaults.
CNN = {"freeze_backbone": False, "backbone_options": None}
BLOCKS = {"mlp_ratio": 4.0, "drop_rate": 0.0, "attn_drop_rate": 0.0, "drop_path_rate": 0.0}


def height_and_width(img_size: ImageSize) -> tuple[int, int]:
    """From 224, [224] or (224, 256), once they are known to fit."""
    sides = list(img_size) if isinstance(img_size, Sequence) else [img_size]
    if len(sides) not in (1, 2):
        raise InputError(f"img_size is {img_size}; it needs to be one side, or (height, width)")
    _check_sides(sides[0], sides[-1])
    return int(sides[0]), int(sides[-1])


def check_images(x: Tensor, in_chans: int) -> None:
    if not isinstance(x, Tensor) or x.dim() != 4 or x.shape[1] != in_chans:
        found = f"has shape {list(x.shape)}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise InputError(f"the input {found}; this model has in_chans={in_chans} and needs [B, {in_chans}, H, W]")
    if not x.is_floating_point():
        raise InputError(f"the images are {x.dtype}; convert them to floating point and normalise them")
    _check_sides(x.shape[2], x.shape[3])


def _check_sides(height: int, width: int) -> None:
    if min(height, width) < PATCH or height % PATCH or width % PATCH:
        below = [max(PATCH, side // PATCH * PATCH) for side in (height, width)]
        above = [max(PATCH, -(-side // PATCH) * PATCH) for side in (height, width)]
        nearest = " or ".join(dict.fromkeys(f"{h} x {w}" for h, w in (below, above)))
        raise InputError(
            f"an image of {height} x {width} does not fit: each side needs to be a multiple of {PATCH} "
            f"(32, 64, 96, ..., 224, 256, ...). Resize, crop or pad it, for example to {nearest}"
        )


class Stages(nn.Module):
    """Images [B, C, H, W] -> four feature maps, finest first, of `channels` channels.

    Of a model's `keywords`, `backbone` is a timm name, or a module that returns a list of feature maps with those four
    among them. Images are enlarged `zoom` times first. A frozen CNN keeps its weights and its BatchNorm statistics.
    """

    def __init__(self, keywords: dict[str, Any], pretrained: bool, zoom: int = 1) -> None:
        super().__init__()
        cnn, in_chans, frozen, options = (keywords[name] for name in ("backbone", "in_chans", *CNN))
        if not isinstance(zoom, int) or zoom < 1:
            raise InputError(f"zoom is {zoom!r}; it needs to be a whole number, 1 or more")
        if isinstance(cnn, str):
            cnn = _from_timm(cnn, in_chans, pretrained, options or {})
        elif pretrained or options:
            raise InputError("pretrained and backbone_options apply to a timm name; prepare a module yourself")
        self.cnn, self.in_chans, self.frozen, self.zoom = cnn, in_chans, frozen, zoom
        found = _describe(cnn, in_chans)
        if any(stride not in found for stride in STRIDES):
            raise InputError(
                f"the backbone has feature maps at strides {list(found)}; it needs {list(STRIDES)}, as a ResNet has"
            )
        self.indices, self.channels = zip(*(found[stride] for stride in STRIDES), strict=True)
        if frozen:
            cnn.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.cnn.eval()
        return self

    def forward(self, x: Tensor) -> list[Tensor]:
        check_images(x, self.in_chans)
        if self.zoom > 1:
            x = F.interpolate(x, scale_factor=self.zoom, mode="bilinear")
        maps = self.cnn(x)
        return [maps[index] for index in self.indices]


def _from_timm(name: str, in_chans: int, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    timm = require("timm", "timm")
    if ":" not in name and not timm.is_model(name):
        raise InputError(f"timm has no backbone {name!r}; use resnet18, resnet50 or another of timm.list_models()")
    cnn = timm.create_model(name, pretrained=pretrained, in_chans=in_chans, features_only=True, **options)
    if str(getattr(cnn, "output_fmt", "NCHW")).endswith("NHWC"):
        raise InputError(f"{name} gives its feature maps channels last; the backbone needs to be a CNN, as resnet18 is")
    return cnn


def _describe(cnn: nn.Module, in_chans: int) -> dict[int, tuple[int, int]]:
    """{stride: (index, channels)} of the last feature map at each stride."""
    info: Any = getattr(cnn, "feature_info", None)
    if hasattr(info, "reduction"):
        return {stride: (index, info.channels()[index]) for index, stride in enumerate(info.reduction())}
    side = 2 * PATCH
    with evaluating(cnn):
        maps = cnn(next(cnn.parameters(), torch.empty(0)).new_zeros(1, in_chans, side, side))
    if not isinstance(maps, list | tuple) or any(stage.dim() != 4 for stage in maps):
        raise InputError("the backbone needs to return a list of feature maps [B, C, h, w], one for each stage")
    return {side // stage.shape[3]: (index, stage.shape[1]) for index, stage in enumerate(maps)}


class CnnModel(Backbone):
    """A subclass hands `locals()` of its constructor to this one. There, `shared` may hold any of its `takes`."""

    size_multiple = PATCH
    takes: ClassVar[dict[str, Any]] = CNN

    def __init__(self, keywords: dict[str, Any]) -> None:
        super().__init__(keywords["in_chans"], keywords.get("channel_names"), keywords.get("input_drop", 0.0))
        for name in keywords["shared"].keys() - self.takes:
            raise TypeError(f"{type(self).__name__}() got an unexpected keyword argument {name!r}")
        # A saved file has its own weights, so loading downloads none.
        self._record(self.takes | keywords | keywords["shared"] | {"pretrained": False}, "shared")

    def _block_options(self) -> dict[str, Any]:
        """The keywords of `Encoder.build`."""
        mlp_ratio, drop, attn_drop, drop_path_rate = (self._keywords[name] for name in BLOCKS)
        return {"mlp_ratio": mlp_ratio, "drop": drop, "attn_drop": attn_drop, "drop_path_rate": drop_path_rate}
