"""Training: one run loop (`loop.fit`), and the objectives that plug into it."""

from chvit.training.pretraining import pretrain
from chvit.training.supervised import train

__all__ = ["pretrain", "train"]
