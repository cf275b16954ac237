"""The Triton backend of `patch_embed`: buffers, tiles and grids."""

from typing import Any

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.launching import dot_precision, on_device
from chvit_kernels.patch_embed.kernels import Strides, patch_dembed, patch_dimages, patch_dweight, patch_forward
from chvit_kernels.patch_embed.layout import CHANNEL, Inputs
from chvit_kernels.patch_embed.torch_backend import channel_sums
from chvit_kernels.runtime import fresh


def _dense(args: tuple[Any, ...]) -> Inputs:
    """The images keep their strides; the rest is small."""
    return Inputs(args[0], *(x.contiguous() if isinstance(x, Tensor) else x for x in args[1:]))  # type: ignore


def _sizes(given: Inputs) -> tuple[int, ...]:
    return (
        len(given.table),
        given.sequences,
        *given.images.shape[:2],
        len(given.channel_embed),
        given.per_plane,
        given.pos_embed.shape[1],
    )


def _product(kernel: str, given: Inputs) -> dict[str, Any]:
    """The constants of a kernel that multiplies, with its tiles cut down to a small filter."""
    width, size = given.weight.shape[:2]
    wide = triton.next_power_of_2(size)
    tile = dict(tiles.lookup(tiles.key(kernel, given.weight.dtype), given.images.device))
    tile["BLOCK_D"] = min(tile["BLOCK_D"], max(16, triton.next_power_of_2(width)))
    tile["BLOCK_K"] = min(tile["BLOCK_K"], max(16, wide * wide))
    per_plane = given.std is not None and given.std.dim() == 2
    return {
        "EXTRA": given.extra,
        "D": width,
        "P": size,
        "WIDE_P": wide,
        "PER_PLANE": per_plane,
        "PRECISION": dot_precision(given.weight.dtype),
        **tile,
    }


def _pixel_blocks(constants: dict[str, Any]) -> int:
    return triton.cdiv(constants["P"] * constants["WIDE_P"], constants["BLOCK_K"])


def forward(*args: Any) -> Tensor:
    given = _dense(args)
    constants = _product("patch_forward", given)
    out = fresh((given.rows, constants["D"]), given.pos_embed)
    blocks = triton.cdiv(given.patch_rows, constants["BLOCK_M"])
    with on_device(out):
        patch_forward[(blocks * triton.cdiv(constants["D"], constants["BLOCK_D"]),)](
            given.images, given.table, given.mean, given.std, *given[1:6], out, given.patches,
            *_sizes(given), given.grid[1], Strides(*given.images.stride()),
            TWO_TABLES=len(given.pos_embed) == 2, **constants,
        )  # fmt: skip
    return out


def backward(d_tokens: Tensor, for_images: bool, *args: Any) -> tuple[Tensor, ...]:
    given, d_tokens = _dense(args), d_tokens.contiguous()
    with on_device(d_tokens):
        d_images = _d_images(d_tokens, given) if for_images else given.images.new_empty(0)
        return d_images, _d_weight(d_tokens, given), *_d_embeddings(d_tokens, given)


def _d_weight(d_tokens: Tensor, given: Inputs) -> Tensor:
    constants = _product("patch_dweight", given)
    blocks = triton.cdiv(constants["D"], constants["BLOCK_D"]), _pixel_blocks(constants)
    wanted = triton.cdiv(constants.pop("PROGRAMS"), blocks[0] * blocks[1])
    shares = min(wanted, triton.cdiv(given.patch_rows, constants["BLOCK_M"]))
    partial = fresh((shares, *given.weight.shape), d_tokens, torch.float32)
    patch_dweight[(*blocks, shares)](
        given.images, given.table, given.mean, given.std, given.weight, d_tokens, partial, given.patches,
        *_sizes(given), given.grid[1], Strides(*given.images.stride()), **constants,
    )  # fmt: skip
    return partial.sum(0)


def _slots(given: Inputs) -> Tensor | None:
    """int32 [K, N]: which of its plane's tokens each patch is, or -1. With it, a position's gradient has one writer."""
    if given.patches is None:
        return None
    chosen, count = given.patches, given.pos_embed.shape[1]
    places = torch.where((chosen >= 0) & (chosen < count), chosen, count).long()  # A bad number goes to a spare column.
    slot = torch.arange(given.per_plane, dtype=torch.int32, device=chosen.device).expand_as(chosen)
    return chosen.new_full((len(chosen), count + 1), -1).scatter_(1, places, slot)[:, :count].contiguous()


def _d_embeddings(d_tokens: Tensor, given: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tile = dict(tiles.lookup("patch_dembed", d_tokens.device))
    (tables, patches, width), planes = given.pos_embed.shape, len(given.table)
    blocks = triton.cdiv(patches, tile["BLOCK_N"]), triton.cdiv(width, tile["BLOCK_D"])
    shares = min(triton.cdiv(tile.pop("PROGRAMS"), blocks[0] * blocks[1]), planes)
    per_plane = fresh((blocks[0], planes, width), d_tokens, torch.float32)
    d_pos, d_cls = fresh((shares, 2, patches, width), per_plane), fresh((shares, *given.cls_token.shape), per_plane)
    patch_dembed[(*blocks, shares)](
        given.table, d_tokens, per_plane, d_pos, d_cls, _slots(given), *_sizes(given),
        EXTRA=given.extra, D=width, **tile,
        maxnreg=128,  # Left to itself, the assembler spills a register to stay under a round number.
    )  # fmt: skip
    d_channel = channel_sums(per_plane.sum(0), given.table[:, CHANNEL], len(given.channel_embed))
    return d_channel.sum(0), d_channel, d_pos.sum(0) if tables == 2 else d_pos.sum((0, 1))[None], d_cls.sum(0)


def _d_images(d_tokens: Tensor, given: Inputs) -> Tensor:
    constants = _product("patch_dimages", given)
    d_images = given.images.new_zeros(given.images.shape)
    patch_dimages[triton.cdiv(given.patch_rows, constants["BLOCK_M"]), _pixel_blocks(constants)](
        d_images, given.table, given.std, given.weight, d_tokens, given.patches,
        *_sizes(given), given.grid[1], Strides(*d_images.stride()), **constants,
    )  # fmt: skip
    return d_images
