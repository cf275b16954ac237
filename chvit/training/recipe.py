"""The defaults that depend on the data, on the model's width and on the run's length."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from chvit.data.dataset import ImageSet
from chvit.data.splits import TRAIN
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.models.base import Backbone
from chvit.models.layers.encoder import Encoder
from chvit.runs.schedules import default_batch_size, default_learning_rate
from chvit.trained.inputs import CELL_SIDE
from chvit.training.config import Config, PretrainConfig, RunConfig
from chvit.training.hardware import topology

PAPER_STD = 0.02
_SHORT, _LONG = 5_000, 20_000  # steps


def with_room_for_regions(config: Config, manifest: Manifest, images: ImageSet, size_multiple: int) -> Config:
    """On a small scene, the usual crop round any point would reach into every region that could be held out."""
    holds_out = config.val_fraction and not (manifest.has_splits or config.split_by_row or config.group)
    if not (holds_out and images.has_centres and images.scene) or config.crop_size or config.img_size:
        return config
    if max(images.scene) >= 4 * CELL_SIDE:
        return config
    side = max(images.scene) // 12
    multiple = max(size_multiple, config.patch_size or default_patch_size(side))
    return replace(config, img_size=max(1, side // multiple) * multiple)


def with_data_defaults(config: Config, images: ImageSet, size_multiple: int) -> Config:
    """`config` with its framing, the length of its epochs and the size of its batches."""
    rows = images.rows_of(TRAIN)
    sizes = images.sizes(rows)
    fit = config.fit or ("pad" if images.masks is None else "crop")
    img_size = config.img_size
    if img_size is None:
        natural = min(224, (config.crop_size or CELL_SIDE) if images.has_centres else usual_side(sizes, fit))
        multiple = max(size_multiple, config.patch_size or default_patch_size(natural))
        img_size = max(1, natural // multiple) * multiple
    if images.masks is not None and (fit != "crop" or config.crop_size not in (None, img_size)):
        raise InputError("segmentation works at the images' own scale; leave out --fit and --crop-size")
    repeats = config.repeats or 1
    if config.repeats is None and fit == "crop" and not images.has_centres:
        repeats = int(np.clip(np.median(sizes.prod(1)) // img_size**2, 1, 256))
    draws = len(rows) * repeats
    devices, nodes = topology(config)
    parts = devices * nodes * config.accumulate
    batch_size = min(config.batch_size or max(default_batch_size(draws, 32), parts), draws)
    if batch_size < parts:
        raise InputError(
            f"a batch of {batch_size} image(s) cannot be shared by {devices * nodes} process(es) in "
            f"{config.accumulate} part(s) each; raise --batch-size, or lower --devices or --accumulate"
        )
    config = config.with_defaults(fit=fit, img_size=img_size, repeats=repeats, batch_size=batch_size)
    return config.with_defaults(warmup_epochs=min(10, config.epochs / 10))


def usual_side(sizes: np.ndarray, fit: str) -> int:
    """Of the squares that images of these heights and widths [n, 2] give."""
    return int(np.median(sizes.max(1) if fit == "pad" else sizes.min(1)))


def default_patch_size(img_size: int) -> int:
    return 16 if img_size >= 128 else 8 if img_size >= 32 else 4


def with_recipe(config: Config, backbone: Backbone, rows: int, is_new: bool) -> Config:
    """`config` with its rate and its initial deviations. A backbone that `is_new` is scaled to those.

    A short run of a ChannelViT or a ViT from scratch gets values that learn fast, a long one gets the paper's, and one
    in between gets values in between. Any other run, and one of DINO, gets the paper's.
    """
    assert config.batch_size and config.repeats
    batch_size = min(config.batch_size, rows * config.repeats)
    steps = config.epochs * (rows * config.repeats // batch_size)
    shortness = min(1.0, max(0.0, math.log(_LONG / steps, _LONG / _SHORT)))
    papers = fast = {"lr": default_learning_rate(batch_size), "embedding_std": PAPER_STD, "weight_std": PAPER_STD}
    is_dino = isinstance(config, PretrainConfig) and config.method == "dino"
    if not is_dino and config.init is None and backbone.has_patch_tokens:
        width = backbone.num_features
        fast = {"lr": min(3e-3, 0.128 / width), "embedding_std": 0.5, "weight_std": 0.64 / math.sqrt(width)}
    blended = {name: own * max(1.0, fast[name] / own) ** shortness for name, own in papers.items()}
    config = config.with_defaults(**blended)
    if is_new and config.init is None and backbone.gives == "features":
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
