"""The losses of supervised training, each with its validation scores."""

import re
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.data.tables.sheet import parse_number
from chvit.errors import InputError
from chvit.segmentation import confusion_counts, dice, dice_ce_loss, iou
from chvit.trained.inputs import IGNORE
from chvit.trained.tasks import Task


class Criterion(nn.Module):
    """Cross-entropy. `usual` [K] is the output of a model that knows only the training labels, and `weights` [K] are
    those of the classes. Every loss is a plain mean, so it does not depend on how a batch is shared out."""

    usual: Tensor
    weights: Tensor | None

    def __init__(self, task: Task, usual: Tensor, weights: Tensor | None = None, smoothing: float = 0.0) -> None:
        super().__init__()
        self.task, self.metric, self.smoothing = task, task.metric, smoothing
        self.register_buffer("usual", usual, persistent=False)
        self.register_buffer("weights", weights, persistent=False)

    def forward(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        loss = self._losses(logits.float(), targets, self.smoothing).mean()
        return {"loss": loss, "accuracy": (logits.argmax(1) == targets).float().mean()}

    def _losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return losses if self.weights is None else losses * self.weights[targets]

    def tally(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = self._losses(logits.float(), targets, 0.0).double()
        outputs = self.task.outputs(logits), self.usual.expand_as(logits)
        sums = torch.stack([torch.ones_like(losses), losses]).sum(1)
        return torch.cat([sums, *(self.task.tally(own, targets) for own in outputs)])

    def scores(self, tally: Tensor) -> dict[str, float]:
        """With "baseline": the `metric` of always answering `usual`."""
        own, usual = map(self.task.scores, tally[2:].view(2, -1))
        return {"loss": float(tally[1] / tally[0]), **own, "baseline": usual[self.metric]}


class EachClass(Criterion):
    """Binary cross-entropy. A class's weight multiplies the loss of the rows that have it."""

    def forward(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": self._losses(logits.float(), targets, self.smoothing).mean()}

    def _losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        softened = targets * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits, softened, reduction="none", pos_weight=self.weights).mean(1)


class SquaredError(EachClass):
    """In units of `spread`, the standard deviation of the training targets."""

    def __init__(self, task: Task, mean: float, spread: float) -> None:
        super().__init__(task, torch.tensor([mean]))
        self.spread = spread

    def _losses(self, logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
        return ((logits - targets) / self.spread).square()[:, 0]


class Overlap(Criterion):
    """Dice with cross-entropy, on masks."""

    def __init__(self, usual: Tensor, weights: Tensor | None) -> None:
        super().__init__(Task(), usual, weights)
        self.metric = "dice"

    def forward(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        return {"loss": dice_ce_loss(logits, targets, ignore_index=IGNORE, weight=self.weights)}

    def tally(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = self(logits, targets)["loss"].double()
        counts = confusion_counts(logits, targets, ignore_index=IGNORE)
        return torch.cat([len(logits) * torch.stack([torch.ones_like(loss), loss]), counts.flatten().double()])

    def scores(self, tally: Tensor) -> dict[str, float]:
        counts = tally[2:].view(len(self.usual), -1)
        usual = counts.sum(1, keepdim=True) * self.usual.cpu()
        scores = {"dice": dice(counts), "iou": iou(counts), "baseline": dice(usual)}
        return {"loss": float(tally[1] / tally[0])} | {name: float(own.nanmean()) for name, own in scores.items()}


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
