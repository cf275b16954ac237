"""Several views of each image, and their features in one packed pass."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.augment import Augmentation, View, floats
from chvit.data.batch import Batch, uniform
from chvit.models.layers.calls import Selection, ranks
from chvit.models.layers.sequences import join
from chvit.models.official_methods import OfficialMethods
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.config import PretrainConfig
from chvit.training.objectives.base import drop_path_factors
from chvit.training.objectives.patches import draw_patches

GLOBAL_CROPS = 2
_BLUR_CHANCES = (1.0, 0.1, 0.5)  # of the first global view, the second, and each local one
_BLUR_STREAM, _SEED_STREAM, _LIGHT_STREAM = 2 << 20, 3 << 20, 4 << 20  # clear of augmentation's and drop-path's


class Crop(NamedTuple):
    """A view, and the taps [B, 2r + 1] of each image's blur."""

    view: View
    taps: Tensor | None

    def of_planes(self, planes: Tensor, slots: Tensor, size: int) -> Tensor:
        planes = self.view.of_planes(planes, slots, size)
        if self.taps is None:
            return planes
        taps, radius = self.taps[slots // self.view.gain.shape[1], :, None, None], self.taps.shape[1] // 2
        planes = F.pad(planes, [radius] * 4, "replicate")
        for axis in 2, 1:  # Sums of shifted planes: a convolution would fix their number when it is compiled.
            terms = [taps[:, i] * planes.narrow(axis, i, size) for i in range(2 * radius + 1)]
            planes = sum(terms[1:], terms[0])
        return planes


@dataclass(frozen=True)
class MultiCrop:
    """Two global views by `augment`, and the small, blurred and relit ones that `config` asks for."""

    augment: Augmentation
    config: PretrainConfig

    def groups(self, side: int) -> list[tuple[range, int]]:
        """The numbers of the global views and of the local ones, each with their size."""
        local, size = range(GLOBAL_CROPS, GLOBAL_CROPS + self.config.local_crops), self.config.local_size or side
        return [(range(GLOBAL_CROPS), side)] + ([(local, size)] if local else [])

    def draw(self, seeds: np.ndarray, channels: int, device: torch.device) -> list[Crop]:
        local, crops = replace(self.augment, area=(self.config.local_min_area, self.augment.area[0])), []
        blur = self.config.blur
        for number in range(GLOBAL_CROPS + self.config.local_crops):
            view = (self.augment if number < GLOBAL_CROPS else local).draw(seeds, channels, device, number)
            # Without this, views can be matched by their overall brightness, and nothing else need be learnt.
            gain, offset = floats(
                (2 * uniform(seeds, _LIGHT_STREAM + number, 2).T - 1) * self.config.brightness, device
            )
            gain, offset = 1 + gain[:, None], offset[:, None]
            view = View(view.theta, view.gain * gain, view.offset * gain + offset)
            crops.append(Crop(view, floats(_blur_taps(seeds, number, blur), device) if blur else None))
        return crops

    def apply(self, crops: list[Crop], planes: Tensor, slots: Tensor, side: int) -> list[Tensor]:
        """Planes [K, S, S] as one stack per size, view after view: [2K, S, S], then [nK, s, s] if n > 0."""
        return [torch.cat([crops[i].of_planes(planes, slots, size) for i in own]) for own, size in self.groups(side)]

    def drop_path(self, model: TrainedModel, seeds: np.ndarray) -> Tensor | None:
        """[V * B, R], view after view."""
        return drop_path_factors(model.backbone, self._view_seeds(seeds).ravel())

    def plans(self, student: TrainedModel, batch: Batch, planes: int, side: int) -> list[RunPlan]:
        """For the stacks of `apply`. In training, each view keeps its own draw of the share of the patches."""
        share, plans = self.config.keep_patches if student.training else 1, []
        for views, size in self.groups(side):
            patches, seeds = None, self._view_seeds(batch.seeds)[views]
            if share < 1:
                patches = torch.cat(
                    [draw_patches(student.backbone, own, batch.keep, planes, size, share) for own in seeds]
                )
            plans.append(views_plan(student, batch.keep, planes, len(views), size, patches))
        return plans

    def _view_seeds(self, seeds: np.ndarray) -> np.ndarray:
        """[V, B]"""
        return (uniform(seeds, _SEED_STREAM, GLOBAL_CROPS + self.config.local_crops).T * 2.0**53).astype(np.uint64)


def _blur_taps(seeds: np.ndarray, view: int, most: float) -> np.ndarray:
    """Of a Gaussian whose sigma is at most `most` pixels."""
    chance, width = uniform(seeds, _BLUR_STREAM + view, 2).T
    sigmas = np.where(chance < _BLUR_CHANCES[min(view, GLOBAL_CROPS)], most * width, 0).clip(1e-3)
    radius = math.ceil(3 * most)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigmas[:, None]) ** 2)
    return taps / taps.sum(1, keepdims=True)


def views_plan(
    model: TrainedModel, keep: Tensor, planes: int, views: int, size: int, patches: Tensor | None = None
) -> RunPlan:
    """For one stack of `MultiCrop.apply`, where the batch has `planes` planes with its padding."""
    source = torch.cat([ranks(keep) + view * planes for view in range(views)])
    return model.plan(Selection.stacked(keep.repeat(views, 1), size, views * planes, source), patches=patches)


def crop_features(
    model: TrainedModel, stacks: list[Tensor], plans: list[RunPlan], drop_path: Tensor | None = None
) -> Tensor:
    """The features of `MultiCrop`'s stacks, view after view: [V * B, D].

    A ChannelViT or a ViT takes all of them in one ragged pass; any other model takes one pass per size.
    """
    backbone, calls = model.backbone, [(x[None], plan.backbone) for x, plan in zip(stacks, plans, strict=True)]
    if isinstance(backbone, OfficialMethods):
        parts = [backbone.packed_tokens(x, plan=plan) for x, plan in calls]
        return backbone.encode_packed(*join(parts, padded=backbone.reads == "tokens"), drop_path)
    images = [plan.keep.shape[0] for plan in plans]
    factors = [{}] * len(calls) if drop_path is None else [{"drop_path": own} for own in drop_path.split(images)]
    return torch.cat([backbone.forward_features(x, plan=p, **own) for (x, p), own in zip(calls, factors, strict=True)])
