"""Which of its patches each plane gives to a training step."""

import numpy as np
import torch
from torch import Tensor

from chvit.data.batch import uniform
from chvit.errors import InputError
from chvit.models.base import Backbone

_PATCH_STREAM = 1 << 21  # clear of the streams of augmented views and of drop-path


def patch_counts(backbone: Backbone, side: int, share: float) -> tuple[int, int]:
    """The patches of a plane of this side, and how many of them make the `share`."""
    patches = (side // (backbone.patch_size or side)) ** 2
    return patches, max(1, int(share * patches + 1e-9))


def check_share(backbone: Backbone, side: int, share: float) -> None:
    if share < 1 and backbone.reads != "tokens":
        raise InputError(f"--keep-patches needs a ChannelViT, and this is a {type(backbone).__name__}; leave it out")
    if share < 1 and patch_counts(backbone, side, share)[0] == 1:
        raise InputError("a channel has one patch, so --keep-patches can leave none out; lower --patch-size")


def draw_patches(backbone: Backbone, seeds: np.ndarray, keep: Tensor, planes: int, side: int, share: float) -> Tensor:
    """[planes, V], in rising order, for the planes of bool `keep` [B, C] and then for the padding.

    A plane's draw depends on its image's seed and its channel alone. Axial attention joins a patch across the
    channels, so there they all keep the same ones.
    """
    (image, channel), (patches, count) = keep.numpy().nonzero(), patch_counts(backbone, side, share)
    streams = channel.astype(np.uint64) * np.uint64(getattr(backbone, "attention", None) != "axial")
    scores = uniform(seeds[image] ^ (streams << np.uint64(40)), _PATCH_STREAM, patches)
    drawn = torch.arange(count).repeat(planes, 1)
    drawn[: len(image)] = torch.from_numpy(np.sort(scores.argsort(1)[:, :count], 1))
    return drawn
