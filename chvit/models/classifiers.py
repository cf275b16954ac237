"""Classifiers of pixels, and of images. These may be told an image's channels, as in the paper's Table 11."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.encoder import init_linear
from chvit_kernels.runtime import to_device

CLASSIFIERS = ("linear", "separate", "embedding", "one_hot")
_MOST_WEIGHTS = 2**28
_PIXEL_WIDTH = 16


class ChannelsClassifier(nn.Module):
    """A linear layer on each channel's features [B, C, D]. A channel of NaN is absent, and counts as its `usual`."""

    usual: Tensor

    def __init__(self, channels: int, dim: int, classes: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(classes, channels, dim)), nn.Parameter(torch.zeros(classes))
        self.register_buffer("usual", torch.zeros(channels, dim))

    def forward(self, features: Tensor) -> Tensor:
        return F.linear((features - self.usual).nan_to_num().flatten(1), self.weight.flatten(1), self.bias)


class CombinationClassifier(nn.Module):
    """`head(features, keep)`: features [B, D], and bool [B, C] of the channels that gave them -> logits [B, K]."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.channels, self.out_features = channels, classes

    def forward(self, features: Tensor, keep: Tensor) -> Tensor:
        shape = [len(features), self.channels]
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool or list(keep.shape) != shape:
            raise InputError(f"keep needs to be a bool tensor {shape}: the channels that each image has")
        if keep.is_cpu and not torch.compiler.is_compiling() and not keep.any(1).all():
            raise InputError("keep has an image with no channel; each image needs at least one")
        return self._logits(features, to_device(keep, features.device) if keep.is_cpu else keep)

    def _logits(self, features: Tensor, keep: Tensor) -> Tensor:
        raise NotImplementedError


class SeparateClassifiers(CombinationClassifier):
    """A linear classifier for each combination. Channel c is bit c of its number, and number n is row n - 1."""

    def __init__(self, width: int, channels: int, classes: int) -> None:
        super().__init__(channels, classes)
        combinations = 2**channels - 1
        if combinations * classes * width > _MOST_WEIGHTS:
            raise InputError(
                f"{channels} channels have 2^{channels} - 1 combinations, and a classifier for each would pass the "
                f"limit of {_MOST_WEIGHTS:,} weights; use fewer channels, or the classifier 'embedding' or 'one_hot'"
            )
        self.weight = nn.Parameter(nn.init.trunc_normal_(torch.empty(combinations, classes, width), std=0.02))
        self.bias = nn.Parameter(torch.zeros(combinations * classes))  # Flat, as biases that do not decay are.

    def _logits(self, features: Tensor, keep: Tensor) -> Tensor:
        rows = combination_rows(keep)
        bias = self.bias.view(-1, self.out_features).index_select(0, rows)
        return (self.weight.index_select(0, rows) @ features[:, :, None])[:, :, 0] + bias


class CodedClassifier(CombinationClassifier):
    """An MLP with one hidden layer, on the features and the sum of a code for each channel: learned, or one-hot.

    The first layer is kept in two parts, `fc1` for the features and `code` for the combination.
    """

    def __init__(self, width: int, channels: int, classes: int, learned: bool) -> None:
        super().__init__(channels, classes)
        self.embed = nn.Linear(channels, width, bias=False) if learned else nn.Identity()
        self.code = nn.Linear(width if learned else channels, width, bias=False)
        self.fc1, self.fc2 = nn.Linear(width, width), nn.Linear(width, classes)
        self.apply(init_linear)

    def _logits(self, features: Tensor, keep: Tensor) -> Tensor:
        return self.fc2(F.relu(self.fc1(features) + self.code(self.embed(keep.to(features.dtype)))))


class DenseHead(nn.Module):
    """A feature map [B, D, H / P, W / P] -> logits [B, K, H, W].

    Each token becomes a few features for each of its pixels. A 3 x 3 filter then joins them across the patches' edges.
    """

    def __init__(self, width: int, patch_size: int, classes: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.spread = nn.Linear(width, _PIXEL_WIDTH * patch_size**2)
        self.classify = nn.Conv2d(_PIXEL_WIDTH, classes, 3, padding=1)
        # All pixels of a patch start alike, so that a new head draws no pattern of its own.
        for parameter in self.spread.parameters():
            by_pixel = parameter.data.unflatten(0, (_PIXEL_WIDTH, -1))
            by_pixel.copy_(by_pixel[:, :1].clone())

    def forward(self, grid: Tensor) -> Tensor:
        pixels = F.pixel_shuffle(self.spread(grid.movedim(1, -1)).movedim(-1, 1), self.patch_size)
        return self.classify(F.gelu(pixels))


def combination_rows(keep: Tensor) -> Tensor:
    """bool [B, C] -> the row of each combination in `SeparateClassifiers`."""
    return (keep.long() << torch.arange(keep.shape[1], device=keep.device)).sum(1) - 1


def check_classifier(kind: str) -> str:
    if kind not in CLASSIFIERS:
        raise InputError(f"classifier is {kind!r}; it needs one of {', '.join(CLASSIFIERS)}")
    return kind


def make_classifier(kind: str, width: int, channels: int, classes: int) -> nn.Module:
    """One of `CLASSIFIERS`. The linear one is not told the combination, and takes the features alone."""
    if check_classifier(kind) == "linear":
        return nn.Linear(width, classes).apply(init_linear)
    if kind == "separate":
        return SeparateClassifiers(width, channels, classes)
    return CodedClassifier(width, channels, classes, learned=kind == "embedding")
