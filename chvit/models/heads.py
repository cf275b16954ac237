"""A segmentation head on a transformer's grid of patch tokens."""

import torch.nn.functional as F
from torch import Tensor, nn

_PIXEL_WIDTH = 16


class DenseHead(nn.Module):
    """A feature map [B, D, H / P, W / P] -> logits [B, K, H, W].

    Each token becomes a few features for each of its pixels. A 3 x 3 filter then joins them across the patches' edges.
    """

    def __init__(self, width: int, patch_size: int, classes: int) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.spread = nn.Linear(width, _PIXEL_WIDTH * patch_size**2)
        self.classify = nn.Conv2d(_PIXEL_WIDTH, classes, 3, padding=1)
        # All pixels of a patch start alike, so that a new head draws no pattern of its own.
        for parameter in self.spread.parameters():
            by_pixel = parameter.data.unflatten(0, (_PIXEL_WIDTH, -1))
            by_pixel.copy_(by_pixel[:, :1].clone())

    def forward(self, grid: Tensor) -> Tensor:
        pixels = F.pixel_shuffle(self.spread(grid.movedim(1, -1)).movedim(-1, 1), self.patch_size)
        return self.classify(F.gelu(pixels))
