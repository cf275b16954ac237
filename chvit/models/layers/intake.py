"""What happens to channels on their way into a model: sampling, normalisation, and a place in a dense batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import Selection
from chvit_kernels.patch_embed.op import RAW_DTYPES
from chvit_kernels.runtime import remembered, to_device

Statistics = tuple[tuple[float, ...], ...]  # the means, then the standard deviations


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


class Normaliser(nn.Module):
    """A module that may hold a mean and a standard deviation per channel, for raw pixels."""

    statistics: Statistics | None
    applies_statistics = True  # The commands turn this off while they normalise the pixels themselves.

    def normalisation(self, images: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and std per channel id, if the model has them. They are no buffer, which `half()` would round."""
        if self.statistics is not None and self.applies_statistics:
            return _on_device(self.statistics, images.device)
        if images.dtype in RAW_DTYPES:
            raise InputError(
                f"x is {images.dtype}; it needs normalised floating-point pixels, "
                "or a model built with pixel_mean and pixel_std"
            )
        return None, None


@remembered
def _on_device(statistics: Statistics, device: torch.device) -> Any:
    return torch.tensor(statistics, dtype=torch.float32, device=device).unbind()


def checked_statistics(mean: Sequence[float] | None, std: Sequence[float] | None, channels: int) -> Statistics | None:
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
        values.append(tuple(row.tolist()))
    return tuple(values)


class Placement(NamedTuple):
    """The plan of a model that takes a dense batch [B, C, H, W].

    Channel c of image b is plane `source[b, c]` of the pixels, and counts where bool `keep[b, c]`. Without `source` the
    pixels are that batch already, and without `keep` every channel counts.
    """

    source: Tensor | None
    keep: Tensor | None

    @classmethod
    def of(cls, selection: Selection, channels: int, device: torch.device) -> "Placement":
        """Its `keep` is still on the host."""
        ids, keep, source = selection.ids, selection.keep, selection.source
        if selection.in_order:
            return cls(None if source is None else to_device(source, device), None if selection.whole else keep)
        holds = keep[:, None] & (ids.cpu()[:, None] == torch.arange(channels, device="cpu")[:, None])
        source = torch.arange(keep.numel(), device="cpu").view_as(keep) if source is None else source
        return cls(to_device(source.gather(1, holds.int().argmax(2)), device), holds.any(2))

    def gather(self, pixels: Tensor) -> Tensor:
        """[B, C, H, W]. An absent channel holds some other plane."""
        if self.source is None:
            return pixels
        if pixels.dtype == torch.uint16:  # PyTorch cannot index it on every device.
            return self.gather(pixels.view(torch.int16)).view(torch.uint16)
        return pixels.flatten(0, 1).index_select(0, self.source.flatten()).unflatten(0, self.source.shape)


def rescale(x: Tensor, keep: Tensor | None) -> Tensor:
    """For a filter over all channels: absent ones are zeroed, whatever they hold, and the rest scaled by C / m."""
    if keep is None:
        return x
    keep = to_device(keep, x.device) if keep.is_cpu else keep
    scale = keep.shape[1] / keep.sum(1).to(torch.promote_types(x.dtype, torch.float32))
    return torch.where(keep[..., None, None], x, 0) * scale.to(x.dtype)[:, None, None, None]
