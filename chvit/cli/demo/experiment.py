"""Train a small ChannelViT on the crops, and score it by the number of channels kept."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.cli.demo.scene import CHANNELS, CLASSES, CROP, Crops
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.step import adamw

STEPS = 2000
_BATCH, _RATE = 128, 5e-3


def build(hcs: str | None) -> ChannelVisionTransformer:
    """Two blocks, and one token per channel. Larger crops score worse on regions that training never saw."""
    model = ChannelVisionTransformer(
        CROP, CROP, CHANNELS, CLASSES, 48, depth=2, num_heads=3, mlp_ratio=2, qkv_bias=True, hcs=hcs
    )
    # The usual 0.02 suits long runs; in one this short, channels would hardly learn to differ.
    torch.nn.init.normal_(model.patch_embed.channel_embed, std=0.5)
    return model


def steps_for(hcs: str | None, steps: int) -> int:
    """As many steps as embed the planes of `steps` steps on all channels: HCS keeps (C + 1) / 2 of C on average."""
    return round(steps * 2 * CHANNELS / (CHANNELS + 1)) if hcs else steps


def train(model: Any, crops: Crops, steps: int, seed: int, on_step: Callable[[], None] = lambda: None) -> None:
    """AdamW with a warm-up and a cosine. Runs of one seed see the same batches."""
    optimizer, generator = adamw(model, _RATE, weight_decay=0.05), torch.Generator().manual_seed(seed)
    model.train()
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = _RATE * min(1, (step + 1) / (0.05 * steps)) * (1 + math.cos(math.pi * step / steps)) / 2
        images, labels = (own.to(model.weight_device) for own in _batch(crops, generator))
        optimizer.zero_grad()
        F.cross_entropy(model.head(model(images)), labels, label_smoothing=0.1).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        on_step()


def _batch(crops: Crops, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    picked = torch.randint(len(crops.labels), (_BATCH,), generator=generator)
    turn = int(torch.randint(8, (), generator=generator))
    images = crops.images[picked].rot90(turn % 4, (2, 3))
    return images.flip(3) if turn >= 4 else images, crops.labels[picked]


def subsets(images: int, kept: int) -> Tensor:
    """A random subset of `kept` channels for each image: the same ones for every model and seed."""
    scores = torch.rand(images, CHANNELS, generator=torch.Generator().manual_seed(kept))
    return scores.argsort(1).argsort(1) < kept


@torch.no_grad()
def accuracy_by_channels(model: ChannelVisionTransformer, crops: Crops) -> dict[str, float]:
    model.eval()
    accuracies = {}
    for kept in range(1, CHANNELS + 1):
        parts = zip(crops.images.split(256), subsets(len(crops.labels), kept).split(256), strict=True)
        logits = torch.cat([model.head(model(images.to(model.pos_embed.device), mask=mask)) for images, mask in parts])
        accuracies[str(kept)] = (logits.argmax(1).cpu() == crops.labels).double().mean().item()
    return accuracies
