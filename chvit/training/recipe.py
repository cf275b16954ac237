"""The defaults that depend on the model's width and on the run's length. docs/recipe.md has the measurements."""

import math
from dataclasses import replace
from typing import TypeVar

import torch
from torch import nn

from chvit.models.base import Backbone
from chvit.models.layers.encoder import Encoder
from chvit.options import warn_unused
from chvit.runs.schedules import default_learning_rate
from chvit.training.config import RunConfig

Config = TypeVar("Config", bound=RunConfig)

PAPER_STD = 0.02
_SHORT, _LONG = 5_000, 20_000  # steps


def with_recipe(config: Config, backbone: Backbone, rows: int, is_new: bool, tuned: bool = True) -> Config:
    """`config` with its rate and its initial deviations. A backbone that `is_new` is scaled to those.

    A short run of a ChannelViT or a ViT from scratch gets values that learn fast, a long one gets the paper's, and one
    in between gets values in between. Any other run, and one that is not `tuned`, gets the paper's.
    """
    assert config.batch_size and config.repeats
    batch_size = min(config.batch_size, rows * config.repeats)
    steps = config.epochs * (rows * config.repeats // batch_size)
    shortness = min(1.0, max(0.0, math.log(_LONG / steps, _LONG / _SHORT)))
    papers = fast = {"lr": default_learning_rate(batch_size), "embedding_std": PAPER_STD, "weight_std": PAPER_STD}
    if tuned and config.init is None and backbone.has_patch_tokens:
        width = backbone.num_features
        fast = {"lr": min(3e-3, 0.128 / width), "embedding_std": 0.5, "weight_std": 0.64 / math.sqrt(width)}
    unset = [name for name in papers if getattr(config, name) is None]
    chosen = {name: papers[name] * max(1.0, fast[name] / papers[name]) ** shortness for name in unset}
    if config.init is not None or backbone.gives != "features":
        given = [name for name in ("embedding_std", "weight_std") if getattr(config, name) != PAPER_STD]
        warn_unused(config, True, "this is no new transformer", *given)
        is_new = False
    config = replace(config, **chosen)  # type: ignore[arg-type]
    if is_new:
        _scale(backbone, config)
    return config


@torch.no_grad()
def _scale(backbone: Backbone, config: RunConfig) -> None:
    assert config.embedding_std is not None and config.weight_std is not None
    for name, parameter in backbone.named_parameters():
        if {"pos_embed", "channel_embed"} & set(name.split(".")):
            parameter.mul_(config.embedding_std / PAPER_STD)
    for encoder in (module for module in backbone.modules() if isinstance(module, Encoder)):
        for layer in (module for module in encoder.modules() if isinstance(module, nn.Linear)):
            layer.weight.mul_(config.weight_std / PAPER_STD)
