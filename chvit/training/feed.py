"""How the kept planes of a batch reach the model. A channel that was not drawn takes no memory and no time."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from chvit.data.augment import floats
from chvit.data.batch import Batch, PlaneGroup, uniform
from chvit.models.base import Backbone
from chvit.trained.model import TrainedModel
from chvit.training.prepare import TrainingData

_DROP_PATH_STREAM = 1 << 20  # clear of the streams of augmented views


@dataclass(frozen=True)
class Feed:
    """`route` is the same for a whole run, so that its step has one form.

    "raw": the patch embedding reads the file's own integers, which the loader has flipped and turned.
    "fused": the step converts, normalises and augments the planes, in one pass where it is compiled.
    "converted": the files differ in size or number type, or are much larger than the model's input, so the planes are
    converted and resized before the step, a few at a time.
    """

    route: Literal["raw", "fused", "converted"] = "converted"

    @classmethod
    def choose(cls, data: TrainingData[Any], model: TrainedModel, one_view: bool = True) -> "Feed":
        size, (sides, types, gaps) = data.framing.img_size, data.images.survey(data.framing)
        if len(sides) > 1 or len(types) > 1 or max(sides) > 2 * size:
            return cls("converted")
        only_scaled = not (gaps or data.statistics.per_image or data.statistics.low or data.augmentation().resamples)
        embeds = one_view and model.backbone.reads == "tokens" and sides == {size} and types <= {"uint8", "uint16"}
        return cls("raw" if only_scaled and embeds else "fused")

    def planes(self, model: TrainedModel, batch: Batch) -> PlaneGroup:
        """The step's input: the batch's planes in the order of `batch.keep.nonzero()`, then its padding."""
        table = model.table(batch.device)
        if self.route == "converted":
            return batch.stacked(table, model.framing.img_size, model.statistics.per_image)
        (group,) = batch.groups
        return group

    def normalised(self, model: TrainedModel, group: PlaneGroup) -> Tensor:
        """Within the step: float32 [K, S, S]."""
        if self.route == "converted":
            return group.pixels
        return group.normalised(model.table(group.pixels.device), model.framing.img_size, model.statistics.per_image)


def validation_logits(model: TrainedModel, batch: Batch) -> Tensor:
    """The model on all the channels that each image has."""
    return model(
        batch.images(model.table(batch.device), model.framing.img_size, model.statistics.per_image), batch.keep
    )


def drop_path_factors(backbone: Backbone, seeds: np.ndarray) -> Tensor | None:
    """[B, R], drawn from each image's own seed, so that a step does not depend on how its batch is shared out."""
    if not len(rates := np.array(backbone.drop_path_rates())):
        return None
    factors = []
    for branch, own in enumerate(np.split(rates, backbone.in_chans if backbone.reads == "branches" else 1)):
        draws = np.ones((len(seeds), len(own)))
        draws[:, own > 0] = uniform(seeds + np.uint64(branch), _DROP_PATH_STREAM, int((own > 0).sum()))
        factors.append((draws >= own) / (1 - own))
    return floats(np.concatenate(factors, 1), backbone.weight_device)


def count_tokens(model: TrainedModel, keep: Tensor, side: int) -> int:
    """The tokens that the encoder gets for these images; 0 for a model that is built on a CNN."""
    backbone, images, planes = model.backbone, len(keep), int(keep.sum())
    if backbone.patch_size is None:
        return 0
    patches = (side // backbone.patch_size) ** 2
    counts = {"tokens": images + planes * patches, "branches": planes * (1 + patches), "mixed": images * (1 + patches)}
    return counts[backbone.reads]
