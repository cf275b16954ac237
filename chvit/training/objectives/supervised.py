"""Cross-entropy on labels, and Dice with cross-entropy on masks."""

from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.augment import Augmentation, View
from chvit.data.batch import IGNORE, Batch, PlaneGroup
from chvit.models.layers.calls import ranks
from chvit.runs.schedules import Progress
from chvit.runs.trained import Layout, TrainedModel
from chvit.segmentation import confusion_counts, dice, dice_ce_loss, iou
from chvit.training.feed import Feed, count_tokens, drop_path_factors
from chvit.training.objectives.base import Objective


class Inputs(NamedTuple):
    planes: PlaneGroup
    view: View
    layout: Layout
    drop_path: Tensor | None
    targets: Tensor


class _Supervised(Objective):
    def __init__(self, model: TrainedModel, feed: Feed, augment: Augmentation, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.feed, self.augment, self.label_smoothing = model, feed, augment, label_smoothing
        self.untraceable = model.backbone.untraceable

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


class Classification(_Supervised):
    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        logits = self._logits(inputs)
        loss = F.cross_entropy(logits.float(), inputs.targets, label_smoothing=self.label_smoothing)
        return {"loss": loss, "accuracy": (logits.argmax(1) == inputs.targets).float().mean()}

    def tally(self, batch: Batch) -> Tensor:
        assert batch.targets is not None
        logits = self.model(self.model.images(batch), batch.keep).float()
        losses = F.cross_entropy(logits, batch.targets, reduction="none")
        return torch.stack([torch.ones_like(losses), losses, logits.argmax(1) == batch.targets]).double().sum(1)

    def scores(self, tally: Tensor) -> dict[str, float]:
        images, loss, hits = tally.tolist()
        return {"loss": loss / images, "accuracy": hits / images}


class Segmentation(_Supervised):
    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        return {"loss": dice_ce_loss(self._logits(inputs), inputs.view.of_masks(inputs.targets), ignore_index=IGNORE)}

    def tally(self, batch: Batch) -> Tensor:
        assert batch.targets is not None
        logits = self.model(self.model.images(batch), batch.keep)
        loss = dice_ce_loss(logits, batch.targets, ignore_index=IGNORE).double()
        counts = confusion_counts(logits, batch.targets, ignore_index=IGNORE)
        return torch.cat([len(batch) * torch.stack([torch.ones_like(loss), loss]), counts.flatten().double()])

    def scores(self, tally: Tensor) -> dict[str, float]:
        counts = tally[2:].view(len(self.model.class_names), -1)
        loss = float(tally[1] / tally[0])
        return {"loss": loss, "dice": float(dice(counts).nanmean()), "iou": float(iou(counts).nanmean())}
