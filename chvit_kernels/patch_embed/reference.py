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
    token_rows: Tensor  # [K, N]
    cls_row: Tensor  # One past the last row, for a plane that opens no sequence.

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
) -> Tensor:
    """`patch_embed` with a filter of the caller's: [T, D].

    `project(pixels, channel_ids)` takes the K planes of the plan, as normalised pixels [K, H, W] in the dtype of
    `positions` and their ids [K], and gives [K, N, D] with the bias added. A plane of padding is zeros with the id 0.
    """
    tables, no_bias = positions if positions.dim() == 3 else positions[None], torch.zeros_like(cls_token)
    no_filter = positions.new_empty(0)  # Only its dtype is read.
    sequences = planes.starts.shape[0] - 1
    given = Inputs(images, no_filter, no_bias, channel_embed, tables, cls_token, planes.table, mean, std, sequences)
    at = entries(given)
    return pack(given, at, project(pixels_of(given, at), at.channel))


def entries(given: Inputs) -> Entries:
    table, patches = given.table.long(), given.pos_embed.shape[1]
    image, plane, channel = table[:, IMAGE], table[:, PLANE], table[:, CHANNEL]
    valid = (image >= 0) & (image < given.images.shape[0]) & (plane >= 0) & (plane < given.images.shape[1])
    valid = valid & (channel >= 0) & (channel < given.channel_embed.shape[0])
    before = torch.arange(table.shape[0], device=table.device) * patches + table[:, SEQUENCE]
    return Entries(
        image * valid,
        plane * valid,
        channel * valid,
        table[:, ALONE] * (given.pos_embed.shape[0] - 1),
        valid,
        image < 0,
        before[:, None] + 1 + torch.arange(patches, device=table.device),
        torch.where(table[:, OPENS] > 0, before, given.rows),
    )


def pixels_of(given: Inputs, at: Entries) -> Tensor:
    """The normalised pixels of the kept planes, in the dtype of the filter: [K, H, W]."""
    if given.images.dtype == torch.uint16 and not given.images.is_cpu:  # Not every device can index uint16.
        pixels = given.images.view(torch.int16)[at.image, at.plane].int() & 0xFFFF
    else:
        pixels = given.images[at.image, at.plane]
    if given.mean is not None and given.std is not None:
        pixels = (pixels.to(given.wide) - at.statistic(given.mean, 0)) / at.statistic(given.std, 1)
    return torch.where(at.valid[:, None, None], pixels.to(given.weight.dtype), 0)


def patches_of(given: Inputs, at: Entries) -> Tensor:
    """The normalised patches of the kept planes: [K, N, P * P]."""
    (rows, cols), size = given.grid, given.weight.shape[1]
    pixels = pixels_of(given, at)[:, : rows * size, : cols * size]
    return pixels.unflatten(2, (cols, size)).unflatten(1, (rows, size)).transpose(2, 3).flatten(3).flatten(1, 2)


def pack(given: Inputs, at: Entries, projected: Tensor) -> Tensor:
    """Add the embeddings to the projected patches [K, N, D], and pack them with the CLS rows."""
    per_plane = given.bias.to(given.wide) + given.channel_embed.index_select(0, at.channel)
    per_plane = torch.where((at.valid | at.padding)[:, None], per_plane, torch.nan)
    tokens = projected + per_plane[:, None] + given.pos_embed.index_select(0, at.pos_table)
    tokens = tokens.masked_fill(at.padding[:, None, None], 0).flatten(0, 1).to(given.pos_embed.dtype)
    # Not `expand`: torch 2.11's compiler would write the tokens into that view of a single row.
    packed = given.cls_token.to(tokens.dtype).repeat(given.rows, 1)  # The rows that no patch fills are CLS rows.
    return packed.index_put((at.token_rows.flatten(),), tokens)
