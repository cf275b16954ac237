"""Hierarchical channel sampling (HCS), as pure functions on masks."""

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError
from chvit_kernels.runtime import is_traced

MODES = ("batch", "sample", "balanced")


def check_mode(mode: object, name: str = "hcs") -> None:
    if mode is not None and mode not in MODES:
        raise InputError(f"{name} is {mode!r}; it needs 'batch', 'sample', 'balanced' or None")


def sample_channels(
    available: Tensor, mode: str | None, generator: torch.Generator | None = None, *, max_channels: int | None = None
) -> Tensor:
    """Draw the channels that each image keeps: bool [B, C] -> bool [B, C].

    In every mode an image with c channels keeps m of them, m uniform on 1..c, as a uniform subset. `"batch"` shares
    one draw among images with the same channels, `"sample"` draws for each image, and `"balanced"` stratifies the
    counts so that their total is the same at every step. None keeps all. The draw is made on the host, from `generator`
    or else from PyTorch's global CPU generator.

    With `max_channels`, m goes no higher than that, and None keeps a uniform subset of that size.
    """
    check_mode(mode, "mode")
    if not isinstance(available, Tensor) or available.dtype != torch.bool or available.dim() != 2:
        got = (
            f"{available.dtype} {list(available.shape)}" if isinstance(available, Tensor) else type(available).__name__
        )
        raise InputError(f"available is {got}; it needs a bool tensor [B, C]")
    if max_channels is not None and (not isinstance(max_channels, int) or max_channels < 1):
        raise InputError(f"max_channels is {max_channels!r}; it needs a whole number of 1 or more, or None")
    if mode is None and max_channels is None:
        return available.clone()
    if generator is None and is_traced():
        return _sample_op(available, mode, max_channels)
    return _sample(available, mode, generator, max_channels)


def drop_channels(keep: Tensor, rate: float) -> Tensor:
    """Drop each kept channel with probability `rate`. An image that would lose them all keeps one, at random."""
    scores = torch.rand(keep.shape, device=keep.device).masked_fill(~keep, -1)
    return keep & ((scores >= rate) | (scores == scores.amax(1, keepdim=True)))


def balanced_capacity(images: int, channels: int, complete: bool) -> int:
    """The most planes that a balanced draw keeps. With every channel available it is exact, but for an odd image."""
    if complete and (images % 2 == 0 or (channels % 2 == 1 and images >= channels)):
        return images * (channels + 1) // 2
    return (images - 1) * (channels + 1) // 2 + channels if images else 0


@torch.library.custom_op(
    "chvit::sample_channels", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe)
)
def _sample_op(available: Tensor, mode: str | None, most: int | None = None) -> Tensor:
    return _sample(available, mode, None, most)


@_sample_op.register_fake
def _(available: Tensor, mode: str | None, most: int | None = None) -> Tensor:
    return available.new_empty(available.shape)


def _sample(available: Tensor, mode: str | None, generator: torch.Generator | None, most: int | None) -> Tensor:
    seed = torch.randint(2**62, (), generator=generator, device="cpu" if generator is None else generator.device)
    rng, among = np.random.default_rng(int(seed)), available.cpu().numpy()
    has = among.sum(1).clip(0, most)
    if not has.all():
        raise InputError(f"image {has.argmin()} has no channel; each image needs at least one")
    draws = 1 if mode == "batch" else len(among)
    counts = has
    if mode is not None:
        counts = _balanced_counts(has, rng) if mode == "balanced" else (rng.random(draws) * has).astype(int) + 1
    scores = np.where(among, rng.random((draws, among.shape[1])), np.inf)
    return torch.from_numpy(np.ascontiguousarray(scores.argsort(1).argsort(1) < counts[:, None])).to(available.device)


def _balanced_counts(has: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    counts = np.zeros_like(has)
    left_over: list[int] = []
    for channels in np.unique(has):
        members = rng.permutation(np.flatnonzero(has == channels))
        strata = len(members) // channels
        if (len(members) - strata * channels) % 2 and channels % 2 and strata:
            strata -= 1
        halves = rng.integers(1, channels + 1, (len(members) - strata * channels) // 2)
        dealt = np.concatenate([np.tile(np.arange(1, channels + 1), strata), halves, channels + 1 - halves])
        counts[members[: len(dealt)]] = dealt
        left_over.extend(members[len(dealt) :])
    # Odd images of different groups pair up too, on mirrored draws, so that at most one strains the capacity.
    for first in range(0, len(left_over), 2):
        pair = left_over[first : first + 2]
        slots = has[pair].prod()
        slot = rng.integers(slots)
        counts[pair] = np.array([slot, slots - 1 - slot])[: len(pair)] * has[pair] // slots + 1
    return counts
