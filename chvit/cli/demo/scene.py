"""Indian Pines as a small data set of multi-channel crops.

The scene and its 16 land-cover labels are the work of M. F. Baumgardner, L. L. Biehl and D. A. Landgrebe (Purdue
University Research Repository, 2015, doi:10.4231/R7RX991C, CC BY 3.0). It is read from the tensorly package.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.errors import require

CREDIT = "Indian Pines (AVIRIS): Baumgardner, Biehl and Landgrebe, Purdue University, doi:10.4231/R7RX991C, CC BY 3.0"
CHANNELS, CROP, CLASSES = 12, 3, 16
_REGION = 10


class Crops(NamedTuple):
    """Normalised images [n, 12, 3, 3], the label of the pixel at the centre of each, and that pixel's place [n, 2]."""

    images: Tensor
    labels: Tensor
    places: Tensor


def load() -> tuple[Crops, Crops]:
    """The training and the test crops. The split is by region and fixed, and no two crops across it share a pixel."""
    scene = require("tensorly.datasets", "demo").load_indian_pines()
    bands, labels = torch.tensor(scene.tensor).permute(2, 0, 1), torch.tensor(scene.ticks[0].astype("int64"))
    cube = torch.stack([group.mean(0) for group in bands.tensor_split(CHANNELS)]).float()

    rows, cols = torch.meshgrid(*(torch.arange(side) // _REGION for side in labels.shape), indexing="ij")
    test = (labels > 0) & ((rows + 2 * cols) % 5 == 0)
    near_test = F.max_pool2d(test[None].float(), 2 * CROP - 1, 1, CROP - 1)[0] > 0
    train = (labels > 0) & ~near_test
    seen = cube[:, train]
    cube = (cube - seen.mean(1)[:, None, None]) / seen.std(1)[:, None, None]

    before, after = CROP // 2, CROP - 1 - CROP // 2
    windows = F.pad(cube, (before, after) * 2, "replicate").unfold(1, CROP, 1).unfold(2, CROP, 1).permute(1, 2, 0, 3, 4)
    return Crops(windows[train], labels[train] - 1, train.nonzero()), Crops(
        windows[test], labels[test] - 1, test.nonzero()
    )
