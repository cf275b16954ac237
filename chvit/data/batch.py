"""A batch as it leaves the loader: raw planes, in their own number types, to be converted on the device."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.data.windows import Window

_ALIGNMENT = 64


class PlaneGroup(NamedTuple):
    """The planes of one size and number type."""

    pixels: Tensor  # [P, side, side]
    slots: Tensor  # [P]: image * C + channel
    nodata: Tensor  # [P], NaN for none
    boxes: Tensor  # [P, 4]: top, bottom, left, right of what lay on the image


class Drawn(NamedTuple):
    """bool [B, C] of the planes that sampling has drawn, and how many they are padded to."""

    keep: Tensor
    capacity: int


class _Slice(NamedTuple):
    """Where a tensor lies in a batch's bytes."""

    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    def of(self, memory: Tensor) -> Tensor:
        return memory[self.start : self.stop].view(self.dtype).view(self.shape).detach()


def fresh_memory(size: int) -> Tensor:
    return torch.from_numpy(np.empty(size, np.uint8))


def _mix(state: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def uniform(seeds: np.ndarray, stream: int, count: int) -> np.ndarray:
    """[B, count] in [0, 1). An image's numbers depend on its seed and the stream alone, not on its batch or rank."""
    counters = np.arange(count, dtype=np.uint64) + np.uint64(stream << 32)
    return (_mix(seeds[:, None] ^ _mix(counters)) >> np.uint64(11)) * 2.0**-53


class Batch:
    """`keep` is bool [B, C], the planes that are here; it stays on the host, where a model plans its layout.

    `targets` are class ids, [B] or [B, H, W], or values [B, K]; `seeds` give each image its random numbers;
    `share` is this batch's fraction of the images of its optimiser step. The planes lie in one block of bytes from
    `allocate`, so that they cross to another process, and to the device, in one piece.

    For a step of one form, planes of one kind are padded to `capacity`.
    """

    share = 1.0
    drawn: Drawn | None = None  # where it holds more planes than those
    table: Tensor | None = None  # [B * C, 4], where each image has the pixel statistics of its plate

    def __init__(
        self,
        windows: Sequence[Window],
        channels: int,
        targets: Tensor | None = None,
        seeds: np.ndarray | None = None,
        allocate: Callable[[int], Tensor] = fresh_memory,
        capacity: int = 0,
    ) -> None:
        self.targets, self.capacity = targets, capacity
        self.seeds = np.zeros(len(windows), np.uint64) if seeds is None else seeds
        alike = defaultdict(list)
        for image, window in enumerate(windows):
            top, left = max(-window.top, 0), max(-window.left, 0)
            for channel, plane, value in window.planes:
                pixels = window.inside(plane)
                box = top, top + pixels.shape[0], left, left + pixels.shape[1]
                alike[window.side, plane.dtype].append((image * channels + channel, pixels, box, value))
        self.keep = torch.zeros(len(windows), channels, dtype=torch.bool)
        self._layout: list[list[_Slice]] = []
        tables, end = [], 0
        for (side, dtype), members in alike.items():
            padding = [(0, None, (0, side, 0, side), None)] * (capacity - len(members) if len(alike) == 1 else 0)
            numbers, _, boxes, values = zip(*members, *padding, strict=True)
            slots, nodata = torch.tensor(numbers), torch.from_numpy(np.array(values, np.float32))  # None becomes NaN
            self.keep.view(-1)[slots[: len(members)]] = True
            tables.append((slots, nodata, torch.tensor(boxes)))
            self._layout.append([])
            for part in torch.from_numpy(np.empty((0, side, side), dtype)), *tables[-1]:
                self._layout[-1].append(place := _Slice(end, part.dtype, (len(slots), *part.shape[1:])))
                end = place.stop + -place.stop % _ALIGNMENT
        self._memory = self.origin = allocate(end)
        for group, members, parts in zip(self.groups, alike.values(), tables, strict=True):
            planes = group.pixels.numpy()
            planes[len(members) :] = 0
            for target, (_, pixels, (top, bottom, left, right), _) in zip(planes, members, strict=False):
                target[top:bottom, left:right] = pixels
            for view, part in zip(group[1:], parts, strict=True):
                view.copy_(part)

    def __len__(self) -> int:
        return len(self.keep)

    @property
    def device(self) -> torch.device:
        return self._memory.device

    @property
    def groups(self) -> list[PlaneGroup]:
        return [PlaneGroup._make(place.of(self._memory) for place in places) for places in self._layout]

    def _moved(self, move: Callable[[Tensor], Tensor]) -> "Batch":
        moved = copy.copy(self)
        moved._memory, moved.targets = move(self._memory), None if self.targets is None else move(self.targets)
        moved.table = None if self.table is None else move(self.table)
        return moved

    def clone(self) -> "Batch":
        return self._moved(Tensor.clone)

    def pin_memory(self) -> "Batch":
        return self._moved(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._moved(lambda tensor: tensor.to(device, non_blocking=True))

    def used_on(self, stream: torch.cuda.Stream) -> "Batch":
        """Keep the memory, which another stream filled, from being reused before `stream` is done with it."""
        for tensor in self._memory, self.targets, self.table:
            if tensor is not None:
                tensor.record_stream(stream)
        return self
