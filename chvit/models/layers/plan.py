"""The packed layout of a batch, planned on the host and copied to the device without waiting for it.

Sequences are packed longest first. Equal lengths then adjoin, so dense kernels take them as views, and a GPU starts
its longest tiles first and ends on short ones.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.errors import InputError
from chvit.models.layers.calls import Selection
from chvit.models.layers.sequences import Axial, Isolated, Packed, pack
from chvit_kernels.backends import current_backend
from chvit_kernels.patch_embed import layout
from chvit_kernels.runtime import capturing, debugging, is_traced, remembered, to_device


class Plan(NamedTuple):
    """`table` and `starts` are those of `chvit_kernels.plan_planes`. Image i is sequence `sequence_of[i]`.

    `patches` is int32 [K, V], the chosen patches of each row of the table; or empty [0], where planes are whole.
    """

    table: Tensor
    starts: Tensor
    cu_seqlens: Tensor
    sequence_of: Tensor
    cu_seqlens_host: Tensor
    patches: Tensor

    @property
    def chosen(self) -> Tensor | None:
        return self.patches if self.patches.dim() == 2 else None

    def first_rows(self, length: int, extra: int) -> Tensor:
        """Where the `length` tokens of each row of the table begin, if `extra` rows open a sequence: int64 [K]."""
        before = torch.arange(self.table.shape[0], device=self.table.device)
        return before * length + (self.table[:, layout.SEQUENCE] + 1) * extra

    def sequences(self, length: int, extra: int, most_planes: int, axial: bool) -> Packed:
        planes = Axial.equal(self.sequence_of.shape[0], length, extra, self.table.device) if axial else None
        return Packed(self.cu_seqlens, self.cu_seqlens_host, extra + most_planes * length, self.sequence_of, planes)

    def isolate(self, tokens: Tensor, extras: Tensor, length: int, most_planes: int) -> tuple[Tensor, Packed]:
        """Its packed `tokens`, with each row of the table as a sequence that opens with the `extras` [E, D]."""
        at = self.first_rows(length, extras.shape[0])[:, None] + torch.arange(length, device=tokens.device)
        planes = tokens.index_select(0, at.flatten()).unflatten(0, at.shape)
        rows, sequences = pack(torch.cat([extras.to(tokens.dtype).expand(at.shape[0], -1, -1), planes], 1))
        members = self.starts[self.sequence_of, None] + torch.arange(most_planes, device=tokens.device)
        members = members.where(members < self.starts[self.sequence_of + 1, None], -1)
        owners = self.sequence_of.argsort()[self.table[:, layout.SEQUENCE]]
        return rows, sequences._replace(isolated=Isolated(members, owners))


class Planner(NamedTuple):
    """What a plan needs to know of its model."""

    channels: int
    patch_size: int
    device: torch.device
    extra: int = 1  # the rows that open a sequence: CLS and the memory tokens
    axial: bool = False

    def plan(self, selection: Selection, patches: Tensor | None = None) -> Plan:
        """`patches` holds those that each plane keeps: [B, m, V], or [K, V] for a stack."""
        ids, keep, (height, width), source, capacity = selection[:5]
        count, device = (height // self.patch_size) * (width // self.patch_size), self.device
        if patches is not None:
            _check_patches(patches, keep.shape if source is None else (None,), count)
            patches = patches if source is None else patches[None]
        if source is None and plans_in_graph():
            chosen = None if patches is None else patches.to(device)
            return _plan_in_graph(keep.to(device), ids.to(device), chosen, count, self.extra)
        unchecked = is_traced() or not ids.is_cpu or source is not None  # Else the parser has seen to the selection.
        sizes = self.channels, count, self.extra, self.axial, unchecked, capacity, device
        return Plan(*(_plan_op if is_traced() else _plan)(keep, ids, source, patches, *sizes))

    def shared_plan(self, selection: Selection, patches: Tensor | None = None) -> Plan:
        """`plan`, kept for later calls where a batch has all channels in order, as in most inference."""
        if not (selection.whole and selection.in_order) or patches is not None or is_traced() or capturing():
            return self.plan(selection, patches)
        stream = torch.cuda.current_stream(self.device).cuda_stream if self.device.type == "cuda" else None
        return _whole_plan(self, len(selection.keep), selection.size, stream)


@remembered
def _whole_plan(planner: Planner, images: int, size: tuple[int, int], stream: int | None) -> Plan:
    """Only the `stream` that copies it to the device is sure to find it there."""
    keep = torch.ones(images, planner.channels, dtype=torch.bool, device="cpu")
    return planner.plan(Selection(torch.arange(planner.channels, device="cpu").expand_as(keep), keep, size))


def _check_patches(patches: Any, planes: tuple[int | None, ...], count: int) -> None:
    """Hold `patches` to the shape [*planes, V], where None is any size, for planes of `count` patches."""
    shape = ", ".join("planes" if size is None else str(size) for size in planes)
    needed = f"it needs integers [{shape}, V]: the numbers of 1 to {count} patches for each plane"
    if not isinstance(patches, Tensor):
        raise InputError(f"patches is a {type(patches).__name__}; {needed}, as a tensor")
    fits = patches.dim() == len(planes) + 1 and 1 <= patches.shape[-1] <= count
    fits = fits and all(size is None or size == own for size, own in zip(planes, patches.shape, strict=False))
    if patches.is_floating_point() or patches.dtype == torch.bool or not fits:
        raise InputError(f"patches is {patches.dtype} {list(patches.shape)}; {needed}")


def plans_in_graph() -> bool:
    return is_traced() and current_backend() == "reference"


def _plan_in_graph(keep: Tensor, ids: Tensor, chosen: Tensor | None, count: int, extra: int) -> Plan:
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
    per_plane = count if chosen is None else chosen.shape[2]
    cu_seqlens = (starts * per_plane + torch.arange(images + 1, device=device) * extra).int()
    patches = table.new_zeros(0) if chosen is None else chosen[table[:, layout.IMAGE], table[:, layout.PLANE]]
    return Plan(table.int(), starts.int(), cu_seqlens, image, cu_seqlens.cpu(), patches.int())


def _plan(
    keep: Tensor, ids: Tensor, source: Tensor | None, chosen: Tensor | None,
    channels: int, patches: int, extra: int, axial: bool, unchecked: bool, capacity: int, device: torch.device,
) -> list[Tensor]:  # fmt: skip
    if capturing():
        raise RuntimeError(
            "a CUDA graph would replay one layout for ever; use chvit.GraphedStep, or make the layout outside the "
            "capture with plan = model.plan(x) and call model(x, plan=plan)"
        )
    kept = keep.cpu().numpy()
    # Ids on a GPU stay there, unchecked, since reading them would wait for it. A bad one gives NaN features.
    readable = ids.is_cpu or debugging()
    host_ids = ids.cpu().numpy() if readable else np.broadcast_to(np.arange(kept.shape[1]), kept.shape)
    if unchecked and (fault := layout.selection_fault(kept, host_ids, channels if readable else None)):
        raise InputError(fault)
    if len(kept) and (most := kept.sum(1).max()) > channels:
        raise InputError(f"an image keeps {most} planes, and the model has {channels} channels; give each at most once")
    order = np.argsort(-kept.sum(1), kind="stable")
    table, starts = layout.build_table(kept, host_ids, order, capacity)
    per_plane = patches if chosen is None else chosen.shape[2]
    if (tokens := len(table) * per_plane + len(order) * extra) >= 2**31:
        raise InputError(f"the batch has {tokens:,} tokens; it needs fewer than 2^31")
    if source is not None:
        used = table[: starts[-1]]
        used[:, layout.PLANE], used[:, layout.IMAGE] = source.numpy()[used[:, layout.IMAGE], used[:, layout.PLANE]], 0
    cu_seqlens = (starts * per_plane + np.arange(len(starts)) * extra).astype(np.int32)
    moved = [to_device(torch.from_numpy(array), device) for array in (table, starts, cu_seqlens, order.argsort())]
    if not readable:
        image, plane = moved[0][:, layout.IMAGE].clamp(min=0), moved[0][:, layout.PLANE]
        moved[0][:, layout.CHANNEL] = ids.to(device)[image, plane].clamp(-1, channels)
    numbers = np.zeros(0, np.int32) if chosen is None else _by_row(chosen.cpu().numpy(), table, starts, patches, axial)
    return [*moved, torch.from_numpy(cu_seqlens.copy()), to_device(torch.from_numpy(numbers), device)]


def _by_row(chosen: np.ndarray, table: np.ndarray, starts: np.ndarray, patches: int, axial: bool) -> np.ndarray:
    """The chosen patches of each row of the table, checked: int32 [K, V]."""
    used = table[: starts[-1]]
    if len(used) and (last := used[:, layout.PLANE].max()) >= chosen.shape[1]:
        raise InputError(f"patches has {chosen.shape[1]} rows, and plane {last} is kept; it needs one for each plane")
    numbers = chosen[used[:, layout.IMAGE], used[:, layout.PLANE]]
    if fault := layout.patches_fault(numbers, patches):
        raise InputError(fault)
    if axial and (numbers != numbers[starts[used[:, layout.SEQUENCE]]]).any():
        raise InputError(
            "patches differs between the channels of an image, and axial attention joins each patch across them; give "
            'all planes of an image the same patches in the same order, or use attention="full"'
        )
    return np.pad(numbers.astype(np.int32), ((0, len(table) - len(used)), (0, 0)))


_plan_op = torch.library.custom_op("chvit::plan", _plan, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))


@_plan_op.register_fake
def _(keep: Tensor, ids: Tensor, source: Any, chosen: Tensor | None, *rest: Any) -> list[Tensor]:
    images, (capacity, device) = keep.shape[0], rest[-2:]
    planes = capacity or torch.library.get_ctx().new_dynamic_size()
    return [
        torch.empty((planes, layout.COLUMNS), dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images + 1, dtype=torch.int32, device=device),
        torch.empty(images, dtype=torch.int64, device=device),
        torch.empty(images + 1, dtype=torch.int32, device="cpu"),
        torch.empty(0 if chosen is None else (planes, chosen.shape[2]), dtype=torch.int32, device=device),
    ]
