"""What happens to channels on their way into a model: sampling, normalisation, and a place in a dense batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import Group
from chvit_kernels.patch_embed.op import RAW_DTYPES
from chvit_kernels.runtime import to_device


class Sampler(nn.Module):
    """A module with a mode of channel sampling, `hcs`, and the official switch for it, `enable_sample`."""

    hcs: str | None = None
    _last_hcs = "batch"

    @property
    def enable_sample(self) -> bool:
        return self.hcs is not None

    @enable_sample.setter
    def enable_sample(self, on: bool) -> None:
        self._last_hcs = self.hcs or self._last_hcs
        self.hcs = self._last_hcs if on else None

    @property
    def sampling(self) -> str | None:
        """The mode in force: none outside training."""
        return self.hcs if self.training else None


def drop_channels(keep: Tensor, rate: float) -> Tensor:
    """Drop each kept channel with probability `rate`. An image that would lose them all keeps one, at random."""
    scores = torch.rand(keep.shape, device=keep.device).masked_fill(~keep, -1)
    return keep & ((scores >= rate) | (scores == scores.amax(1, keepdim=True)))


class Normaliser(nn.Module):
    """A module that may hold a mean and a standard deviation per channel, for raw pixels."""

    def _set_statistics(self, mean: Sequence[float] | None, std: Sequence[float] | None, channels: int) -> None:
        self.statistics = _statistics(mean, std, channels)
        # Kept as the bits of float32, which `model.half()` would round if they were stored as floats.
        bits = None if self.statistics is None else torch.tensor(self.statistics, dtype=torch.float32).view(torch.int32)
        self.register_buffer("statistics_bits", bits, persistent=False)

    def normalisation(self, images: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and std per channel id, if the model has them."""
        if isinstance(self.statistics_bits, Tensor):
            mean, std = self.statistics_bits.view(torch.float32)
            return mean, std
        if images.dtype in RAW_DTYPES:
            raise InputError(
                f"x is {images.dtype}; it needs normalised floating-point pixels, "
                "or a model built with pixel_mean and pixel_std"
            )
        return None, None


@contextmanager
def without_statistics(model: nn.Module) -> Iterator[None]:
    """Meanwhile the model takes pixels that have been normalised already."""
    held = {part: part.statistics_bits for part in model.modules() if isinstance(part, Normaliser)}
    try:
        for part in held:
            part.register_buffer("statistics_bits", None, persistent=False)
        yield
    finally:
        for part, bits in held.items():
            part.register_buffer("statistics_bits", bits, persistent=False)  # type: ignore[arg-type]


def _statistics(mean: Sequence[float] | None, std: Sequence[float] | None, channels: int) -> list[list[float]] | None:
    if mean is None and std is None:
        return None
    values = []
    for name, given in ("pixel_mean", mean), ("pixel_std", std):
        row = None if given is None else torch.as_tensor(given, dtype=torch.float64, device="cpu")
        if (
            row is None
            or row.shape != (channels,)
            or not row.isfinite().all()
            or (name == "pixel_std" and row.min() <= 0)
        ):
            kind = "positive" if name == "pixel_std" else "finite"
            raise InputError(f"{name} is {given}; it needs {channels} {kind} numbers, one for each of in_chans")
        values.append(row.tolist())
    return values


class Placement(NamedTuple):
    """Planes [K, H, W] as a dense batch: channel c of image b is plane `source[b, c]`, if bool `keep[b, c]`."""

    source: Tensor
    keep: Tensor

    def to(self, device: torch.device) -> "Placement":
        return Placement(to_device(self.source, device), to_device(self.keep, device))

    def gather(self, planes: Tensor) -> Tensor:
        """[B, C, H, W]. An absent channel holds some other plane."""
        if planes.dtype == torch.uint16:  # PyTorch cannot index it on every device.
            return self.gather(planes.view(torch.int16)).view(torch.uint16)
        return planes.index_select(0, self.source.flatten()).unflatten(0, self.source.shape)


def place(group: Group, channels: int) -> tuple[Tensor, Tensor | None]:
    """The group as a dense batch [B, C, H, W], and bool [B, C] on the host of the channels in it; None for all."""
    if group.in_order:
        return group.pixels, None if group.whole else group.keep
    holds = group.keep[:, None] & (group.ids.cpu()[:, None] == torch.arange(channels, device="cpu")[:, None])
    source = (
        torch.arange(group.keep.numel(), device="cpu").view_as(group.keep) if group.source is None else group.source
    )
    placement = Placement(source.gather(1, holds.int().argmax(2)), holds.any(2))
    return placement.to(group.pixels.device).gather(group.pixels.flatten(0, 1)), placement.keep


def rescale(x: Tensor, keep: Tensor | None) -> Tensor:
    """For a filter over all channels: absent ones are zeroed, whatever they hold, and the rest scaled by C / m."""
    if keep is None:
        return x
    keep = to_device(keep, x.device) if keep.is_cpu else keep
    scale = keep.shape[1] / keep.sum(1).to(torch.promote_types(x.dtype, torch.float32))
    return torch.where(keep[..., None, None], x, 0) * scale.to(x.dtype)[:, None, None, None]
