"""The call forms of a model, checked and brought to one: images, the id of each plane, and which planes there are."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError
from chvit_kernels.patch_embed.layout import selection_fault
from chvit_kernels.runtime import debugging


def check_sizes(img_size: int | Sequence[int], patch_size: int, **counts: int) -> int:
    """Check a model's sizes, and return the side of its native image."""
    sides = list(img_size) if isinstance(img_size, Sequence) else [img_size]
    if len(set(sides)) != 1:
        raise InputError(f"img_size is {img_size}; it needs one side, as 224 or [224]. Images may still be of any size")
    for name, value in {"img_size": sides[0], "patch_size": patch_size, **counts}.items():
        if not isinstance(value, int | np.integer) or value < 1:
            raise InputError(f"{name} is {value!r}; it needs a whole number of 1 or more")
    if sides[0] < patch_size:
        raise InputError(f"img_size is {sides[0]}; it needs to be at least the patch_size of {patch_size}")
    return int(sides[0])


def check_names(names: Sequence[str] | None, in_chans: int) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, str) or len(names) != in_chans or not all(isinstance(name, str) for name in names):
        raise InputError(f"channel_names is {names!r}; it needs a list of {in_chans} names, one for each of in_chans")
    if len({name.casefold() for name in names}) != len(names):
        raise InputError(f"channel_names is {list(names)}; it needs names that differ in more than letter case")
    return list(names)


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


def channel_ids(
    channels: Any, images: int, planes: int, in_chans: int, names: list[str] | None, name: str = "x"
) -> Tensor:
    """The id of each plane, as int64 [images, planes]. Their values are checked when the layout is planned."""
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


def check_selection(available: Tensor, ids: Tensor, in_chans: int) -> None:
    """Check the ids, if they can be read without a wait or a break in a trace."""
    if torch.compiler.is_compiling() or not (ids.is_cpu or debugging()):
        return
    if fault := selection_fault(available.numpy(), ids.cpu().numpy(), in_chans):
        raise InputError(fault)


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
