"""Several views of each image, and their features in one packed pass."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.augment import Augmentation, to_device
from chvit.data.batch import uniform
from chvit.models.layers import packing
from chvit.runs.probed import has_cls_blocks
from chvit.runs.trained import TrainedModel
from chvit.training.drop_path import seeded_drop_path

GLOBAL_CROPS = 2
_BLUR_CHANCES = (1.0, 0.1, 0.5)  # of the first global view, the second, and each local one
_BLUR_STREAM, _SEED_STREAM, _LIGHT_STREAM = 2 << 20, 3 << 20, 4 << 20  # clear of augmentation's and drop-path's


@dataclass(frozen=True)
class MultiCrop:
    """Two global views by `augment`, and `local_crops` small ones, of areas from `local_min_area` up to the smallest
    global one. `blur` is the largest sigma of a Gaussian blur, in pixels of the view. `brightness` is as the
    `intensity` of `augment`, with one gain and offset for all channels."""

    augment: Augmentation
    local_crops: int
    local_size: int
    local_min_area: float
    blur: float
    brightness: float = 0.0

    def __call__(self, images: Tensor, seeds: np.ndarray, keep: Tensor) -> list[Tensor]:
        """Images [B, C, S, S] as one batch per size, view after view: [2B, C, S, S], then [nB, C, s, s] if n > 0."""
        local = replace(self.augment, area=(self.local_min_area, self.augment.area[0]))
        views = []
        for view in range(GLOBAL_CROPS + self.local_crops):
            augment, size = (self.augment, None) if view < GLOBAL_CROPS else (local, self.local_size)
            crop = augment(images, seeds, keep, size=size, view=view)[0]
            crop = self._relit(crop, seeds, keep, view) if self.brightness else crop
            views.append(self._blurred(crop, seeds, view) if self.blur else crop)
        return [torch.cat(group) for group in (views[:GLOBAL_CROPS], views[GLOBAL_CROPS:]) if group]

    def _relit(self, images: Tensor, seeds: np.ndarray, keep: Tensor, view: int) -> Tensor:
        """Without this, views can be matched by their overall brightness, and nothing else need be learnt."""
        changes = (2 * uniform(seeds, _LIGHT_STREAM + view, 2) - 1)[..., None] * self.brightness * keep.numpy()[:, None]
        gain, offset = to_device(changes, images.device)[..., None, None].unbind(1)
        return torch.addcmul(offset, images, 1 + gain)

    def _blurred(self, images: Tensor, seeds: np.ndarray, view: int) -> Tensor:
        chance, width = uniform(seeds, _BLUR_STREAM + view, 2).T
        sigmas = np.where(chance < _BLUR_CHANCES[min(view, GLOBAL_CROPS)], self.blur * width, 0).clip(1e-3)
        radius = math.ceil(3 * self.blur)
        taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
        kernels = to_device(taps / taps.sum(1, keepdims=True), images.device).repeat_interleave(images.shape[1], 0)
        planes = F.pad(images.flatten(0, 1)[None], [radius] * 4, "replicate")
        with torch.autocast(images.device.type, enabled=False):
            planes = F.conv2d(planes, kernels[:, None, None], groups=len(kernels))
            return F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels)).reshape(images.shape)


def crop_features(model: TrainedModel, crops: Sequence[Tensor], seeds: np.ndarray, keep: Tensor) -> Tensor:
    """The features of `MultiCrop`'s batches, view after view: [V * B, D].

    A ChannelViT or a ViT takes all of them in one ragged pass; any other model takes one pass per size.
    """
    masks = [keep.repeat(len(batch) // len(keep), 1) for batch in crops]
    backbone = model.backbone
    if not has_cls_blocks(backbone):
        return torch.cat([model.features(batch, mask) for batch, mask in zip(crops, masks, strict=True)])
    tokens = packing.join([backbone.tokenize([batch], mask=mask) for batch, mask in zip(crops, masks, strict=True)])
    views = sum(map(len, crops)) // len(keep)
    view_seeds = (uniform(seeds, _SEED_STREAM, views).T.ravel() * 2.0**53).astype(np.uint64)
    with seeded_drop_path(backbone, view_seeds, tokens.sequence_of):
        features = backbone.blocks(tokens.rows, tokens.sequences, backbone.norm, first_only=True)
    return features.index_select(0, tokens.sequence_of)
