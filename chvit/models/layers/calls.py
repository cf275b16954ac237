"""The one parser of a model's call forms: a batch, a list of batches or a list of images, with ids, names or a mask."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from chvit.errors import InputError
from chvit.sampling import balanced_capacity, drop_channels, sample_channels
from chvit_kernels.patch_embed.layout import selection_fault
from chvit_kernels.patch_embed.op import RAW_DTYPES
from chvit_kernels.runtime import debugging, is_traced

Images = Tensor | Sequence[Tensor]
ExtraTokens = Mapping[str, Any] | None


class Selection(NamedTuple):
    """Which planes count, in B images of one `size` that have up to m planes each.

    `ids` [B, m] are their channels, and bool `keep` [B, m] is on the host. The pixels are [B, m, H, W]; or, with
    `source`, they are a stack [1, K, H, W] in which plane (b, i) is number `source[b, i]`.
    """

    ids: Tensor
    keep: Tensor
    size: tuple[int, int]
    source: Tensor | None = None
    capacity: int = 0  # the planes that a packed plan is padded to, so that its shapes do not depend on the draw
    whole: bool = False  # every plane counts
    in_order: bool = False  # plane i is channel i

    @classmethod
    def stacked(cls, keep: Tensor, side: int, capacity: int = 0, source: Tensor | None = None) -> "Selection":
        """For a stack of square planes: by default those of bool `keep` [B, C], image by image."""
        ids = torch.arange(keep.shape[1]).expand(keep.shape)
        return cls(ids, keep, (side, side), ranks(keep) if source is None else source, capacity, in_order=True)


class Call(NamedTuple):
    """A call's images, in `parts` of one size each. A part is its pixels with their `Selection`, or with its plan.

    For a list of images, `order` gives the caller's number of each image, and `planes` that of each plane in the parts.
    """

    parts: list[tuple[Tensor, Any]]
    order: list[int] | None = None
    planes: list[int] | None = None
    is_dense: bool = False  # it is one batch, and every plane counts

    def merge(self, results: Sequence[Tensor | list[Tensor]]) -> Any:
        """A result for each group, as one tensor in the caller's order; or as a list, where shapes differ."""
        if len(results) == 1 and self.order is None and isinstance(results[0], Tensor):
            return results[0]
        each = [one for result in results for one in result]
        if self.order is not None:
            each = [each[place] for place in sorted(range(len(each)), key=self.order.__getitem__)]
        return torch.stack(each) if len({one.shape for one in each}) == 1 else each


