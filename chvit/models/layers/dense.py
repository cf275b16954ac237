"""ChannelViT's call forms, for models that read a fixed set of channels: each plane is put in its channel's place."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers import inputs, packing
from chvit.sampling import check_mode, sample_channels
from chvit_kernels.runtime import to_device


class Dense(NamedTuple):
    """Images [B, C, H, W] and the planes that count, as bool [B, C] on the host, or None if all of them do."""

    x: Tensor
    keep: Tensor | None

    def marks(self) -> Tensor:
        return torch.ones(self.x.shape[:2], dtype=torch.bool, device="cpu") if self.keep is None else self.keep

    def rescaled(self) -> Tensor:
        """The ViT's input: absent channels are zeroed, whatever they hold, and the rest scaled by C / m."""
        if self.keep is None:
            return self.x
        keep = to_device(self.keep, self.x.device)
        scale = keep.shape[1] / keep.sum(1).to(torch.promote_types(self.x.dtype, torch.float32))
        return torch.where(keep[..., None, None], self.x, 0) * scale.to(self.x.dtype)[:, None, None, None]


class Batches(NamedTuple):
    """A call's images as batches of one size each. `images` numbers them, where they are not in order."""

    parts: list[Dense]
    images: list[int] | None = None

    def merge(self, results: Sequence[Tensor | list[Tensor]]) -> Any:
        """A result for each batch, as one tensor in the caller's order; or as a list, where shapes differ."""
        if len(results) == 1 and self.images is None and isinstance(results[0], Tensor):
            return results[0]
        each = [one for result in results for one in result]
        if self.images is not None:
            each = [each[place] for place in sorted(range(len(each)), key=self.images.__getitem__)]
        return torch.stack(each) if len({one.shape for one in each}) == 1 else each


def check_input_drop(rate: float) -> float:
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise InputError(f"input_drop is {rate!r}; it needs to be at least 0 and less than 1")
    return rate


def drop_channels(keep: Tensor, rate: float) -> Tensor:
    """Drop each kept channel with probability `rate`. An image that would lose them all keeps one, at random."""
    scores = torch.rand(keep.shape, device=keep.device).masked_fill(~keep, -1)
    return keep & ((scores >= rate) | (scores == scores.amax(1, keepdim=True)))


class FixedChannels(nn.Module):
    """The door of such a model: names, ids, masks, lists of images, HCS and input dropout."""

    def _set_channels(self, in_chans: int, names: Sequence[str] | None, hcs: str | None, input_drop: float) -> None:
        check_mode(hcs)
        self.in_chans, self.channel_names = in_chans, inputs.check_names(names, in_chans)
        self.hcs, self.input_drop = hcs, check_input_drop(input_drop)

    def _batches(
        self, x: Any, extra_tokens: Mapping[str, Any] | None, channels: Any, mask: Any, least_side: int
    ) -> Batches:
        channels = inputs.given_channels(extra_tokens, channels)
        if isinstance(x, list | tuple) and not x:
            x, channels, mask = next(self.parameters()).new_empty(0, self.in_chans, least_side, least_side), None, None
        if not isinstance(x, list | tuple):
            x = [x]
        elif not (isinstance(x[0], Tensor) and x[0].dim() == 4):
            return self._from_list(x, channels, mask, least_side)
        parts = []
        for batch in x:
            inputs.check_images(batch, 4, least_side)
            parts.append(self._placed(batch, channels, mask, "x"))
        if self.training and self.hcs:
            parts = [Dense(part.x, sample_channels(part.marks(), self.hcs)) for part in parts]
        return Batches(parts)

    def _from_list(self, images: Sequence[Tensor], channels: Any, mask: Any, least_side: int) -> Batches:
        ids, masks = (
            packing.per_image(*given) for given in ((channels, len(images), "channels"), (mask, len(images), "mask"))
        )
        placed = []
        for index, (image, own_ids, own_mask) in enumerate(zip(images, ids, masks, strict=True)):
            inputs.check_images(image, 3, least_side, f"x[{index}]")
            own_mask = None if own_mask is None else torch.as_tensor(own_mask)[None]
            placed.append(self._placed(image[None], own_ids, own_mask, f"x[{index}]"))
        keep = sample_channels(torch.cat([one.marks() for one in placed]), self.hcs if self.training else None)
        groups = packing.by_size(images)
        parts = [Dense(torch.cat([placed[i].x for i in group]), keep[group]) for group in groups]
        return Batches(parts, [index for group in groups for index in group])

    def _placed(self, x: Tensor, channels: Any, mask: Any, name: str) -> Dense:
        device, (images, planes) = next(self.parameters()).device, x.shape[:2]
        if x.device != device:
            raise InputError(f"{name} is on {x.device}; it needs to be on {device}, with the model")
        ids = inputs.channel_ids(channels, images, planes, self.in_chans, self.channel_names, name).cpu()
        if channels is None and mask is None:
            return Dense(x, None)
        keep = inputs.available_planes(mask, images, planes)
        inputs.check_selection(keep, ids, self.in_chans)
        if channels is None:
            return Dense(x, keep)
        holds = keep[:, None] & (ids[:, None] == torch.arange(self.in_chans, device="cpu")[:, None])  # [B, C, m]
        source = to_device(holds.int().argmax(2) + planes * torch.arange(images, device="cpu")[:, None], device)
        # PyTorch cannot index uint16 on every device.
        pool = (x.view(torch.int16) if x.dtype == torch.uint16 else x).flatten(0, 1)
        placed = pool.index_select(0, source.flatten()).unflatten(0, source.shape)
        return Dense(placed.view(x.dtype) if x.dtype == torch.uint16 else placed, holds.any(2))

    def _mixed(self, part: Dense) -> Tensor:
        """The input of a filter over all channels. Input dropout is ordinary dropout, of whole planes."""
        x = part.rescaled()
        return F.dropout2d(x, self.input_drop) if self.training and self.input_drop else x
