"""Batches as a pure function of the seed and the step.

Nothing is drawn from a running generator. So a resumed run sees what an unbroken one would, and a step holds the
same images, channels and augmentations however many processes and accumulation passes share it.
"""

import math
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from chvit.data.batch import Batch, Drawn, fresh_memory, uniform
from chvit.data.dataset import ImageSet
from chvit.data.windows import window_ids
from chvit.errors import InputError
from chvit.sampling import sample_channels
from chvit.trained.inputs import Framing

_PREFETCH = 2


class SharedRing:
    """A worker's batches take turns in a few blocks of shared memory.

    Faulting in fresh pages costs several times as much as the copy that fills them. A worker is at most `_PREFETCH`
    batches ahead of the one that is being copied out, so one more block than that is never overwritten too soon.
    """

    def __init__(self) -> None:
        self._blocks: deque[Tensor] = deque()

    def __call__(self, size: int) -> Tensor:
        block = self._blocks.popleft() if len(self._blocks) > _PREFETCH else None
        if block is None or len(block) < size:
            block = torch.empty(size + size // 8, dtype=torch.uint8).share_memory_()
        self._blocks.append(block)
        return block[:size]


@lru_cache(maxsize=1)
def _epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)


def deal(counts: np.ndarray, parts: int) -> list[np.ndarray]:
    """Share images out so that the parts' totals of `counts` agree; exactly, for a balanced draw and even parts."""
    order = np.argsort(counts, kind="stable")
    half = len(order) // (2 * parts) * parts
    light, heavy, rest = order[:half], order[::-1][:half], order[half : len(order) - half]
    return [np.sort(np.concatenate([light[p::parts], heavy[p::parts], rest[p::parts]])) for p in range(parts)]


def make_batch(
    images: ImageSet,
    rows: np.ndarray,
    framing: Framing,
    keep: np.ndarray | None = None,
    seeds: np.ndarray | None = None,
    allocate: Callable[[int], Tensor] = fresh_memory,
    corners: Sequence[tuple[int, int]] | None = None,
    capacity: int = 0,
) -> Batch:
    """The planes of `rows` that `keep` marks. Windows lie at `corners`, at random with seeds, or centred."""
    shifts: Sequence[Any] = [None] * len(rows) if seeds is None else uniform(seeds, 0, 2).tolist()
    keeps: Sequence[Any] = [None] * len(rows) if keep is None else keep.tolist()
    windows = [images.window(row, framing, k, shift) for row, k, shift in zip(rows, keeps, shifts, strict=True)]
    if corners is not None:
        windows = [w._replace(top=top, left=left) for w, (top, left) in zip(windows, corners, strict=True)]
    targets = None
    if images.masks is not None:
        masks = [window_ids(images.masks, images.mask(row), window) for row, window in zip(rows, windows, strict=True)]
        targets = torch.from_numpy(np.stack(masks))
    elif images.values is not None:
        targets = torch.from_numpy(images.values[rows]).float()
    elif images.labels is not None:
        targets = torch.from_numpy(images.labels[rows]).long()
    batch = Batch(windows, len(images.channels), targets, seeds, allocate, capacity)
    if images.tables is not None and images.plates is not None:
        batch.table = torch.from_numpy(images.tables[images.plates[rows]]).flatten(0, 1)
    return batch


@dataclass
class TrainingBatches:
    """Item `step * accumulate + i` is this rank's i-th part of that optimiser step.

    An epoch shows each of `rows` `repeats` times, less the few that would not fill a last batch. With `padded`, a
    part's planes are padded to `capacity`. With `reads_undrawn`, a batch also has the planes that sampling left out,
    and says which were `drawn`.
    """

    images: ImageSet
    rows: np.ndarray
    framing: Framing
    batch_size: int
    hcs: str | None = None
    seed: int = 0
    repeats: int = 1
    accumulate: int = 1
    rank: int = 0
    world_size: int = 1
    padded: bool = False
    max_channels: int | None = None
    reads_undrawn: bool = False
    allocate: Callable[[int], Tensor] = fresh_memory

    @property
    def steps_per_epoch(self) -> int:
        return len(self.rows) * self.repeats // self.batch_size

    @cached_property
    def _counts(self) -> tuple[float, float, int]:
        """The mean and standard deviation of the channels that a row has, and the most."""
        counts = self.images.available(self.rows).sum(1).clip(0, self.max_channels)
        return float(counts.mean()), float(counts.std()), int(counts.max())

    def capacity(self, images: int, planes: int, sampled: bool = True) -> int:
        """What a part of `images` images and `planes` planes is padded to: the same in all but very few steps.

        Where rows differ in their channels, it lies five standard deviations above the mean, since the worst case could
        be several times the work. A part that has more gets the worst case.
        """
        if not self.padded:
            return 0
        (mean, spread, most), parts = self._counts, self.world_size * self.accumulate
        if sampled := sampled and self.hcs is not None:
            mean, spread = (mean + 1) / 2, spread / 2
        elif self.hcs is not None and spread:  # Parts are dealt by their drawn planes, so these vary more.
            spread *= math.sqrt(parts)
        exact = not spread and (not sampled or self.batch_size % (2 * parts) == 0)
        usual = math.ceil(images * (mean + 5 * spread / math.sqrt(self.batch_size))) + (0 if exact else most)
        return usual if planes <= usual <= images * most else images * most

    def __getitem__(self, item: int) -> Batch:
        step, part = divmod(item, self.accumulate)
        epoch, offset = divmod(step, self.steps_per_epoch)
        order = _epoch_order(self.seed, epoch, len(self.rows) * self.repeats)
        rows = self.rows[order[offset * self.batch_size : (offset + 1) * self.batch_size] % len(self.rows)]
        rng = np.random.default_rng([self.seed, 3, step])
        seeds = rng.integers(2**64, size=len(rows), dtype=np.uint64)

        def sample(among: np.ndarray, mode: str | None) -> np.ndarray:
            if mode is None and self.max_channels is None:
                return among
            generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
            return sample_channels(torch.from_numpy(among), mode, generator, max_channels=self.max_channels).numpy()

        keep = sample(self.images.available(rows), None if self.reads_undrawn else self.hcs)
        drawn = sample(keep, self.hcs) if self.reads_undrawn else keep
        mine = deal(drawn.sum(1), self.world_size * self.accumulate)[part * self.world_size + self.rank]
        rows, keep, drawn, seeds = rows[mine], keep[mine], drawn[mine], seeds[mine]
        capacity = self.capacity(len(rows), int(keep.sum()), not self.reads_undrawn)
        batch = make_batch(self.images, rows, self.framing, keep, seeds, self.allocate, capacity=capacity)
        batch.share = len(mine) / self.batch_size
        if self.reads_undrawn:
            batch.drawn = Drawn(torch.from_numpy(drawn), self.capacity(len(rows), int(drawn.sum())))
        return batch


