"""Learning from labels or masks."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline, Prepared
from chvit.data.tables.sheet import parse_number
from chvit.errors import InputError
from chvit.models.layers.calls import Selection
from chvit.runs.schedules import Progress
from chvit.trained.model import RunPlan, TrainedModel
from chvit.trained.tasks import Task
from chvit.training.objectives.base import Objective, count_tokens, drop_path_factors
from chvit.training.objectives.patches import check_share, draw_patches


class Criterion(nn.Module):
    """A task's loss as one run takes it, and its scores beside those of a constant answer.

    `usual` [K] is the output of a model that knows only the training labels, and `weights` [K] are those of the
    classes. The loss is a plain mean over the images, so it does not depend on how a batch is shared out.
    """

    usual: Tensor
    weights: Tensor | None

    def __init__(self, task: Task, usual: Tensor, weights: Tensor | None = None, smoothing: float = 0.0) -> None:
        super().__init__()
        self.task, self.smoothing = task, smoothing
        self.register_buffer("usual", usual, persistent=False)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss = self.task.losses(logits, targets, self.weights, self.smoothing).mean()
        if self.task.name != "classify":
            return {"loss": loss}
        return {"loss": loss, "accuracy": (logits.argmax(1) == targets).float().mean()}

    def tally(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = self.task.losses(logits, targets, self.weights, 0.0).double()
        outputs = self.task.outputs(logits), self.usual.expand_as(logits.movedim(1, -1)).movedim(-1, 1)
        sums = torch.stack([torch.ones_like(losses), losses]).sum(1)
        return torch.cat([sums, *(self.task.tally(own, targets) for own in outputs)])

    def scores(self, tally: Tensor) -> dict[str, float]:
        """With "baseline": the task's `metric` of always answering `usual`."""
        own, usual = map(self.task.scores, tally[2:].view(2, -1))
        return {"loss": float(tally[1] / tally[0]), **own, "baseline": usual[self.task.metric]}


def class_weights(option: str | None, classes: Sequence[str], sizes: np.ndarray, rows: int | None) -> Tensor | None:
    """What `--class-weights` stands for. `rows` is given where a row may have several classes.

    Otherwise the weights are scaled to a mean of 1 over the training set, so that the loss keeps its size.
    """
    if option is None:
        return None
    if option.strip().lower() == "balanced":
        weights = (1 if rows is None else np.maximum(rows - sizes, 1)) / np.maximum(sizes, 1)
    else:
        weights = np.ones(len(classes))
        pairs = re.findall(r"\s*(.+?)\s*=\s*([^,=]+?)\s*(?:,|$)", option)
        if not pairs or len(pairs) != option.count("="):
            raise InputError(f"--class-weights is {option!r}; it must be balanced, or pairs such as {classes[0]}=2")
        for name, text in pairs:
            if name not in classes:
                raise InputError(
                    f"--class-weights names the unknown class {name!r}; there are {', '.join(classes[:20])}"
                )
            weights[list(classes).index(name)] = parse_number(text, f"--class-weights {name}", lambda: False)
        if weights.min() < 0 or not weights @ sizes:
            raise InputError(f"--class-weights is {option!r}; no weight may be below 0, and some must be above")
    return torch.from_numpy(weights if rows is not None else weights * sizes.sum() / (weights @ sizes)).float()


class Inputs(NamedTuple):
    batch: Prepared
    plan: RunPlan
    drop_path: Tensor | None


class Supervised(Objective):
    """Training steps encode the `share` of each plane's patches, and validation all of them."""

    def __init__(self, model: TrainedModel, pipeline: Pipeline, criterion: Criterion, share: float = 1.0) -> None:
        super().__init__()
        check_share(model.backbone, pipeline.size, share)
        self.model, self.pipeline, self.criterion, self.share = model, pipeline, criterion, share
        self.metric = model.task.metric

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Inputs:
        prepared = self.pipeline.prepare(batch, self.training)
        planes, side, patches = len(prepared.pixels), self.pipeline.size, None
        if self.training and self.share < 1:
            patches = draw_patches(self.model.backbone, batch.seeds, batch.keep, planes, side, self.share)
        plan = self.model.plan(Selection.stacked(batch.keep, side, planes), patches=patches)
        return Inputs(prepared, plan, drop_path_factors(self.model.backbone, batch.seeds))

    def logits_and_targets(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        pixels, targets = self.pipeline(inputs.batch)
        assert targets is not None
        return self.model(pixels, plan=inputs.plan, drop_path=inputs.drop_path), targets

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.criterion(*self.logits_and_targets(inputs))

    def tally(self, batch: Batch) -> Tensor:
        return self.criterion.tally(*self.logits_and_targets(self.prepare(batch)))

    def scores(self, tally: Tensor) -> dict[str, float]:
        return self.criterion.scores(tally)

    def tokens(self, batch: Batch) -> int:
        return count_tokens(self.model.backbone, batch.keep, self.pipeline.size, self.share)
