"""What the run loop trains."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chvit.data.batch import Batch
from chvit.runs.schedules import Progress
from chvit.training.feed import Feed


class Objective(nn.Module):
    """A loss over batches. Its `state_dict` is the checkpoint, so whatever must survive a resume is a parameter or
    a buffer. Every parameter that requires a gradient must get one in every `forward`, as DDP demands.
    """

    feed = Feed()
    untraceable: str | None = None  # why `forward` can be neither compiled nor captured
    metric: str | None = None  # the validation score that picks the best model: the highest, or the lowest "loss"
    reads_undrawn = False  # its batches hold the planes that sampling has left out, too
    picture: str | None = None  # the name of the file that `draw` writes

    def prepare(self, batch: Batch, progress: Progress) -> Any:
        """The host's work, such as random draws and the layout, as nested tuples of tensors for `forward`."""
        raise NotImplementedError

    def forward(self, inputs: Any) -> dict[str, Tensor]:
        """Means over the batch. "loss" is minimised, and all scalars are logged. It reads no value on the host."""
        raise NotImplementedError

    def save(self, path: Path) -> None:
        """Write the model that users will load."""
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
        return torch.zeros(0, dtype=torch.float64)

    def scores(self, tally: Tensor) -> dict[str, float]:
        """The validation metrics, from the sum of all tallies. "baseline" is the `metric` of a constant answer."""
        return {}