@dataclass
class EvaluationBatches:
    """`rows` in order, with all their channels. An image with a mask is cut into tiles, so that every pixel counts."""

    images: ImageSet
    rows: np.ndarray
    framing: Framing
    batch_size: int
    allocate: Callable[[int], Tensor] = fresh_memory

    @cached_property
    def _items(self) -> tuple[np.ndarray, list[tuple[int, int]] | None]:
        """The row of each item and, for tiles, its corner."""
        if self.images.masks is None or self.images.has_centres:
            return self.rows, None
        side = self.framing.img_size
        tiles = [
            [(top, left) for top in range(0, height, side) for left in range(0, width, side)]
            for height, width in self.images.sizes(self.rows).tolist()
        ]
        return self.rows.repeat([len(own) for own in tiles]), [corner for own in tiles for corner in own]

    def __len__(self) -> int:
        return math.ceil(len(self._items[0]) / self.batch_size)

    def __getitem__(self, item: int) -> Batch:
        (rows, corners), part = self._items, slice(item * self.batch_size, (item + 1) * self.batch_size)
        return make_batch(
            self.images, rows[part], self.framing, allocate=self.allocate, corners=corners and corners[part]
        )


@dataclass
class _InWorker:
    """A user's error crosses to the trainer as a value, since the DataLoader would put a traceback in its message."""

    batches: Any

    def __getitem__(self, item: int) -> Batch | InputError:
        try:
            return self.batches[item]
        except InputError as error:
            return error


def _outlast_sigterm(worker: int) -> None:
    """A cluster signals every process of a job. A worker goes on until the trainer has saved, and obeys only that."""
    if sys.platform != "linux":
        return
    trainer = os.getppid()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

    def wait() -> None:
        while signal.sigwaitinfo([signal.SIGTERM]).si_pid != trainer:
            pass
        os._exit(0)

    threading.Thread(target=wait, daemon=True).start()


def _received(loader: Any) -> Generator[Any, None, None]:
    try:
        yield from loader
    except (ConnectionError, EOFError, FileNotFoundError):
        time.sleep(2)  # A worker died while handing a batch over; torch says so as soon as it has exited.
        raise


def load(batches: Any, items: Sequence[int], workers: int, device: torch.device) -> Generator[Batch, None, None]:
    """`batches[i]` for each of `items`, on the device, made ahead by `workers` processes."""
    source: Any = _InWorker(replace(batches, allocate=SharedRing())) if workers else batches
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=items,
        num_workers=workers,
        prefetch_factor=_PREFETCH if workers else None,
        pin_memory=device.type == "cuda",
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,  # inherits the maps
        worker_init_fn=_outlast_sigterm,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    mapped: deque[Tensor] = deque(maxlen=workers * (_PREFETCH + 1))
    copying = torch.cuda.Stream(device) if device.type == "cuda" else None
    for batch in _received(loader) if workers else loader:
        if isinstance(batch, InputError):
            raise batch
        mapped.append(batch.origin)  # a block that is still referenced here need not be mapped again
        if copying is None:
            yield batch.clone() if workers else batch
            continue
        with torch.cuda.stream(copying):  # beside the step that is still running
            batch = batch.to(device)
        torch.cuda.current_stream(device).wait_stream(copying)
        yield batch.used_on(torch.cuda.current_stream(device))
