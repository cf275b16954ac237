"""Training: one step (`step.Step`), one run loop (`loop.fit`), and the objectives that plug into them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chvit.training.pretraining import pretrain
    from chvit.training.supervised import train

__all__ = ["pretrain", "train"]


def __getattr__(name: str) -> Any:
    """The commands need the `train` extra and the step does not, so they are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'supervised' if name == 'train' else 'pretraining'}"), name)
