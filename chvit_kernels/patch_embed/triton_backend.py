"""The Triton backend of `patch_embed`: buffers, tiles and grids."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.launching import Launcher, cdiv, dot_precision, tile_side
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


class _Product(Launcher):
    """A kernel that multiplies, with its tiles cut down to a small filter. `blocks` of them cover the filter's width
    and its pixels."""

    def __init__(self, kernel: Any, device: torch.device, dtype: torch.dtype, **constants: Any) -> None:
        width, side = constants["D"], constants["P"]
        padded = 1 << (side - 1).bit_length()
        tile = dict(tiles.lookup(tiles.key(kernel.fn.__name__, dtype), device))
        tile["BLOCK_D"] = min(tile["BLOCK_D"], tile_side(width))
        tile["BLOCK_K"] = min(tile["BLOCK_K"], tile_side(padded * padded))
        self.rows, self.programs = tile["BLOCK_M"], tile.pop("PROGRAMS", 0)
        self.blocks = cdiv(width, tile["BLOCK_D"]), cdiv(side * padded, tile["BLOCK_K"])
        super().__init__(kernel, device, WIDE_P=padded, **constants, **tile)


_products = tiles.cached(_Product)


def _product(kernel: Any, given: Inputs, **constants: Any) -> _Product:
    dtype, (width, side, _) = given.weight.dtype, given.weight.shape
    per_plane = given.std is not None and given.std.dim() == 2
    return _products(
        kernel, given.images.device, dtype,
        EXTRA=given.extra, D=width, P=side, PER_PLANE=per_plane, PRECISION=dot_precision(dtype), **constants,
    )  # fmt: skip


def forward(*args: Any) -> Tensor:
    given = _dense(args)
    launch = _product(patch_forward, given, TWO_TABLES=given.pos_embed.shape[0] == 2)
    out = fresh((given.rows, given.weight.shape[0]), given.pos_embed)
    launch(
        (cdiv(given.patch_rows, launch.rows) * launch.blocks[0], 1, 1),
        given.images, given.table, given.mean, given.std, *given[1:6], out, given.patches,
        *_sizes(given), given.grid[1], Strides(*given.images.stride()),
    )  # fmt: skip
    return out


def backward(d_tokens: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    given, d_tokens = _dense(args), d_tokens.contiguous()
    d_images = _d_images(d_tokens, given) if given.for_images else None
    return given.as_gradients(d_images, _d_weight(d_tokens, given), *_d_embeddings(d_tokens, given))


def _d_weight(d_tokens: Tensor, given: Inputs) -> Tensor:
    launch = _product(patch_dweight, given)
    shares = min(cdiv(launch.programs, launch.blocks[0] * launch.blocks[1]), cdiv(given.patch_rows, launch.rows))
    partial = fresh((shares, *given.weight.shape), d_tokens, torch.float32)
    launch(
        (*launch.blocks, shares),
        given.images, given.table, given.mean, given.std, given.weight, d_tokens, partial, given.patches,
        *_sizes(given), given.grid[1], Strides(*given.images.stride()),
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


@tiles.cached
def _dembed(device: torch.device, extra: int, width: int) -> tuple[Launcher, int]:
    """The launcher, and the programs to aim for."""
    tile = dict(tiles.lookup("patch_dembed", device))
    programs = tile.pop("PROGRAMS")
    # Left to itself, the assembler spills a register to stay under a round number.
    return Launcher(patch_dembed, device, EXTRA=extra, D=width, **tile, maxnreg=128), programs


def _d_embeddings(d_tokens: Tensor, given: Inputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (tables, patches, width), planes = given.pos_embed.shape, len(given.table)
    launch, programs = _dembed(d_tokens.device, given.extra, width)
    blocks = cdiv(patches, launch.constants["BLOCK_N"]), cdiv(width, launch.constants["BLOCK_D"])
    shares = min(cdiv(programs, blocks[0] * blocks[1]), planes)
    per_plane = fresh((blocks[0], planes, width), d_tokens, torch.float32)
    d_pos, d_cls = fresh((shares, 2, patches, width), per_plane), fresh((shares, *given.cls_token.shape), per_plane)
    launch((*blocks, shares), given.table, d_tokens, per_plane, d_pos, d_cls, _slots(given), *_sizes(given))
    d_channel = channel_sums(per_plane.sum(0), given.table[:, CHANNEL], len(given.channel_embed))
    return d_channel.sum(0), d_channel, d_pos.sum(0) if tables == 2 else d_pos.sum((0, 1))[None], d_cls.sum(0)


def _d_images(d_tokens: Tensor, given: Inputs) -> Tensor:
    launch, d_images = _product(patch_dimages, given), given.images.new_zeros(given.images.shape)
    launch(
        (cdiv(given.patch_rows, launch.rows), launch.blocks[1], 1),
        d_images, given.table, given.std, given.weight, d_tokens, given.patches,
        *_sizes(given), given.grid[1], Strides(*d_images.stride()),
    )  # fmt: skip
    return d_images
