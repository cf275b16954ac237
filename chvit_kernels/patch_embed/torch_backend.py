"""The torch backend of `patch_embed`."""

import torch
from torch import Tensor

from chvit_kernels.patch_embed.layout import Inputs
from chvit_kernels.patch_embed.reference import entries, patch_embed, patches_of
from chvit_kernels.runtime import without_autocast


@without_autocast
def forward(*args: Tensor) -> Tensor:
    return patch_embed(Inputs(*args)).contiguous()  # type: ignore[arg-type]


def channel_sums(per_plane: Tensor, channel: Tensor, channels: int) -> Tensor:
    """[K, D] summed by channel id. A product with a one-hot matrix is deterministic, and float64 escapes TF32."""
    exact = torch.float32 if per_plane.is_mps else torch.float64
    member = channel == torch.arange(channels, device=channel.device)[:, None]
    return (member.to(exact) @ per_plane.to(exact)).to(per_plane.dtype)


@without_autocast
def backward(d_tokens: Tensor, *args: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of images (None unless asked for), weight, bias, channel_embed, pos_embed and cls_token."""
    given = Inputs(*args)  # type: ignore[arg-type]
    at, weight, d_tokens = entries(given), given.weight, d_tokens.to(given.wide)
    d_patch = torch.where(at.valid[:, None, None], d_tokens[at.token_rows], 0)
    d_weight = d_patch.flatten(0, 1).to(weight.dtype).T @ patches_of(given, at).flatten(0, 1)
    per_plane = d_patch.sum(1)
    if at.patch is not None:  # From here on, a patch that was not chosen is one whose gradient is zero.
        whole = d_patch.new_zeros(len(d_patch), *given.pos_embed.shape[1:])
        d_patch = whole.scatter_(1, at.patch[:, :, None].expand_as(d_patch), d_patch)
    d_pos = [(d_patch * (at.pos_table == which)[:, None, None]).sum(0) for which in range(len(given.pos_embed))]
    extra_rows = at.cls_row[:, None] + torch.arange(given.extra, device=d_tokens.device)
    d_cls = torch.where((extra_rows < given.rows)[..., None], d_tokens[extra_rows.clamp(max=given.rows - 1)], 0)
    d_cls = d_cls.sum(0).view(given.cls_token.shape)
    d_images = None
    if given.for_images:
        d_images = given.images.new_zeros(given.images.shape)
        (rows, cols), size = given.grid, weight.shape[1]
        d_planes = (d_patch.to(weight.dtype) @ weight.flatten(1)).view(-1, rows, cols, size, size).transpose(2, 3)
        d_planes = d_planes.flatten(3).flatten(1, 2)
        if given.std is not None:
            d_planes = d_planes / at.statistic(given.std, 1)
        d_images[:, :, : rows * size, : cols * size].index_put_((at.image, at.plane), d_planes.to(d_images.dtype), True)
    d_channel = channel_sums(per_plane, at.channel, len(given.channel_embed))
    d_weight = d_weight.view(weight.shape)
    return given.as_gradients(d_images, d_weight, per_plane.sum(0), d_channel, torch.stack(d_pos), d_cls)
