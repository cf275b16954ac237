"""The packed layout of a batch, planned on the host and copied to the device without waiting for it.

Sequences are packed longest first. Equal lengths then adjoin, so dense kernels take them as views, and a GPU starts
its longest tiles first and ends on short ones.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError
from chvit.sampling import is_traced
from chvit_kernels.backends import current_backend
from chvit_kernels.patch_embed import layout
from chvit_kernels.runtime import capturing, debugging, to_device


class Plan(NamedTuple):
    """`table` and `starts` are those of `chvit_kernels.plan_planes`. Image i is sequence `sequence_of[i]`."""

    table: Tensor
    starts: Tensor
    cu_seqlens: Tensor
    sequence_of: Tensor
    cu_seqlens_host: Tensor


def make_plan(
    keep: Tensor, ids: Tensor, source: Tensor | None, channels: int, patches: int, capacity: int, device: torch.device
) -> Plan:
    """Plan the planes of a `Group`, of `patches` patches each. A `capacity` above 0 pads to that many planes."""
    if source is None and plans_in_graph():
        return _plan_in_graph(keep.to(device), ids.to(device), patches)
    return Plan(*(_plan_op if is_traced() else _plan)(keep, ids, source, channels, patches, capacity, device))


def plans_in_graph() -> bool:
    return is_traced() and current_backend() == "reference"


def _plan_in_graph(keep: Tensor, ids: Tensor, patches: int) -> Plan:
    """The layout in standard operators, for export and `torch.func`: in order, and padded to all planes."""
    (images, planes), device = keep.shape, keep.device
    image, plane = torch.arange(images, device=device), torch.arange(planes, device=device)
    so_far, counts = keep.long().cumsum(1), keep.long().sum(1, keepdim=True)
    starts = torch.cat([counts.new_zeros(1), counts[:, 0].cumsum(0)])
    owner, sequence = torch.where(keep, image[:, None], -1), torch.where(keep, image[:, None], image[-1])
    columns = owner, plane, ids, sequence, (so_far == 1) & keep, counts == 1
    rows = torch.stack([column.long().expand(images, planes) for column in columns], 2).flatten(0, 1)
    # Kept planes come first, and the others after them as padding.
    places = torch.where(
        keep, starts[:-1, None] + so_far, starts[-1] + (~keep).long().flatten().cumsum(0).view_as(keep)
    )
    table = torch.zeros_like(rows).index_put((places.flatten() - 1,), rows)
    cu_seqlens = (starts * patches + torch.arange(images + 1, device=device)).int()
    return Plan(table.int(), starts.int(), cu_seqlens, image, cu_seqlens.cpu())


def _plan(
    keep: Tensor, ids: Tensor, source: Tensor | None, channels: int, patches: int, capacity: int, device: torch.device
) -> list[Tensor]:
    if capturing():
        raise RuntimeError(
            "a CUDA graph would replay one layout for ever; use chvit.GraphedStep, or make the layout outside the "
            "capture with plan = model.plan(x) and call model(x, plan=plan)"
        )
    kept = keep.cpu().numpy()
    # Ids on a GPU stay there, unchecked, since reading them would wait for it. A bad one gives NaN features.
    readable = ids.is_cpu or debugging()
    host_ids = ids.cpu().numpy() if readable else np.broadcast_to(np.arange(kept.shape[1]), kept.shape)
    if fault := layout.selection_fault(kept, host_ids, channels if readable else None):
        raise InputError(fault)
    if len(kept) and (most := kept.sum(1).max()) > channels:
        raise InputError(f"an image keeps {most} planes, and the model has {channels} channels; give each at most once")
    order = np.argsort(-kept.sum(1), kind="stable")
    table, starts = layout.build_table(kept, host_ids, order, capacity)
    if len(table) * patches + len(order) >= 2**31:
        raise InputError(f"the batch has {len(table) * patches + len(order):,} tokens; it needs fewer than 2^31")
    if source is not None:
        used = table[: starts[-1]]
        used[:, layout.PLANE], used[:, layout.IMAGE] = source.numpy()[used[:, layout.IMAGE], used[:, layout.PLANE]], 0
    cu_seqlens = (starts * patches + np.arange(len(starts))).astype(np.int32)
    moved = [to_device(torch.from_numpy(array), device) for array in (table, starts, cu_seqlens, order.argsort())]
    if not readable:
        image, plane = moved[0][:, layout.IMAGE].clamp(min=0), moved[0][:, layout.PLANE]
        moved[0][:, layout.CHANNEL] = ids.to(device)[image, plane].clamp(-1, channels)
    return [*moved, torch.from_numpy(cu_seqlens.copy())]


_plan_op = torch.library.custom_op("chvit::plan", _plan, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


@_plan_op.register_fake
def _(
    keep: Tensor, ids: Tensor, source: Any, channels: int, patches: int, capacity: int, device: torch.device
) -> list[Tensor]:
    images = keep.shape[0]
    planes = capacity or torch.library.get_ctx().new_dynamic_size()
    return [
        torch.empty((planes, layout.COLUMNS), dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images, dtype=torch.int64, device=device),
        torch.empty(images + 1, dtype=torch.int32, device="cpu"),
    ]
