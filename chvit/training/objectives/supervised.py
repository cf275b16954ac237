"""Learning from labels or masks."""

from typing import NamedTuple

from torch import Tensor

from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline, Prepared
from chvit.models.layers.calls import Selection
from chvit.runs.schedules import Progress
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.objectives.base import Objective, count_tokens, drop_path_factors
from chvit.training.objectives.criterion import Criterion
from chvit.training.objectives.patches import check_share, draw_patches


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
