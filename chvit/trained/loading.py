"""`load`: from any kind of checkpoint to a model."""

import os
from typing import Any

from chvit.checkpoints.sources import read_model
from chvit.models.catalog import CLASSES
from chvit.trained.model import TrainedModel
from chvit.trained.probed import ProbedModel


def load(source: str | os.PathLike[str], **overrides: Any) -> Any:
    """Load a model, on the CPU and in eval mode. No code from the file is run.

    `source` is a file of `model.save`, a run folder, an official state dict or Lightning checkpoint, the name of
    released weights, or a pretrained ViT or DINOv2: its folder, or its name on the Hugging Face Hub, as
    "facebook/dinov2-small" or "hf:owner/name". A path that exists comes before any name. `overrides` replace keywords
    of the model, as in `load(path, hcs="balanced", drop_path_rate=0.1)`.
    """
    return read_model(source, overrides, {**CLASSES, "TrainedModel": TrainedModel, "ProbedModel": ProbedModel}).eval()
