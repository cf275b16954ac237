"""The patch embedding as matrix products whose one operand is read straight from the images.

Patches are numbered across planes, so a tile of them is full even where a plane has only 16. A patch's pixels are
numbered y * WIDE_P + x, with the patch width rounded up to a power of two, so that each row of pixels is one
contiguous load for any patch size. A plane that points outside the inputs is never read, and gives NaN tokens.

A plane gives V tokens. They are its N patches in order, or those that a row of `patches_ptr` [planes, V] numbers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from chvit_kernels.patch_embed import layout

_IMAGE, _PLANE, _CHANNEL = tl.constexpr(layout.IMAGE), tl.constexpr(layout.PLANE), tl.constexpr(layout.CHANNEL)
_SEQUENCE, _OPENS, _ALONE = tl.constexpr(layout.SEQUENCE), tl.constexpr(layout.OPENS), tl.constexpr(layout.ALONE)
_COLUMNS = tl.constexpr(layout.COLUMNS)

# Sizes that change with the draw, the batch or the image, and must not cause a new compilation.
_SIZES = ["planes", "sequences", "images", "depth", "channels", "V", "N", "cols"]


class Strides(NamedTuple):
    image: int
    plane: int
    y: int
    x: int


class Sizes(NamedTuple):
    planes: int  # Rows of the table
    sequences: int
    images: int
    depth: int  # Planes in an image
    channels: int
    tokens: int  # Of a plane
    patches: int  # In a plane
    extra: int  # Rows that open a sequence


class Entry(NamedTuple):
    """Rows of the table. One that is not `valid` is padding, or points outside the inputs."""

    valid: tl.tensor
    image: tl.tensor
    plane: tl.tensor
    channel: tl.tensor
    first_row: tl.tensor  # Of the plane's tokens. The extra rows lie just before it, if the plane opens a sequence.


class Pixels(NamedTuple):
    """Places within a patch."""

    y: tl.tensor
    x: tl.tensor
    inside: tl.tensor


@triton.jit
def _entry(table_ptr: tl.tensor, k: tl.tensor, sizes: Sizes) -> Entry:
    at, listed = table_ptr + k * _COLUMNS, k < sizes.planes
    image = tl.load(at + _IMAGE, listed, -1)
    plane = tl.load(at + _PLANE, listed, 0)
    channel = tl.load(at + _CHANNEL, listed, 0)
    sequence = tl.minimum(tl.maximum(tl.load(at + _SEQUENCE, listed, 0), 0), sizes.sequences - 1)
    valid = (image >= 0) & (image < sizes.images) & (plane >= 0) & (plane < sizes.depth)
    valid = valid & (channel >= 0) & (channel < sizes.channels)
    first_row = k * sizes.tokens + (sequence + 1) * sizes.extra
    return Entry(valid, image.to(tl.int64), plane.to(tl.int64), channel, first_row.to(tl.int64))


@triton.jit
def _tokens(table_ptr: tl.tensor, patches_ptr: tl.tensor, m: tl.tensor, sizes: Sizes) -> tuple:
    """For the tokens `m`, numbered across planes: the entry of each one's plane, its row, and its patch's number."""
    entry, n = _entry(table_ptr, m // sizes.tokens, sizes), m % sizes.tokens
    row = entry.first_row + n
    if patches_ptr is not None:
        n = tl.load(patches_ptr + m, entry.valid, 0)
        valid = entry.valid & (n >= 0) & (n < sizes.patches)
        entry = Entry(valid, entry.image, entry.plane, entry.channel, entry.first_row)
    return entry, row, n


@triton.jit
def _corner(entry: Entry, n: tl.tensor, cols: tl.tensor, strides: Strides, P: tl.constexpr) -> tl.tensor:
    """The offset of the first pixel of patch `n`, in a plane that is `cols` patches wide."""
    y, x = (n // cols).to(tl.int64) * P, (n % cols).to(tl.int64) * P
    return entry.image * strides.image + entry.plane * strides.plane + y * strides.y + x * strides.x


@triton.jit
def _pixels(first: tl.tensor, BLOCK_K: tl.constexpr, P: tl.constexpr, WIDE_P: tl.constexpr) -> Pixels:
    index = first + tl.arange(0, BLOCK_K)
    y, x = index // WIDE_P, index % WIDE_P
    return Pixels(y, x, (y < P) & (x < P))


@triton.jit
def _pixel_pointers(corner_ptr: tl.tensor, pixels: Pixels, strides: Strides) -> tl.tensor:
    return corner_ptr[:, None] + (pixels.y.to(tl.int64) * strides.y + pixels.x.to(tl.int64) * strides.x)[None, :]


@triton.jit
def _statistic(ptr: tl.tensor, entry: Entry, sizes: Sizes, PER_PLANE: tl.constexpr) -> tl.tensor:
    """Each patch's mean or std, as a column."""
    at = ptr + (entry.image * sizes.depth + entry.plane if PER_PLANE else entry.channel)
    return tl.load(at, entry.valid, 1.0).to(tl.float32)[:, None]


