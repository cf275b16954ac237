"""The loss and the scores of semantic segmentation.

Logits are [B, K, H, W] and targets are class ids [B, H, W]. To score a data set, add up the `confusion_counts` of its
batches and hand the total to `dice` or `iou`: a mean of per-batch scores would depend on the batch size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

__all__ = ["confusion_counts", "dice", "dice_ce_loss", "iou"]


def dice_ce_loss(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, dice_weight: float = 0.5, weight: Tensor | None = None
) -> Tensor:
    """`dice_weight` x (1 - soft Dice) + (1 - `dice_weight`) x cross-entropy, in float32 at least.

    Soft Dice is taken per class over the whole batch, then averaged over the classes. Pixels whose target is
    `ignore_index` count in neither term; a batch with no other pixel has a loss of 0. `weight` [K] multiplies the
    cross-entropy of each class's pixels.
    """
    if not 0 <= dice_weight <= 1:
        raise ValueError(f"dice_weight is the Dice term's share of the loss, from 0 to 1; got {dice_weight}.")
    target = _class_ids(logits, target, ignore_index)
    log_p = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    counted = target != ignore_index
    cross_entropy = F.nll_loss(log_p, target, weight, ignore_index=ignore_index, reduction="none").sum()
    cross_entropy = cross_entropy / counted.sum().clamp(min=1)

    classes = torch.arange(logits.shape[1], device=logits.device)
    truth = (target[:, None] == classes[:, None, None]) & counted[:, None]
    p = log_p.exp() * counted[:, None]
    pixels = (0, 2, 3)
    # One pixel of smoothing gives a class that is absent, and predicted absent, a score of 1 instead of 0 / 0.
    soft_dice = (2 * (p * truth).sum(pixels) + 1) / (p.sum(pixels) + truth.sum(pixels) + 1)
    return dice_weight * (1 - soft_dice.mean()) + (1 - dice_weight) * cross_entropy


def confusion_counts(logits: Tensor, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    """int64 [K, K]: entry (i, j) counts the pixels of class i whose largest logit is j. Sum it over batches."""
    target = _class_ids(logits, target, ignore_index)
    classes = logits.shape[1]
    cell = torch.where(target == ignore_index, classes**2, target * classes + logits.argmax(1))
    return torch.bincount(cell.flatten(), minlength=classes**2 + 1)[:-1].view(classes, classes)


def dice(counts: Tensor) -> Tensor:
    """Dice of each class, [K], from `confusion_counts`. NaN for a class that is neither present nor predicted."""
    hits, sizes = _hits_and_sizes(counts)
    return 2 * hits / sizes


def iou(counts: Tensor) -> Tensor:
    """Intersection over union of each class, [K], from `confusion_counts`. NaN where `dice` is."""
    hits, sizes = _hits_and_sizes(counts)
    return hits / (sizes - hits)


def _hits_and_sizes(counts: Tensor) -> tuple[Tensor, Tensor]:
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1]:
        raise ValueError(f"Expected the [K, K] result of confusion_counts(logits, target); got {list(counts.shape)}.")
    return counts.diagonal(), counts.sum(0) + counts.sum(1)


def _class_ids(logits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """`target` as int64, once it is known to fit `logits`."""
    if logits.ndim != 4 or target.shape != (logits.shape[0], *logits.shape[2:]):
        raise ValueError(
            f"Expected logits [B, K, H, W] and a target [B, H, W]; got {list(logits.shape)} and {list(target.shape)}."
        )
    classes = logits.shape[1]
    if classes < 2:
        raise ValueError("The logits need a channel for the background too: use num_classes=2 for a binary mask.")
    if target.is_floating_point():
        raise TypeError(f"The target must hold integer class ids, not {target.dtype}: pass target.long().")
    target = target.long()
    # On a GPU this check would make every step wait for the device.
    if target.device.type == "cpu" and not torch.compiler.is_compiling():
        stray = target[((target < 0) | (target >= classes)) & (target != ignore_index)]
        if stray.numel():
            raise ValueError(
                f"The target holds {int(stray[0])}, but the logits have classes 0 to {classes - 1}. "
                f"Map the mask's values to class ids, or pass ignore_index={int(stray[0])} to leave those pixels out."
            )
    return target
