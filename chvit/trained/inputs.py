"""How a run's model takes its input: the normalisation of pixels, the square of an image, and the classes of a mask."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError

IGNORE = -100  # the target of a pixel or an image that does not count
NO_LABEL = np.iinfo(np.int32).min  # in a mask, where its file has no data
CELL_SIDE = 96  # of a crop round a centre, where nothing else says
FIGURES = ("mean", "std", "low", "high")  # the columns of `PixelStatistics.table`
_FLAT = 1e-4  # of the channel's spread; below it a plane's own spread is rounding error
_NARROWEST = 8  # an image's length over its breadth, where it is padded
_COUNTED_AT_ONCE = 1 << 24  # pixels


@dataclass(frozen=True)
class PixelStatistics:
    """A pixel of channel c becomes (clip(x, low[c], high[c]) - mean[c]) / std[c].

    With `per_image`, each plane is then standardised by its own mean and standard deviation.
    """

    mean: Sequence[float]
    std: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    per_image: bool = False

    def table(self) -> Tensor:
        """float32 [C, 4]: mean, std, low, high."""
        unbounded = [math.inf] * len(self.mean)
        return torch.tensor([self.mean, self.std, self.low or [-x for x in unbounded], self.high or unbounded]).T

    def by_channel(self, names: Sequence[str]) -> dict[str, dict[str, float]]:
        """As a file holds them."""
        return {n: {key: own[i] for key in FIGURES if (own := getattr(self, key))} for i, n in enumerate(names)}


def normalize(planes: Tensor, table: Tensor, per_image: bool = False) -> Tensor:
    """Float planes [..., H, W], by their rows [..., 4] of `PixelStatistics.table`. NaN, for no data, becomes 0."""
    mean, std, low, high = table[..., None, None].unbind(-3)
    planes = planes.clamp(low, high).sub_(mean).div_(std)
    if per_image:
        planes = planes - planes.nanmean((-2, -1), keepdim=True)
        planes = planes / planes.square().nanmean((-2, -1), keepdim=True).sqrt().clamp(min=_FLAT)
    return planes.nan_to_num_(0.0)


@dataclass(frozen=True)
class Framing:
    """How images become squares of `img_size`.

    A row with a centre gives the `crop_size` square round it. Otherwise `fit` decides: "pad" takes the smallest
    square that holds all of the image, "resize" the largest inside it, and "crop" one of `img_size`.
    """

    img_size: int
    fit: str = "resize"
    crop_size: int | None = None

    @property
    def crop(self) -> int:
        """The side of a crop or a tile, in the file's pixels."""
        return self.crop_size or self.img_size

    def side_for(self, height: int, width: int) -> int:
        return {"pad": max(height, width), "resize": min(height, width)}.get(self.fit, self.img_size)

    def place(
        self, height: int, width: int, centre: tuple[float, float] | None, shift: tuple[float, float] | None = None
    ) -> tuple[int, int, int]:
        """Top, left and side. `shift`, in [0, 1) on each axis, moves the square from the middle of the image."""
        if centre is not None:
            side = self.crop
            return math.floor(centre[1] + 0.5) - side // 2, math.floor(centre[0] + 0.5) - side // 2, side
        side = self.side_for(height, width)
        if self.fit == "pad" and side > max(_NARROWEST * min(height, width), 2 * self.img_size):
            raise InputError(
                f"an image of {width} x {height} pixels would be mostly padding in a square; pass --fit crop, or "
                "--fit tiles outside training"
            )
        top, left = (
            slack // 2 if shift is None or slack <= 0 else int(shift[axis] * (slack + 1))
            for axis, slack in enumerate((height - side, width - side))
        )
        return top, left, side


@dataclass(frozen=True)
class MaskCoding:
    """Class i is the mask value `values[i]`. With `binary`, every value but 0 and `ignore` counts as 1."""

    values: Sequence[int] = ()
    binary: bool = False
    ignore: int | None = None

    def counts(self, mask: np.ndarray) -> Counter[int]:
        """The values that count in a mask, and their pixels."""
        found: Counter[int] = Counter()
        lines = max(1, _COUNTED_AT_ONCE // mask.shape[1])
        for top in range(0, mask.shape[0], lines):
            values, pixels = np.unique(mask[top : top + lines, :], return_counts=True)
            for value, count in zip(values.tolist(), pixels.tolist(), strict=True):
                if value in (self.ignore, NO_LABEL):
                    continue
                if value < 0:
                    raise InputError(
                        f"the mask has the value {value}; if it marks pixels without a label, "
                        f"pass --ignore-value {value}"
                    )
                found[min(value, 1) if self.binary else value] += count
        return found

    def class_ids(self, mask: np.ndarray) -> np.ndarray:
        """int16 ids of the same shape, IGNORE where the mask is `ignore` or has no data."""
        ignored = np.isin(mask, [NO_LABEL, NO_LABEL if self.ignore is None else self.ignore])
        mask, values = np.minimum(mask, 1) if self.binary else mask, np.asarray(self.values)
        ids = np.searchsorted(values, mask).clip(max=len(values) - 1).astype(np.int16)
        if (unknown := (values[ids] != mask) & ~ignored).any():
            raise InputError(
                f"the mask has the value {mask[unknown][0]}, and the model's classes are "
                f"{', '.join(map(str, self.values))}; correct the mask"
            )
        return np.where(ignored, np.int16(IGNORE), ids)
