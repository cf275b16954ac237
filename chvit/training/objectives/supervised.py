"""Learning from labels or masks, by one of the `criteria`."""

from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from chvit.data.augment import Augmentation, View
from chvit.data.batch import Batch, PlaneGroup
from chvit.models.layers.calls import ranks
from chvit.runs.schedules import Progress
from chvit.trained.model import Layout, TrainedModel
from chvit.training.feed import Feed, count_tokens, drop_path_factors, validation_logits
from chvit.training.objectives.base import Objective
from chvit.training.objectives.criteria import Criterion


class Inputs(NamedTuple):
    planes: PlaneGroup
    view: View
    layout: Layout
    drop_path: Tensor | None
    targets: Tensor


class Supervised(Objective):
    def __init__(self, model: TrainedModel, feed: Feed, augment: Augmentation, criterion: Criterion) -> None:
        super().__init__()
        self.model, self.feed, self.augment, self.criterion = model, feed, augment, criterion
        self.untraceable, self.metric = model.backbone.untraceable, criterion.metric

    def save(self, path: Path) -> None:
        self.model.save(path)

    def tokens(self, batch: Batch) -> int:
        return count_tokens(self.model, batch.keep, self.model.framing.img_size)

    def prepare(self, batch: Batch, progress: Progress) -> Inputs:
        assert batch.targets is not None
        model, augment, planes = self.model, self.augment, self.feed.planes(self.model, batch)
        moves = self.feed.route != "raw" and (augment.resamples or {augment.flips, augment.rotations} != {"none"})
        return Inputs(
            planes,
            augment.draw(batch.seeds, batch.keep.shape[1], batch.device, moves=moves),
            model.lay_out(batch.keep, ranks(batch.keep), model.framing.img_size, len(planes.pixels)),
            drop_path_factors(model.backbone, batch.seeds),
            batch.targets,
        )

    def _logits(self, inputs: Inputs) -> Tensor:
        model, (planes, view, layout, drop_path, _) = self.model, inputs
        if self.feed.route == "raw":
            mean, std = view.folded(model.table(planes.pixels.device), planes.slots)
            return model.run(planes.pixels, layout, drop_path=drop_path, statistics=(mean[None], std[None]))
        pixels = view.of_planes(self.feed.normalised(model, planes), planes.slots, model.framing.img_size)
        return model.run(pixels, layout, drop_path=drop_path)

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        targets = inputs.view.of_masks(inputs.targets) if self.model.segments else inputs.targets
        return self.criterion(self._logits(inputs), targets)

    def tally(self, batch: Batch) -> Tensor:
        assert batch.targets is not None
        return self.criterion.tally(validation_logits(self.model, batch), batch.targets)

    def scores(self, tally: Tensor) -> dict[str, float]:
        return self.criterion.scores(tally)
