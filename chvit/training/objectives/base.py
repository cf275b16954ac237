"""What the run loop trains."""

from pathlib import Path

import torch
from torch import Tensor, nn

from chvit.data.batch import Batch
from chvit.training.graphed import adamw
from chvit.training.schedules import Progress


class Objective(nn.Module):
    """A loss over batches. Its `state_dict` is the checkpoint, so whatever must survive a resume is a parameter or
    a buffer. Every parameter that requires a gradient must get one in every `forward`, as DDP demands.
    """

    def forward(self, batch: Batch, progress: Progress) -> dict[str, Tensor]:
        """Scalars, each a mean over the batch. "loss" is minimised, and all are logged."""
        raise NotImplementedError

    def save(self, path: Path) -> None:
        """Write the model that users will load."""
        raise NotImplementedError

    def make_optimizer(self) -> torch.optim.Optimizer:
        """The loop schedules the learning rate of every group, and the decay of those that start with any."""
        return adamw(self)

    def before_step(self, progress: Progress) -> None:
        """The gradients are summed and clipped, and the optimiser has not run."""

    def after_step(self, progress: Progress) -> None:
        """The optimiser has run."""

    def tally(self, batch: Batch) -> Tensor:
        """float64 counts for a validation batch, which the loop adds up over batches and ranks."""
        return torch.zeros(0, dtype=torch.float64)

    def scores(self, tally: Tensor) -> dict[str, float]:
        """The validation metrics, from the sum of all tallies."""
        return {}
