"""What a model learns: one class, several classes, a number or a mask. Each has its loss, outputs and scores.

A tally is a float64 vector that adds up over batches and processes.
"""

import math
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.segmentation import confusion_counts, dice, dice_ce_loss, iou
from chvit.trained.inputs import IGNORE


class Task:
    """Classification. Targets are class ids [B]."""

    name: ClassVar[str] = "classify"
    metric: ClassVar[str] = "accuracy"  # the score that models are compared by; higher is better

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        """That of each image, [B]. `weights` [K] are those of the classes."""
        losses = F.cross_entropy(logits.float(), targets, reduction="none", label_smoothing=smoothing)
        return losses if weights is None else losses * weights[targets]

    def outputs(self, logits: Tensor) -> Tensor:
        """[B, K] as users get them."""
        return logits.float().softmax(1)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        hits = outputs.argmax(1) == targets
        return torch.stack([torch.ones_like(hits), hits]).double().sum(1)

    def scores(self, tally: Tensor) -> dict[str, float]:
        return {"accuracy": float(tally[1] / tally[0])}


class Multilabel(Task):
    """Targets are 0 or 1 for each class, [B, K]. A class is predicted from a probability of one half up."""

    name, metric = "multilabel", "f1"

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        """A class's weight multiplies the loss of the rows that have it."""
        soft = targets * (1 - smoothing) + smoothing / 2
        return F.binary_cross_entropy_with_logits(logits.float(), soft, reduction="none", pos_weight=weights).mean(1)

    def outputs(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid()

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted, true = outputs >= 0.5, targets > 0
        return torch.cat([predicted & true, predicted, true], 1).double().sum(0)

    def scores(self, tally: Tensor) -> dict[str, float]:
        hits, predicted, true = tally.view(3, -1).sum(1)
        micro = 2 * hits / (predicted + true)
        return {"f1": float(self.by_class(tally).nanmean().nan_to_num()), "micro_f1": float(micro.nan_to_num())}

    def by_class(self, tally: Tensor) -> Tensor:
        """F1. NaN for a class that is neither present nor predicted."""
        hits, predicted, true = tally.view(3, -1)
        return 2 * hits / (predicted + true)


class Regression(Task):
    """Targets are numbers [B, 1]; those of training had the mean `centre` and the standard deviation `spread`.

    The loss is in units of `spread`. Sums are taken round `centre`, so that a large offset loses no digits.
    """

    name, metric = "regress", "r2"

    def __init__(self, centre: float, spread: float) -> None:
        self.centre, self.spread = centre, spread

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        return ((logits.float() - targets) / self.spread).square()[:, 0]

    def outputs(self, logits: Tensor) -> Tensor:
        return logits.float()

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        errors, true = outputs.double() - targets.double(), targets.double() - self.centre
        return torch.cat([torch.ones_like(true), errors.abs(), errors**2, true, true**2], 1).sum(0)

    def scores(self, tally: Tensor) -> dict[str, float]:
        count, absolute, squared, total, total_squared = tally.tolist()
        spread = total_squared - total**2 / count
        r2 = 1 - squared / spread if spread > 1e-12 * total_squared else 0.0
        return {"r2": r2, "rmse": math.sqrt(squared / count), "mae": absolute / count}


class Segmentation(Task):
    """Targets are class ids [B, H, W], with `IGNORE` where a pixel does not count."""

    name, metric = "segment", "dice"

    def losses(self, logits: Tensor, targets: Tensor, weights: Tensor | None, smoothing: float) -> Tensor:
        """Dice is taken over the batch, so each image gets the same."""
        return dice_ce_loss(logits, targets, ignore_index=IGNORE, weight=weights).expand(logits.shape[0])

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return confusion_counts(outputs, targets, ignore_index=IGNORE).flatten().double()

    def scores(self, tally: Tensor) -> dict[str, float]:
        counts = tally.view(math.isqrt(len(tally)), -1)
        return {"dice": float(dice(counts).nanmean()), "iou": float(iou(counts).nanmean())}


def average_precision(scores: Tensor, truth: Tensor) -> float | None:
    """Of one class: the mean, over its rows, of the precision among the rows that score as high. None without any."""
    if not truth.any():
        return None
    everyone, positives = scores.sort().values, scores[truth].sort().values
    above = [len(own) - torch.searchsorted(own, positives) for own in (positives, everyone)]
    return float((above[0].double() / above[1]).mean())
