"""Schedules, as functions of how far a run has come."""

import math
from typing import NamedTuple


class Progress(NamedTuple):
    """`step` optimiser steps are done."""

    step: int
    steps_per_epoch: int
    epochs: int

    @property
    def total(self) -> int:
        return self.steps_per_epoch * self.epochs

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch

    @property
    def fraction(self) -> float:
        """0 at the first step and 1 at the last."""
        return self.step / max(1, self.total - 1)


def cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * fraction)) / 2


def learning_rate(progress: Progress, peak: float, final: float, warmup_epochs: float) -> float:
    """A line up to `peak`, then a cosine down to `final`."""
    warmup = round(warmup_epochs * progress.steps_per_epoch)
    if progress.step < warmup:
        return peak * (progress.step + 1) / warmup
    return cosine(peak, min(final, peak), (progress.step - warmup) / max(1, progress.total - 1 - warmup))


def default_batch_size(images: int, steps: int = 16) -> int:
    """256, or the largest power of two that leaves `steps` in an epoch; at least 16, if there are that many."""
    return min(images, max(16, min(256, 2 ** int(math.log2(max(1, images // steps))))))


def default_learning_rate(batch_size: int) -> float:
    """5e-4 x batch / 256. Below 256 the square root: the linear rule leaves a small batch too slow to learn."""
    return 5e-4 * max(batch_size / 256, math.sqrt(batch_size / 256))
