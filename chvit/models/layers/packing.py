"""Lists of images, or of batches, as a few dense batches with their plans; and their tokens as one packed matrix."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from chvit.errors import InputError
from chvit.models.layers.plan import Plan
from chvit.models.layers.sequences import Packed
from chvit_kernels.patch_embed import layout
from chvit_kernels.runtime import to_device


class Tokens(NamedTuple):
    """Packed tokens [T, D] and their sequences. Image i is sequence `sequence_of[i]`."""

    rows: Tensor
    sequences: Packed
    sequence_of: Tensor

    def unpack(self, rows: Tensor) -> Tensor | list[Tensor]:
        """[T, D] as [B, L, D]; or, where lengths differ, as a list of [L, D]."""
        lengths = self.sequences.cu_seqlens_host.diff().tolist()
        if len(set(lengths)) > 1:
            parts = self.sequences.split(rows)
            return [parts[sequence] for sequence in self.sequence_of.tolist()]
        length = lengths[0] if lengths else self.sequences.max_seqlen
        return rows[: sum(lengths)].unflatten(0, (len(lengths), length)).index_select(0, self.sequence_of)


def join(parts: Sequence[Tokens], images: Sequence[int] | None = None) -> Tokens:
    """Unpadded parts end to end. `images` numbers the parts' images, where they are not in order."""
    on_device, on_host, sequence_of = [parts[0].sequences.cu_seqlens[:1]], [parts[0].sequences.cu_seqlens_host[:1]], []
    rows = count = 0
    for part in parts:
        on_device.append(part.sequences.cu_seqlens[1:] + rows)
        on_host.append(part.sequences.cu_seqlens_host[1:] + rows)
        sequence_of.append(part.sequence_of + count)
        rows, count = rows + part.rows.shape[0], count + part.sequences.images
    order = torch.cat(sequence_of)
    if images is not None:
        order = order[to_device(torch.tensor(images, device="cpu").argsort(), order.device)]
    sequences = Packed(torch.cat(on_device), torch.cat(on_host), max(part.sequences.max_seqlen for part in parts))
    return Tokens(parts[0].rows if len(parts) == 1 else torch.cat([part.rows for part in parts]), sequences, order)


def per_image(value: Any, count: int, name: str) -> Sequence[Any]:
    """`channels` or `mask` for a list of images: one entry for each, or one flat list for all."""
    if value is None or (len(value) > 0 and (isinstance(value[0], str | int) or getattr(value[0], "ndim", 1) == 0)):
        return [value] * count
    if len(value) != count:
        raise InputError(f"{name} has {len(value)} entries; it needs one for each of the {count} images of x")
    return value


def padded(rows: Sequence[Tensor]) -> Tensor:
    return pad_sequence([row.cpu() for row in rows], batch_first=True)


def by_size(images: Sequence[Tensor]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, image in enumerate(images):
        groups[image.shape[1:], image.dtype, image.device].append(index)
    return list(groups.values())


def gather(images: Sequence[Tensor], keep: Tensor, plan: Callable[[Tensor], Plan]) -> tuple[Tensor, Plan]:
    """The kept planes of equally large images [m, H, W] as one image [1, K, H, W], and the plan that reads it."""
    order = keep.sum(1).argsort(descending=True, stable=True).tolist()  # The order in which a plan packs.
    marks = keep.tolist()
    stack = torch.stack([plane for i in order for plane, kept in zip(images[i], marks[i], strict=False) if kept])[None]
    planned = plan(stack)
    planned.table[:, layout.IMAGE] = 0
    planned.table[:, layout.PLANE] = torch.arange(stack.shape[1], device=stack.device)
    return stack, planned
