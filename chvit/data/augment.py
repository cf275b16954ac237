"""Augmentation for any number of channels: drawn on the host, then one resampling and one gain per kept plane."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.batch import uniform
from chvit_kernels.runtime import to_device

FLIPS = ("both", "horizontal", "none")
ROTATIONS = ("quarter", "any", "none")


class View(NamedTuple):
    """One random view of each of B images.

    `theta` [B, 2, 3] says where in the input, on a scale of -1 to 1, each point of the output lies; None leaves the
    pixels in place. `gain` and `offset` are [B, C].
    """

    theta: Tensor | None
    gain: Tensor
    offset: Tensor

    def of_planes(self, planes: Tensor, slots: Tensor, size: int) -> Tensor:
        """[K, S, S] -> [K, size, size]. Plane k is channel `slots[k] % C` of image `slots[k] // C`."""
        if self.theta is not None:
            planes = _resample(planes, self.theta[slots // self.gain.shape[1]], size, "bilinear")
        gain, offset = (table.flatten()[slots, None, None] for table in (self.gain, self.offset))
        return torch.addcmul(offset, planes, gain)

    def of_masks(self, masks: Tensor) -> Tensor:
        """Class ids [B, S, S]."""
        return (masks if self.theta is None else _resample(masks.float(), self.theta, masks.shape[1], "nearest")).long()


def _resample(planes: Tensor, theta: Tensor, size: int, mode: str) -> Tensor:
    # Written out because affine_grid is a matrix product, which autocast and TF32 would round.
    at = (2 * torch.arange(size, device=planes.device) + 1) / size - 1
    across, down, shift = theta[:, None, None].unbind(-1)
    grid = across * at[:, None] + down * at[:, None, None] + shift
    return F.grid_sample(planes[:, None], grid, mode, "reflection", align_corners=False)[:, 0]


@dataclass(frozen=True)
class Augmentation:
    """A random crop of between `area[0]` and `area[1]` of the square, flipped and turned, alike in all channels.

    Each plane is then scaled by 1 ± `intensity` and moved by ± `intensity` standard deviations.
    """

    flips: str = "both"
    rotations: str = "quarter"
    area: tuple[float, float] = (0.7, 1.0)
    intensity: float = 0.1

    @property
    def moves(self) -> bool:
        return self.area[0] < 1 or {self.flips, self.rotations} != {"none"}

    def draw(self, seeds: np.ndarray, channels: int, device: torch.device, view: int = 0, moves: bool = True) -> View:
        """Each `view` of the same seeds is an independent draw. Without `moves`, it leaves the pixels in place."""
        draws = uniform(seeds, 1 + view, 6 + 2 * channels)
        changes = (2 * draws[:, 6:].reshape(len(seeds), 2, channels) - 1) * self.intensity
        theta = floats(self._transforms(draws[:, :6]), device) if moves else None
        return View(theta, floats(1 + changes[:, 0], device), floats(changes[:, 1], device))

    def _transforms(self, draws: np.ndarray) -> np.ndarray:
        flip_x, flip_y, turn, area, shift_x, shift_y = draws.T
        scale = np.sqrt(self.area[0] + area * (self.area[1] - self.area[0]))
        scale_x = scale * np.where((flip_x < 0.5) & (self.flips != "none"), -1, 1)
        scale_y = scale * np.where((flip_y < 0.5) & (self.flips == "both"), -1, 1)
        angle = 2 * math.pi * {"quarter": np.floor(4 * turn) / 4, "any": turn, "none": 0 * turn}[self.rotations]
        cos, sin = np.cos(angle), np.sin(angle)
        rows = [
            [cos * scale_x, -sin * scale_y, (2 * shift_x - 1) * (1 - scale)],
            [sin * scale_x, cos * scale_y, (2 * shift_y - 1) * (1 - scale)],
        ]
        return np.array(rows).transpose(2, 0, 1)


def floats(values: np.ndarray | float, device: torch.device) -> Tensor:
    """As float32, without waiting for the device."""
    return to_device(torch.from_numpy(np.array(values, np.float32, order="C")), device)
