"""The table of kept planes, from which the patch embedding reads and by which it packs its tokens.

It has a row per plane, in packed order. A plane gives V tokens: its N patches, or the chosen ones. A sequence opens
with E extra rows, of which CLS is the first. So plane k of sequence s fills the V rows from k * V + (s + 1) * E, and a
sequence's first plane also writes the extra rows, just before its own. The table is built on the host with NumPy, whose
calls on small arrays cost a fraction of PyTorch's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit_kernels.checks import check_tensor
from chvit_kernels.runtime import cast, readable, to_device

# The columns. IMAGE and PLANE index the images; IMAGE is -1 in a row of padding. OPENS is 1 for a sequence's first
# plane, and ALONE for its only one.
IMAGE, PLANE, CHANNEL, SEQUENCE, OPENS, ALONE = range(6)
COLUMNS = 6


class Planes(NamedTuple):
    """`table` is int32 [K, 6]. `starts` is int32 [B + 1]: the first plane of each sequence, then their number."""

    table: Tensor
    starts: Tensor

    def cu_seqlens(self, patches: int, extra: int = 1) -> Tensor:
        """The edges of the packed sequences, for planes of `patches` tokens after `extra` rows such as CLS."""
        sequence = torch.arange(len(self.starts), dtype=torch.int32, device=self.starts.device)
        return self.starts * patches + sequence * extra


class Inputs(NamedTuple):
    """images [B, C, H, W], weight [D, P, P], bias [D], channel_embed [channels, D], pos_embed [1 or 2, N, D],
    cls_token [D] or [E, D], the table of `Planes`, mean and std [channels] or [B, C], the number of sequences, the
    chosen patches, int32 [K, V], and whether the backward pass gives the gradient of the images."""

    images: Tensor
    weight: Tensor
    bias: Tensor
    channel_embed: Tensor
    pos_embed: Tensor
    cls_token: Tensor
    table: Tensor
    mean: Tensor | None
    std: Tensor | None
    sequences: int  # type: ignore[assignment]
    patches: Tensor | None = None
    for_images: bool = False

    @property
    def per_plane(self) -> int:
        return (self.pos_embed if self.patches is None else self.patches).shape[1]

    @property
    def extra(self) -> int:
        return 1 if self.cls_token.dim() == 1 else self.cls_token.shape[0]

    @property
    def patch_rows(self) -> int:
        return self.table.shape[0] * self.per_plane

    @property
    def rows(self) -> int:
        return self.patch_rows + self.sequences * self.extra

    @property
    def grid(self) -> tuple[int, int]:
        return self.images.shape[2] // self.weight.shape[1], self.images.shape[3] // self.weight.shape[1]

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.pos_embed.dtype, torch.float32)

    def as_gradients(self, *found: Tensor | None) -> tuple[Tensor | None, ...]:
        """Those of the first six inputs, each in its input's dtype."""
        pairs: Any = zip(found, self[:6], strict=True)
        return tuple(None if gradient is None else cast(gradient, x.dtype).contiguous() for gradient, x in pairs)


