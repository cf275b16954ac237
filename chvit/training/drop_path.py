"""Drop-path drawn from each image's own seed, so that a step does not depend on how its batch is shared out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from chvit.data.augment import to_device
from chvit.data.batch import uniform
from chvit.models.layers.encoder import Block

_STREAM = 1 << 20  # clear of the streams of augmented views


@contextmanager
def seeded_drop_path(model: nn.Module, seeds: np.ndarray, sequence_of: Tensor) -> Iterator[None]:
    """Within this, image i, which is sequence `sequence_of[i]` of the packed batch, draws from `seeds[i]`."""
    blocks = [
        block for block in model.modules() if isinstance(block, Block) and block.training and block.drop_path_rate
    ]
    if blocks:
        rates = np.repeat([block.drop_path_rate for block in blocks], 2)
        by_image = to_device((uniform(seeds, _STREAM, len(rates)) >= rates) / (1 - rates), sequence_of.device)
        by_sequence = torch.empty_like(by_image).index_copy_(0, sequence_of.long(), by_image)
        for block, factors in zip(blocks, by_sequence.T.split(2), strict=True):
            vars(block)["draw_scales"] = partial(_scales, factors)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["draw_scales"]


def _scales(factors: Tensor, images: int, image_of_row: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    return factors.to(like.dtype).index_select(1, image_of_row).unbind()