class Parser(NamedTuple):
    """What a model accepts, and how it draws channels. With `static`, no plan's shapes depend on a mask or a draw."""

    in_chans: int
    names: list[str] | None
    least_side: int
    like: Tensor | None  # a weight, on whose device the pixels need to be; None for anywhere
    sampling: str | None = None
    input_drop: float = 0.0
    generator: torch.Generator | None = None
    static: bool = False

    def parse(self, x: Any, extra_tokens: ExtraTokens = None, channels: Any = None, mask: Any = None) -> Call:
        channels = given_channels(extra_tokens, channels)
        if not isinstance(x, list | tuple):
            selection = self._batch(x, channels, mask, alone=True)
            return Call([(x, selection)], is_dense=selection.whole)
        if not x:
            like = torch.empty(0) if self.like is None else self.like
            return self.parse(like.new_empty(0, self.in_chans, self.least_side, self.least_side))
        if isinstance(x[0], Tensor) and x[0].dim() == 4:
            return Call([(batch, self._batch(batch, channels, mask, alone=False)) for batch in x])
        return self._list(x, channels, mask)

    def draw(self, available: Tensor) -> Tensor:
        keep = sample_channels(available, self.sampling, self.generator) if self.sampling else available
        return drop_channels(keep, self.input_drop) if self.input_drop else keep

    def check(self, x: Any, rank: int = 4, name: str = "x") -> None:
        check_images(x, rank, self.least_side, name)
        if self.like is not None and x.device != self.like.device:
            raise InputError(f"{name} is on {x.device}; it needs to be on {self.like.device}, with the model")
        if not x.is_floating_point() and x.dtype not in RAW_DTYPES:
            raise InputError(f"{name} is {x.dtype}; it needs floating-point, uint8 or uint16 pixels")

    def _batch(self, x: Tensor, channels: Any, mask: Any, alone: bool) -> Selection:
        """A batch that is not `alone` in its call gets no padding, which would lie between it and the next."""
        self.check(x)
        images, planes, height, width = x.shape
        ids = _channel_ids(channels, images, planes, self.in_chans, self.names)
        available = available_planes(mask, images, planes)
        keep = self._kept(available, None if channels is None and mask is None else ids)
        steady = mask is None and self.sampling is None
        whole = steady and not self.input_drop
        if alone and self.sampling == "balanced":
            capacity = balanced_capacity(images, planes, mask is None)
        else:
            capacity = images * planes if whole or (alone and (steady or self.static)) else 0
        return Selection(ids, keep, (height, width), None, capacity, whole, in_order=channels is None)

    def _list(self, images: Sequence[Tensor], channels: Any, mask: Any) -> Call:
        """One draw covers the whole list, and only the planes that it keeps are copied."""
        ids, available, by_size = [], [], defaultdict(list)
        entries = _per_image(channels, len(images), "channels"), _per_image(mask, len(images), "mask")
        for index, (image, own_ids, own_mask) in enumerate(zip(images, *entries, strict=True)):
            self.check(image, 3, name := f"x[{index}]")
            ids.append(_channel_ids(own_ids, 1, len(image), self.in_chans, self.names, name)[0].cpu())
            own_mask = None if own_mask is None else torch.as_tensor(own_mask)[None]
            available.append(available_planes(own_mask, 1, len(image))[0])
            by_size[(image.shape[1], image.shape[2]), image.dtype].append(index)
        all_ids = pad_sequence(ids, batch_first=True)
        keep = self._kept(pad_sequence(available, batch_first=True), all_ids)
        first_planes, parts, numbers = [0, *accumulate(map(len, images))], [], []
        for (size, _), members in by_size.items():
            kept = keep[members]
            copied = [(members[image], plane) for image, plane in kept.nonzero().tolist()]
            pixels = torch.stack([images[image][plane] for image, plane in copied])
            parts.append((pixels[None], Selection(all_ids[members], kept, size, ranks(kept))))
            numbers += [first_planes[image] + plane for image, plane in copied]
        return Call(parts, [index for members in by_size.values() for index in members], numbers)

    def _kept(self, available: Tensor, ids: Tensor | None) -> Tensor:
        """Ids are checked before the draw, so that a bad one is an error at once and not only when it is drawn. None
        stands for all channels in order."""
        if ids is not None and not is_traced() and (ids.is_cpu or debugging()):  # noqa: SIM102
            if fault := selection_fault(available.numpy(), ids.cpu().numpy(), self.in_chans):
                raise InputError(fault)
        return self.draw(available)


def ranks(keep: Tensor) -> Tensor:
    """For each plane in bool [B, m], its place among the kept ones, image by image. The others get a valid place."""
    return (keep.flatten().cumsum(0) - 1).clamp(min=0).view(keep.shape)


def _per_image(value: Any, count: int, name: str) -> Sequence[Any]:
    """`channels` or `mask` for a list of images: one entry for each, or one flat list for all."""
    if value is None or (len(value) > 0 and (isinstance(value[0], str | int) or getattr(value[0], "ndim", 1) == 0)):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries; it needs one for each of the {count} images of x")
    return value


def given_channels(extra_tokens: Mapping[str, Any] | None, channels: Any) -> Any:
    """The ids from the official argument or from ours."""
    if extra_tokens is not None and not isinstance(extra_tokens, Mapping):
        got = type(extra_tokens).__name__
        raise InputError(f'extra_tokens is a {got}; it needs a dict such as {{"channels": ids}}, or use channels=ids')
    official = None if extra_tokens is None else extra_tokens.get("channels")
    if official is None and channels is None:
        for key in extra_tokens or ():
            if key != "channels" and str(key).lower().rstrip("s") == "channel":
                raise InputError(f'extra_tokens has the key {key!r}; the ids need the key "channels"')
    if official is not None and channels is not None:
        raise InputError('both extra_tokens["channels"] and channels were given; give the ids once')
    return channels if official is None else official