def build_table(
    keep: np.ndarray, ids: np.ndarray, order: np.ndarray, capacity: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The arrays of `Planes`, where sequence s is image `order[s]`. `keep` and `ids` are [B, C]."""
    counts = keep.sum(1)[order]
    starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    sequence, plane = keep[order].nonzero()
    image = order[sequence]
    table = np.zeros((max(capacity, len(plane)), COLUMNS), np.int32)
    opens = np.arange(len(plane)) == starts[sequence]
    table[: len(plane)] = np.stack([image, plane, ids[image, plane], sequence, opens, counts[sequence] == 1], 1)
    table[len(plane) :, IMAGE] = -1
    table[len(plane) :, SEQUENCE] = len(order) - 1
    return table, starts


def selection_fault(keep: np.ndarray, ids: np.ndarray, channels: int | None) -> str | None:
    """What is wrong with keeping these planes under these ids, for a model of `channels` channels, or None."""
    if len(empty := np.flatnonzero(~keep.any(1))):
        return f"image {empty[0]} keeps no channel; each image needs at least one"
    outside = keep & ((ids < 0) | (ids >= (np.inf if channels is None else channels)))
    if outside.any():
        image, plane = np.argwhere(outside)[0]
        allowed = "0 or more" if channels is None else f"0 to {channels - 1}"
        return f"channels has the id {ids[image, plane]} for image {image}; it needs ids of {allowed}"
    ranked = np.sort(np.where(keep, ids, -1 - np.arange(ids.shape[1])), 1)
    if (twice := ranked[:, 1:] == ranked[:, :-1]).any():
        image, place = np.argwhere(twice)[0]
        return f"channels has the id {ranked[image, place]} twice for image {image}; it needs each id at most once"
    return None


def patches_fault(chosen: np.ndarray, patches: int) -> str | None:
    """What is wrong with the patch numbers [K, V] of kept planes that have `patches` patches each, or None."""
    if len(outside := chosen[(chosen < 0) | (chosen >= patches)]):
        return f"patches has the number {outside[0]}; a plane has the patches 0 to {patches - 1}"
    ranked = np.sort(chosen, 1)
    if len(twice := ranked[:, 1:][ranked[:, 1:] == ranked[:, :-1]]):
        return f"patches has the number {twice[0]} twice for one plane; it needs each patch at most once"
    return None


def plan_planes(keep: Tensor, channels: Tensor | None = None, *, device: torch.device | str = "cpu") -> Planes:
    """Plan `patch_embed` for images [B, C, H, W], of which `keep` (bool [B, C]) marks the planes to embed.

    `channels` ([C] or [B, C]) gives each plane's channel id; by default, its index. Keep both on the CPU: the plan is
    made there, and copied to `device` without waiting.
    """
    check_tensor("plan_planes", "keep", keep)
    if keep.dtype != torch.bool or keep.dim() != 2:
        raise ValueError(f"plan_planes: keep is {keep.dtype} {list(keep.shape)}; it needs bool [B, C]")
    channels = torch.arange(keep.shape[1]) if channels is None else torch.as_tensor(channels)
    if (
        channels.is_floating_point()
        or channels.dtype == torch.bool
        or channels.shape not in (keep.shape, keep.shape[1:])
    ):
        got, shape = f"{channels.dtype} {list(channels.shape)}", list(keep.shape)
        raise ValueError(f"plan_planes: channels is {got}; it needs integers of shape {shape} or {shape[1:]}")
    kept, ids = keep.cpu().numpy(), channels.cpu().long().expand(keep.shape).numpy()
    if fault := selection_fault(kept, ids, None):
        raise ValueError(f"plan_planes: {fault}")
    arrays = build_table(kept, ids.clip(max=2**31 - 1), np.arange(len(kept)))
    return Planes(*(to_device(torch.from_numpy(array), torch.device(device)) for array in arrays))


def check_table(given: Inputs) -> None:
    """Check the table and the patches where that needs no wait for the device; under the debug switch, wait."""
    table, images, channels = given.table, given.images, given.channel_embed.shape[0]
    if not readable(table) or torch._C._are_functorch_transforms_active():  # Under vmap it has no values to read.
        return
    rows = table.cpu().numpy()
    real = rows[:, IMAGE] >= 0
    rows = rows[real]
    if given.patches is not None and (
        fault := patches_fault(given.patches.cpu().numpy()[real], given.pos_embed.shape[1])
    ):
        raise ValueError(f"patch_embed: {fault}")
    for column, size, what, whose in (
        (IMAGE, images.shape[0], "image", "images"),
        (PLANE, images.shape[1], "plane", "each image"),
        (CHANNEL, channels, "channel id", "channel_embed"),
    ):
        if len(outside := rows[(rows[:, column] < 0) | (rows[:, column] >= size), column]):
            raise ValueError(f"patch_embed: planes has the {what} {outside[0]}; {whose} has only 0 to {size - 1}")