@triton.jit
def _load_patches(
    at: tl.tensor, entry: Entry, pixels: Pixels, mean_ptr: tl.tensor, std_ptr: tl.tensor, sizes: Sizes,
    PER_PLANE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [patches, pixels], normalised, and zero where there is no pixel."""
    live = entry.valid[:, None] & pixels.inside[None, :]
    patches = tl.load(at, live, 0).to(tl.float32)
    if mean_ptr is not None:
        gain = 1.0 / _statistic(std_ptr, entry, sizes, PER_PLANE)
        patches = tl.where(live, (patches - _statistic(mean_ptr, entry, sizes, PER_PLANE)) * gain, 0.0)
    return patches


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["table_ptr"])
def patch_forward(
    images_ptr: tl.tensor, table_ptr: tl.tensor, mean_ptr: tl.tensor, std_ptr: tl.tensor, weight_ptr: tl.tensor,
    bias_ptr: tl.tensor, channel_ptr: tl.tensor, pos_ptr: tl.tensor, cls_ptr: tl.tensor, out_ptr: tl.tensor,
    patches_ptr: tl.tensor, planes: int, sequences: int, images: int, depth: int, channels: int, V: int, N: int,
    cols: int, strides: Strides, EXTRA: tl.constexpr,
    D: tl.constexpr, P: tl.constexpr, WIDE_P: tl.constexpr, PER_PLANE: tl.constexpr, PRECISION: tl.constexpr,
    TWO_TABLES: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_M patches by BLOCK_D features. It reads their pixels, and writes their finished tokens and
    # the extra rows of any sequence that starts among them. Programs of the same patches adjoin, and share the cache.
    across: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    m = tl.program_id(0) // across * BLOCK_M + tl.arange(0, BLOCK_M)
    d = tl.program_id(0) % across * BLOCK_D + tl.arange(0, BLOCK_D)
    k = m // V
    sizes = Sizes(planes, sequences, images, depth, channels, V, N, EXTRA)
    entry, row, n = _tokens(table_ptr, patches_ptr, m, sizes)
    corner_ptr = images_ptr + _corner(entry, n, cols, strides, P)
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for first in range(0, P * WIDE_P, BLOCK_K):
        pixels = _pixels(first, BLOCK_K, P, WIDE_P)
        weight_at = weight_ptr + d[None, :] * (P * P) + (pixels.y * P + pixels.x)[:, None]
        weight = tl.load(weight_at, pixels.inside[:, None] & (d < D)[None, :], 0.0)
        at = _pixel_pointers(corner_ptr, pixels, strides)
        patches = _load_patches(at, entry, pixels, mean_ptr, std_ptr, sizes, PER_PLANE).to(weight.dtype)
        acc = tl.dot(patches, weight, acc, input_precision=PRECISION)

    live = entry.valid[:, None] & (d < D)[None, :]
    position = n
    if TWO_TABLES:
        position += tl.where(tl.load(table_ptr + k * _COLUMNS + _ALONE, entry.valid, 0) != 0, N, 0)
    acc += tl.load(bias_ptr + d, d < D, 0.0).to(tl.float32)[None, :]
    acc += tl.load(channel_ptr + entry.channel[:, None] * D + d[None, :], live, 0.0).to(tl.float32)
    acc += tl.load(pos_ptr + position.to(tl.int64)[:, None] * D + d[None, :], live, 0.0).to(tl.float32)
    acc = tl.where(entry.valid[:, None], acc, tl.where(entry.image < 0, 0.0, float("nan"))[:, None])
    tokens_at = out_ptr + row[:, None] * D + d[None, :]
    tl.store(tokens_at, acc, (k < planes)[:, None] & (d < D)[None, :])
    opens = tl.load(table_ptr + k * _COLUMNS + _OPENS, (k < planes) & (m % V == 0), 0) != 0
    for e in range(EXTRA):
        extra = tl.broadcast_to(tl.load(cls_ptr + e * D + d, d < D, 0.0)[None, :], [BLOCK_M, BLOCK_D])
        tl.store(tokens_at + (e - EXTRA) * D, extra, opens[:, None] & (d < D)[None, :])


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["table_ptr"])
def patch_dweight(
    images_ptr: tl.tensor, table_ptr: tl.tensor, mean_ptr: tl.tensor, std_ptr: tl.tensor, weight_ptr: tl.tensor,
    d_tokens_ptr: tl.tensor, partial_ptr: tl.tensor,
    patches_ptr: tl.tensor, planes: int, sequences: int, images: int, depth: int, channels: int, V: int, N: int,
    cols: int, strides: Strides, EXTRA: tl.constexpr,
    D: tl.constexpr, P: tl.constexpr, WIDE_P: tl.constexpr, PER_PLANE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_D by BLOCK_K of the filter's gradient, over one share of the patches. It writes a partial
    # sum of its own, so the result does not depend on the order in which programs run.
    d = tl.program_id(0) * BLOCK_D + tl.arange(0, BLOCK_D)
    pixels = _pixels(tl.program_id(1) * BLOCK_K, BLOCK_K, P, WIDE_P)
    share = tl.program_id(2)
    sizes = Sizes(planes, sequences, images, depth, channels, V, N, EXTRA)
    dtype: tl.constexpr = weight_ptr.dtype.element_ty
    acc = tl.zeros([BLOCK_D, BLOCK_K], tl.float32)
    for first in range(share * BLOCK_M, planes * V, tl.num_programs(2) * BLOCK_M):
        entry, row, n = _tokens(table_ptr, patches_ptr, first + tl.arange(0, BLOCK_M), sizes)
        corner_ptr = images_ptr + _corner(entry, n, cols, strides, P)
        at = _pixel_pointers(corner_ptr, pixels, strides)
        patches = _load_patches(at, entry, pixels, mean_ptr, std_ptr, sizes, PER_PLANE).to(dtype)
        # Read as its transpose: behind a cast and tl.trans, the pipeliner would copy it four bytes at a time.
        d_tokens_at = d_tokens_ptr + row[None, :] * D + d[:, None]
        d_tokens = tl.load(d_tokens_at, entry.valid[None, :] & (d < D)[:, None], 0.0)
        acc = tl.dot(d_tokens.to(dtype), patches, acc, input_precision=PRECISION)
    partial_at = partial_ptr + (share.to(tl.int64) * D + d[:, None]) * (P * P) + (pixels.y * P + pixels.x)[None, :]
    tl.store(partial_at, acc, (d < D)[:, None] & pixels.inside[None, :])


@triton.jit(do_not_specialize=_SIZES[:-1], do_not_specialize_on_alignment=["table_ptr"])
def patch_dembed(
    table_ptr: tl.tensor, d_tokens_ptr: tl.tensor, per_plane_ptr: tl.tensor, d_pos_ptr: tl.tensor, d_cls_ptr: tl.tensor,
    slots_ptr: tl.tensor, planes: int, sequences: int, images: int, depth: int, channels: int, V: int, N: int,
    EXTRA: tl.constexpr, D: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_N positions by BLOCK_D features, over one share of the planes. It sums the gradient over
    # planes, for each position table and for the extra rows, and over its positions, for each plane. Where patches are
    # chosen, `slots_ptr` [planes, N] says which of its plane's tokens each one is, or -1.
    sizes = Sizes(planes, sequences, images, depth, channels, V, N, EXTRA)
    strip, share = tl.program_id(0), tl.program_id(2)
    n = strip * BLOCK_N + tl.arange(0, BLOCK_N)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    inside = (n < N)[:, None] & (d < D)[None, :]
    d_shared = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    d_alone = tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    for index in range(share, planes, tl.num_programs(2)):
        k = tl.cast(index, tl.int32)
        entry = _entry(table_ptr, k, sizes)
        # Conditions go in as bounds: Triton 3.9's interpreter cannot spread a scalar one over a mask.
        slot = n if slots_ptr is None else tl.load(slots_ptr + k.to(tl.int64) * N + n, n < N, -1)
        live = inside & ((slot >= 0) & (slot < tl.where(entry.valid, V, 0)))[:, None]
        d_tokens = tl.load(d_tokens_ptr + (entry.first_row + slot)[:, None] * D + d[None, :], live, 0.0)
        d_tokens = d_tokens.to(tl.float32)
        alone = tl.load(table_ptr + k * _COLUMNS + _ALONE) != 0
        d_shared += tl.where(alone, 0.0, d_tokens)
        d_alone += tl.where(alone, d_tokens, 0.0)
        tl.store(per_plane_ptr + (strip.to(tl.int64) * planes + k) * D + d, tl.sum(d_tokens, 0), d < D)
    at = d_pos_ptr + (share.to(tl.int64) * 2 * N + n)[:, None] * D + d[None, :]
    tl.store(at, d_shared, inside)
    tl.store(at + N.to(tl.int64) * D, d_alone, inside)  # type: ignore[attr-defined]
    for e in range(strip, EXTRA, tl.num_programs(0)):  # The strips share out the extra rows.
        d_extra = tl.zeros([BLOCK_D], tl.float32)
        for index in range(share, planes, tl.num_programs(2)):
            k = tl.cast(index, tl.int32)
            opens = tl.load(table_ptr + k * _COLUMNS + _OPENS) != 0
            row = _entry(table_ptr, k, sizes).first_row - EXTRA + e
            d_extra += tl.load(d_tokens_ptr + row * D + d, d < tl.where(opens, D, 0), 0.0).to(tl.float32)
        tl.store(d_cls_ptr + (share * EXTRA + e) * D + d, d_extra, d < D)


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=["table_ptr"])
def patch_dimages(
    d_images_ptr: tl.tensor, table_ptr: tl.tensor, std_ptr: tl.tensor, weight_ptr: tl.tensor, d_tokens_ptr: tl.tensor,
    patches_ptr: tl.tensor, planes: int, sequences: int, images: int, depth: int, channels: int, V: int, N: int,
    cols: int, strides: Strides, EXTRA: tl.constexpr,
    D: tl.constexpr, P: tl.constexpr, WIDE_P: tl.constexpr, PER_PLANE: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # A program owns BLOCK_K pixels of BLOCK_M patches, and writes their gradient into an image of zeros.
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    sizes = Sizes(planes, sequences, images, depth, channels, V, N, EXTRA)
    pixels = _pixels(tl.program_id(1) * BLOCK_K, BLOCK_K, P, WIDE_P)
    entry, row, n = _tokens(table_ptr, patches_ptr, m, sizes)
    acc = tl.zeros([BLOCK_M, BLOCK_K], tl.float32)
    for first in range(0, D, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)
        weight_at = weight_ptr + d[:, None] * (P * P) + (pixels.y * P + pixels.x)[None, :]
        weight = tl.load(weight_at, (d < D)[:, None] & pixels.inside[None, :], 0.0)
        d_tokens_at = d_tokens_ptr + row[:, None] * D + d[None, :]
        d_tokens = tl.load(d_tokens_at, entry.valid[:, None] & (d < D)[None, :], 0.0)
        acc = tl.dot(d_tokens.to(weight.dtype), weight, acc, input_precision=PRECISION)
    if std_ptr is not None:
        acc /= _statistic(std_ptr, entry, sizes, PER_PLANE)
    corner_ptr = d_images_ptr + _corner(entry, n, cols, strides, P)
    tl.store(_pixel_pointers(corner_ptr, pixels, strides), acc, entry.valid[:, None] & pixels.inside[None, :])
