"""The workloads, their channel draws, and the operations that they cost, counted."""

from dataclasses import dataclass, replace

import torch
from lib.harness import ON_GPU
from torch import Tensor

from chvit import sample_channels


@dataclass(frozen=True)
class Workload:
    """ChannelViT-S on images [channels, side, side]. `batch` is per GPU; `cpu_batch` ends in time on two cores."""

    name: str
    channels: int
    side: int
    patch: int
    batch: int
    cpu_batch: int
    dim: int = 384
    depth: int = 12
    heads: int = 6
    is_toy: bool = False

    @property
    def patches(self) -> int:
        return (self.side // self.patch) ** 2

    def sized(self, toy: bool) -> "Workload":
        """This workload at a size for this machine."""
        if toy:
            small = replace(self, channels=min(self.channels, 4), side=2 * self.patch, batch=4)
            return replace(small, dim=32, depth=2, heads=2, is_toy=True)
        return self if ON_GPU else replace(self, batch=self.cpu_batch)

    def draw(self, mode: str | None, generator: torch.Generator | None = None) -> Tensor:
        return sample_channels(torch.ones(self.batch, self.channels, dtype=torch.bool), mode, generator)

    def forward_flops(self, counts: Tensor) -> float:
        """The matrix products of the plain model on images that keep `counts` channels. A step is three times this."""
        tokens = 1 + counts.double() * self.patches
        blocks = self.depth * (24 * self.dim**2 * tokens + 4 * self.dim * tokens**2)
        return float((blocks + 2 * self.dim * self.patch**2 * (tokens - 1)).sum())


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("jump16", 8, 224, 16, batch=64, cpu_batch=1),
        Workload("jump8", 8, 224, 8, batch=16, cpu_batch=1),
        Workload("so2sat", 18, 32, 8, batch=256, cpu_batch=4),
        Workload("camelyon", 3, 96, 8, batch=256, cpu_batch=2),
    )
}
