"""The packed layout of a batch, planned on the host and copied to the device without waiting for it.

Sequences are packed longest first. Equal lengths then adjoin, so dense kernels take them as views, and a GPU starts
its longest tiles first and ends on short ones.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError
from chvit_kernels.patch_embed import layout
from chvit_kernels.runtime import capturing, debugging, to_device


class Plan(NamedTuple):
    """`table` and `starts` are those of `chvit_kernels.plan_planes`. Image i is sequence `sequence_of[i]`."""

    table: Tensor
    starts: Tensor
    cu_seqlens: Tensor
    sequence_of: Tensor
    cu_seqlens_host: Tensor


def make_plan(keep: Tensor, ids: Tensor, channels: int, patches: int, capacity: int, device: torch.device) -> Plan:
    """Plan the planes marked in `keep` [B, m], with `ids` [B, m]. A `capacity` above 0 pads to that many planes."""
    plan = _plan_op if torch.compiler.is_compiling() else _plan
    return Plan(*plan(keep, ids, channels, patches, capacity, device))


def _plan(keep: Tensor, ids: Tensor, channels: int, patches: int, capacity: int, device: torch.device) -> list[Tensor]:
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
    order = np.argsort(-kept.sum(1), kind="stable")
    table, starts = layout.build_table(kept, host_ids, order, capacity)
    if len(table) * patches + len(order) >= 2**31:
        raise InputError(f"the batch has {len(table) * patches + len(order):,} tokens; it needs fewer than 2^31")
    cu_seqlens = (starts * patches + np.arange(len(starts))).astype(np.int32)
    moved = [to_device(torch.from_numpy(array), device) for array in (table, starts, cu_seqlens, order.argsort())]
    if not readable:
        image, plane = moved[0][:, layout.IMAGE].clamp(min=0), moved[0][:, layout.PLANE]
        moved[0][:, layout.CHANNEL] = ids.to(device)[image, plane].clamp(-1, channels)
    return [*moved, torch.from_numpy(cu_seqlens.copy())]


_plan_op = torch.library.custom_op("chvit::plan", _plan, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


@_plan_op.register_fake
def _(keep: Tensor, ids: Tensor, channels: int, patches: int, capacity: int, device: torch.device) -> list[Tensor]:
    images = keep.shape[0]
    planes = capacity or torch.library.get_ctx().new_dynamic_size()
    return [
        torch.empty((planes, layout.COLUMNS), dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images, dtype=torch.int64, device=device),
        torch.empty(images + 1, dtype=torch.int32, device="cpu"),
    ]
