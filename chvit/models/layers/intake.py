"""What happens to channels on their way into a model: sampling, normalisation, and a place in a dense batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.calls import Selection
from chvit.models.layers.fusing import first_weight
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


class Normaliser(nn.Module):
    """A module that may hold a mean and a standard deviation per channel, for raw pixels."""

    statistics_bits: Tensor | None

    def _set_statistics(self, mean: Sequence[float] | None, std: Sequence[float] | None, channels: int) -> None:
        self.statistics = _statistics(mean, std, channels)
        self.register_buffer("statistics_bits", None if self.statistics is None else self._bits(), persistent=False)
        self.register_load_state_dict_post_hook(_follow_the_weights)

    def _bits(self, device: torch.device | None = None) -> Tensor:
        """Of float32, which `model.half()` would round if they were stored as floats."""
        return torch.tensor(self.statistics, dtype=torch.float32, device=device).view(torch.int32)

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:
        """No state dict holds the statistics, so they are made again after whatever may spoil them, as `to_empty`."""
        before = self.statistics_bits
        super()._apply(*arguments, **keywords)
        if isinstance(after := self.statistics_bits, Tensor) and after is not before:
            self.statistics_bits = self._bits(after.device)
        return self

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


def _follow_the_weights(module: Normaliser, _: Any) -> None:
    """`load_state_dict(assign=True)` moves the weights, and no buffer that it does not hold."""
    if isinstance(bits := module.statistics_bits, Tensor) and bits.device != first_weight(module).device:
        module.statistics_bits = module._bits(first_weight(module).device)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Meanwhile it is in eval mode and keeps no graph. Afterwards each part has the mode that it had."""
    modes = {part: part.training for part in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for part, training in modes.items():
            part.training = training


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