def check_images(x: Any, rank: int, patch_size: int, name: str = "x") -> None:
    form = "[B, C, H, W]" if rank == 4 else "[m, H, W]"
    if not isinstance(x, Tensor):
        raise InputError(f"{name} is a {type(x).__name__}; it needs a tensor {form}")
    if x.dim() != rank:
        hint = " (for one image, use x[None])" if rank == 4 and x.dim() == 3 else ""
        raise InputError(f"{name} has shape {list(x.shape)}; it needs {form}{hint}")
    if x.shape[-3] == 0:
        raise InputError(f"{name} has shape {list(x.shape)}, with no channel; each image needs at least one")
    if x.shape[-2] < patch_size or x.shape[-1] < patch_size:
        size = f"{x.shape[-2]} x {x.shape[-1]}"
        raise InputError(
            f"{name} is {size} pixels, as {form}; it needs at least one patch of {patch_size} x {patch_size}"
        )


def _channel_ids(
    channels: Any, images: int, planes: int, in_chans: int, names: list[str] | None, name: str = "x"
) -> Tensor:
    """The id of each plane, as int64 [images, planes]."""
    if channels is None:
        if planes != in_chans:
            raise InputError(
                f"{name} has {planes} channels and the model {in_chans}; "
                "give all of them, in order, or say which these are with channels=[...]"
            )
        return torch.arange(planes, device="cpu").expand(images, planes)
    ids = torch.atleast_1d(_as_ids(channels, names))
    if ids.shape not in ((planes,), (1, planes), (images, planes)):
        raise InputError(
            f"channels has shape {list(ids.shape)}; it needs [{planes}] or [{images}, {planes}], "
            f"an id for each of the {planes} channels of {name}"
        )
    return ids.expand(images, planes)


def available_planes(mask: Any, images: int, planes: int) -> Tensor:
    """The mask on the host, as bool [images, planes]."""
    if mask is None:
        return torch.ones((images, planes), dtype=torch.bool, device="cpu")
    mask = mask if isinstance(mask, Tensor) else torch.as_tensor(mask, device="cpu")
    if mask.dtype != torch.bool or mask.shape != (images, planes):
        raise InputError(f"mask is {mask.dtype} {list(mask.shape)}; it needs bool [{images}, {planes}], as x has")
    return mask.cpu()


def _as_ids(channels: Any, names: list[str] | None) -> Tensor:
    if isinstance(channels, Tensor):
        if channels.is_floating_point() or channels.dtype == torch.bool:
            hint = "; a bool tensor goes in mask=" if channels.dtype == torch.bool else ""
            raise InputError(f"channels is {channels.dtype}; it needs integer ids{hint}")
        return channels.long()
    numbers = _numbers(channels, names)
    if isinstance(numbers, list) and len({len(row) if isinstance(row, list) else -1 for row in numbers}) > 1:
        raise InputError("channels has rows of different lengths; use mask=, or pass x as a list of images")
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


def _numbers(channels: Any, names: list[str] | None) -> Any:
    """Nested names and ids as nested lists of ids."""
    if isinstance(channels, str):
        folded = [name.casefold() for name in names or []]
        if channels.casefold() not in folded:
            known = f"its channels are {', '.join(names)}" if names else "build it with channel_names=[...], or use ids"
            raise InputError(f"channels has the name {channels!r}, which the model does not know; {known}")
        return folded.index(channels.casefold())
    if isinstance(channels, Tensor | np.ndarray | np.generic):
        return _numbers(channels.tolist(), names)
    if isinstance(channels, list | tuple | range):
        return [_numbers(channel, names) for channel in channels]
    if isinstance(channels, bool) or not isinstance(channels, int):
        raise InputError(f"channels has {channels!r}; it needs integer ids or channel names")
    return channels
