"""From a CNN's four stages to the tokens of each patch, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chvit.errors import InputError

# How many cells of each stage lie along the side of a patch, from the finest stage to the coarsest.
SIDES = (8, 4, 2, 1)


def cut(stage: Tensor, side: int) -> Tensor:
    """[B, C, rows x side, columns x side] -> [B, rows x columns, side x side, C]. Patches and cells go row by row."""
    cells = stage.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3, 4).flatten(1, 2)


def paste(cells: Tensor, side: int, grid: Sequence[int]) -> Tensor:
    """The inverse of `cut`, for a grid of (rows, columns) patches."""
    cells = cells.unflatten(2, (side, side)).unflatten(1, grid)
    return cells.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)


def conv_bn_relu(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]


class ScaleTokenizer(nn.Module):
    """Four feature maps, finest first and each half the size of the one before -> tokens [B, N, S, D].

    The N cells of the last map are the patches. A patch's tokens are its scale token, then its 1, 4, 16 and 64 cells in
    the `scales` coarsest maps, so S is 6, 22 or 86. Each token reads the patch's own cells alone.
    """

    def __init__(self, channels: Sequence[int], dim: int, scales: int = 4) -> None:
        super().__init__()
        if scales not in (2, 3, 4):
            raise InputError(f"scales is {scales}; it needs to be 2, 3 or 4 (6, 22 or 86 tokens in a patch)")
        if len(channels) != len(SIDES):
            raise InputError(f"channels is {list(channels)}; it needs the widths of four stages, finest first")
        self.channels = tuple(channels)
        self.stages = tuple(range(3, 3 - scales, -1))  # in the order of the tokens
        self.counts = tuple(SIDES[stage] ** 2 for stage in self.stages)
        # A 1 x 1 convolution, applied to cells that are cut already.
        self.projections = nn.ModuleList(nn.Linear(channels[stage], dim) for stage in self.stages)

        widths = [min(width, dim) for width in channels[:3]]
        self.reductions = nn.ModuleList(
            nn.Sequential(*conv_bn_relu(inputs, width, 3, 2), nn.MaxPool2d(side // 2))
            for inputs, width, side in zip(channels, widths, SIDES, strict=False)
        )
        self.reductions.append(nn.Identity())
        self.fusion = nn.Sequential(*conv_bn_relu(sum(widths) + channels[3], dim), *conv_bn_relu(dim, dim))
        self.slot_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1 + sum(self.counts), dim), std=0.02))

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        self._check(maps)
        cells = [cut(stage, side) for stage, side in zip(maps, SIDES, strict=True)]
        # Each patch is convolved as an image of its own: over the whole map, a 3 x 3 filter would see its neighbours.
        reduced = [
            reduction(own.flatten(0, 1).unflatten(1, (side, side)).permute(0, 3, 1, 2))
            for reduction, own, side in zip(self.reductions, cells, SIDES, strict=True)
        ]
        scale_token = self.fusion(torch.cat(reduced, 1)).flatten(1).unflatten(0, (*cells[0].shape[:2], 1))
        projected = [project(cells[stage]) for project, stage in zip(self.projections, self.stages, strict=True)]
        return torch.cat([scale_token, *projected], 2) + self.slot_embed

    def to_maps(self, tokens: Tensor, grid: Sequence[int]) -> dict[int, Tensor]:
        """Tokens [B, N, S, D] back in their places: {index of the stage: [B, D, h, w]}. The scale token has none."""
        parts = tokens[:, :, 1:].split(self.counts, 2)
        return {stage: paste(part, SIDES[stage], grid) for stage, part in zip(self.stages, parts, strict=True)}

    def _check(self, maps: Sequence[Tensor]) -> None:
        shapes = [list(stage.shape) for stage in maps]
        if len(shapes) == len(SIDES) and len(shapes[-1]) == 4:
            batch, _, h, w = shapes[-1]
            if shapes == [[batch, c, side * h, side * w] for c, side in zip(self.channels, SIDES, strict=True)]:
                return
        needed = ", ".join(f"[B, {c}, {side}h, {side}w]" for c, side in zip(self.channels, SIDES, strict=True))
        raise InputError(f"the feature maps have shapes {shapes}; they need to be {needed}")
