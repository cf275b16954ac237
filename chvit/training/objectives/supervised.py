"""Learning from labels or masks."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline, Prepared
from chvit.models.layers.calls import Selection
from chvit.runs.schedules import Progress
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.objectives.base import Objective, count_tokens, drop_path_factors
from chvit.training.objectives.criterion import Criterion


class Inputs(NamedTuple):
    batch: Prepared
    plan: RunPlan
    drop_path: Tensor | None


class Supervised(Objective):
    def __init__(self, model: TrainedModel, pipeline: Pipeline, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.pipeline, self.criterion = model, pipeline, criterion
        self.untraceable, self.metric = model.backbone.untraceable, model.task.metric

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Inputs:
        prepared = self.pipeline.prepare(batch, self.training)
        plan = self.model.plan(Selection.stacked(batch.keep, self.pipeline.size, len(prepared.planes.pixels)))
        return Inputs(prepared, plan, drop_path_factors(self.model.backbone, batch.seeds))

    def logits_and_targets(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        pixels, targets, statistics = self.pipeline(inputs.batch)
        assert targets is not None
        return self.model(pixels, plan=inputs.plan, drop_path=inputs.drop_path, statistics=statistics), targets

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return self.criterion(*self.logits_and_targets(inputs))

    def tally(self, batch: Batch) -> Tensor:
        return self.criterion.tally(*self.logits_and_targets(self.prepare(batch)))

    def scores(self, tally: Tensor) -> dict[str, float]:
        return self.criterion.scores(tally)

    def tokens(self, batch: Batch) -> int:
        return count_tokens(self.model.backbone, batch.keep, self.pipeline.size)

    def save(self, path: Path) -> None:
        self.model.save(path)
