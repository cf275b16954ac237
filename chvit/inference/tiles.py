"""Segmenting an image of any size, in overlapping tiles."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from chvit.data.batch import Batch
from chvit.data.windows import Window
from chvit.runs.trained import TrainedModel


def tile_starts(length: int, size: int, overlap: float) -> list[int]:
    """The last tile ends at the edge. An image shorter than a tile lies in its middle, as it did in training."""
    if length <= size:
        return [(length - size) // 2]
    return [*range(0, length - size, max(1, round(size * (1 - overlap)))), length - size]


def segment(
    model: TrainedModel,
    outputs: Callable[[Tensor, Tensor], Tensor],
    window: Window,
    whole: bool,
    overlap: float,
    batch_size: int,
) -> np.ndarray:
    """uint8 class ids of the whole image [H, W], or of the window alone. `outputs(images, keep)` runs the model.

    Probabilities are blended with weights that fall towards a tile's edge, where it has seen the least. Only one
    row of tiles is held at a time.
    """
    size, device = window.side, model.backbone.weight_device

    def probabilities(tiles: list[Window]) -> torch.Tensor:
        batch = Batch(tiles, len(model.channel_names)).to(device)
        return outputs(batch.images(model.table(device), size, model.statistics.per_image), batch.keep).softmax(1)

    if not whole:
        return probabilities([window])[0].argmax(0).byte().cpu().numpy()
    height, width = window.planes[0][1].shape
    tops, lefts = tile_starts(height, size, overlap), tile_starts(width, size, overlap)
    ramp = torch.minimum(torch.arange(1, size + 1), torch.arange(size, 0, -1)).to(device, torch.float32)
    weight = ramp[:, None] * ramp
    ids = np.empty((max(height, size), max(width, size)), np.uint8)
    strip = torch.zeros(len(model.class_names), size, ids.shape[1], device=device)
    for top, next_top in zip(tops, [*tops[1:], tops[-1] + size], strict=True):
        for start in range(0, len(lefts), batch_size):
            some = lefts[start : start + batch_size]
            tiles = probabilities([Window(window.planes, top, left, size) for left in some])
            for left, tile in zip(some, tiles, strict=True):
                strip[:, :, left - lefts[0] : left - lefts[0] + size] += tile * weight
        done = next_top - top  # no later tile reaches these lines
        ids[top - tops[0] : next_top - tops[0]] = strip[:, :done].argmax(0).byte().cpu().numpy()
        strip = torch.cat([strip[:, done:], torch.zeros_like(strip[:, :done])], 1)
    return ids[-tops[0] : height - tops[0], -lefts[0] : width - lefts[0]]
