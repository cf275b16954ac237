"""What the run loop trains."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chvit.data.augment import floats
from chvit.data.batch import Batch, uniform
from chvit.data.pipeline import Pipeline
from chvit.models.base import Backbone
from chvit.runs.schedules import Progress
from chvit.trained.model import TrainedModel
from chvit.training.objectives.patches import patch_counts

_DROP_PATH_STREAM = 1 << 20  # clear of the streams of augmented views


class Objective(nn.Module):
    """A loss over batches. Its `state_dict` is the checkpoint, so whatever must survive a resume is a parameter or
    a buffer. Every parameter that requires a gradient must get one in every `forward`, as DDP demands.
    """

    model: TrainedModel  # the one that users will load
    pipeline: Pipeline
    metric: str | None = None  # the validation score that picks the best model: the highest, or the lowest "loss"
    reads_undrawn = False  # its batches hold the planes that sampling has left out, too
    picture: str | None = None  # the name of the file that `draw` writes

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Any:
        """The host's work, such as random draws and the plan, as nested tuples of tensors for `forward`."""
        raise NotImplementedError

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        """Means over the batch. "loss" is minimised, and all scalars are logged. It reads no value on the host."""
        raise NotImplementedError

    def draw(self, batch: Batch, path: Path) -> None:
        """Show what the model makes of a few images."""
        raise NotImplementedError

    def tokens(self, batch: Batch) -> int:
        """How many tokens the trained encoder gets for this batch."""
        return 0

    def frozen(self, progress: Progress) -> list[nn.Parameter]:
        """The parameters that this step leaves as they are."""
        return []

    def after_step(self, outputs: dict[str, Tensor], progress: Progress) -> None:
        """The optimiser has run. `outputs` are this rank's share of the step's means."""

    def tally(self, batch: Batch) -> Tensor:
        """float64 counts for a validation batch, which the loop adds up over batches and ranks."""
        loss = self(self.prepare(batch))["loss"].double()
        return len(batch) * torch.stack([torch.ones_like(loss), loss])

    def scores(self, tally: Tensor) -> dict[str, float]:
        """The validation metrics, from the sum of all tallies. "baseline" is the `metric` of a constant answer."""
        return {"loss": float(tally[1] / tally[0])}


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


def count_tokens(backbone: Backbone, keep: Tensor, side: int, share: float = 1.0) -> int:
    """The tokens that the encoder gets for this `share` of the patches; 0 for a model that is built on a CNN."""
    if backbone.patch_size is None:
        return 0
    images, planes, extra = len(keep), int(keep.sum()), getattr(backbone, "num_extra_tokens", 1)
    sequences = planes if backbone.reads == "branches" or getattr(backbone, "attention", None) == "isolated" else images
    return (
        sequences * extra + (images if backbone.reads == "mixed" else planes) * patch_counts(backbone, side, share)[1]
    )
