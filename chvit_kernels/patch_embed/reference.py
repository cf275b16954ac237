"""The patch embedding, as the formula reads. It reads no value on the host, so it can be traced."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from chvit_kernels.patch_embed.layout import ALONE, CHANNEL, IMAGE, OPENS, PLANE, SEQUENCE, Inputs, Planes


class Entries(NamedTuple):
    """The table's columns as safe indices, [K]. A plane is `valid`, or `padding`, or else points outside the inputs."""

    image: Tensor
    plane: Tensor
    channel: Tensor
    pos_table: Tensor
    valid: Tensor
    padding: Tensor
    token_rows: Tensor  # [K, V]
    cls_row: Tensor  # One past the last row, for a plane that opens no sequence.
    patch: Tensor | None  # [K, V], where patches are chosen

    def statistic(self, values: Tensor, otherwise: float) -> Tensor:
        """Each plane's mean or std, [K, 1, 1], from one value per channel id or one per plane of the images."""
        own = values[self.channel] if values.dim() == 1 else values[self.image, self.plane]
        return torch.where(self.valid, own, otherwise)[:, None, None]


def patch_embed(given: Inputs) -> Tensor:
    at = entries(given)
    return pack(given, at, patches_of(given, at) @ given.weight.flatten(1).T)


def embed_with(
    project: Callable[[Tensor, Tensor], Tensor],
    images: Tensor,
    planes: Planes,
    channel_embed: Tensor,
    positions: Tensor,
    cls_token: Tensor,
    *,
    mean: Tensor | None = None,
    std: Tensor | None = None,
    patches: Tensor | None = None,
    patch_size: int = 0,
) -> Tensor:
    """`patch_embed` with a filter of the caller's: [T, D].

    `project(pixels, channel_ids)` takes the K planes of the plan, as normalised pixels [K, H, W] in the dtype of
    `positions` and their ids [K], and gives [K, N, D] with the bias added. A plane of padding is zeros with the id 0.
    With `patches`, which need `patch_size`, it takes each plane's chosen patches side by side, [K, P, V * P].
    """
    tables, no_bias = positions if positions.dim() == 3 else positions[None], cls_token.new_zeros(())
    no_filter = positions.new_empty(0, patch_size, patch_size)  # Only its dtype and its side are read.
    layout = planes.table, mean, std, planes.starts.shape[0] - 1, patches
    given = Inputs(images, no_filter, no_bias, channel_embed, tables, cls_token, *layout)
    at = entries(given)
    return pack(given, at, project(pixels_of(given, at), at.channel))


def entries(given: Inputs) -> Entries:
    table, patches = given.table.long(), given.per_plane
    image, plane, channel = table[:, IMAGE], table[:, PLANE], table[:, CHANNEL]
    valid = (image >= 0) & (image < given.images.shape[0]) & (plane >= 0) & (plane < given.images.shape[1])
    valid = valid & (channel >= 0) & (channel < given.channel_embed.shape[0])
    if given.patches is not None:
        valid = valid & ((given.patches >= 0) & (given.patches < given.pos_embed.shape[1])).all(1)
    before = torch.arange(table.shape[0], device=table.device) * patches + table[:, SEQUENCE] * given.extra
    return Entries(
        image * valid,
        plane * valid,
        channel * valid,
        table[:, ALONE] * (given.pos_embed.shape[0] - 1),
        valid,
        image < 0,
        before[:, None] + given.extra + torch.arange(patches, device=table.device),
        torch.where(table[:, OPENS] > 0, before, given.rows),
        None if given.patches is None else given.patches.long() * valid[:, None],
    )


def _read(images: Tensor, given: Inputs, at: Entries) -> Tensor:
    """The kept planes [K, H, W], or their chosen patches side by side, [K, P, V * P]."""
    if at.patch is None:
        return images[at.image, at.plane]
    (rows, cols), size = given.grid, given.weight.shape[1]
    tiled = images[:, :, : rows * size, : cols * size].unflatten(3, (cols, size)).unflatten(2, (rows, size))
    chosen = tiled.transpose(3, 4)[at.image[:, None], at.plane[:, None], at.patch // cols, at.patch % cols]
    return chosen.transpose(1, 2).flatten(2)


def pixels_of(given: Inputs, at: Entries) -> Tensor:
    """What `_read` gives, normalised and in the dtype of the filter."""
    if given.images.dtype == torch.uint16 and not given.images.is_cpu:  # Not every device can index uint16.
        pixels = _read(given.images.view(torch.int16), given, at).int() & 0xFFFF
    else:
        pixels = _read(given.images, given, at)
    if given.mean is not None and given.std is not None:
        pixels = (pixels.to(given.wide) - at.statistic(given.mean, 0)) / at.statistic(given.std, 1)
    return torch.where(at.valid[:, None, None], pixels.to(given.weight.dtype), 0)


def as_patches(planes: Tensor, size: int) -> Tensor:
    """[K, H, W] -> [K, N, size * size]. Pixels past the last whole patch are dropped."""
    rows, cols = planes.shape[1] // size, planes.shape[2] // size
    planes = planes[:, : rows * size, : cols * size]
    return planes.unflatten(2, (cols, size)).unflatten(1, (rows, size)).transpose(2, 3).flatten(3).flatten(1, 2)


def patches_of(given: Inputs, at: Entries) -> Tensor:
    """The normalised patches of the kept planes: [K, V, P * P]."""
    return as_patches(pixels_of(given, at), given.weight.shape[1])


def pack(given: Inputs, at: Entries, projected: Tensor) -> Tensor:
    """Add the embeddings to the projected patches [K, V, D], and pack them with the extra rows."""
    per_plane = given.bias.to(given.wide) + given.channel_embed.index_select(0, at.channel)
    per_plane = torch.where((at.valid | at.padding)[:, None], per_plane, torch.nan)
    if at.patch is None:
        positions = given.pos_embed.index_select(0, at.pos_table)
    else:
        positions = given.pos_embed[at.pos_table[:, None], at.patch]
    tokens = projected + per_plane[:, None] + positions
    tokens = tokens.masked_fill(at.padding[:, None, None], 0).flatten(0, 1).to(given.pos_embed.dtype)
    # Not `expand`: torch 2.11's compiler would write the tokens into that view of a single row.
    extras = given.cls_token.to(tokens.dtype)
    if given.extra == 1:
        packed = extras.repeat(given.rows, 1)  # The rows that no patch fills are CLS rows.
    else:  # Those that no patch fills go through the extra rows in turn.
        unfilled = at.image.new_ones(given.rows).index_fill(0, at.token_rows.flatten(), 0)
        packed = extras.index_select(0, (unfilled.cumsum(0) - 1) % given.extra)
    return packed.index_put((at.token_rows.flatten(),), tokens)
