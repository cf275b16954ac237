"""`patch_embed`: its checks, and its backends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.backends import Backend, accepts_all, lazy_backend
from chvit_kernels.checks import check_devices, check_float, check_shape, check_tensor
from chvit_kernels.op import Op, needs_gradient
from chvit_kernels.patch_embed import reference, torch_backend
from chvit_kernels.patch_embed.layout import COLUMNS, Inputs, Planes, check_table, plan_planes
from chvit_kernels.runtime import autocast_dtype, bucket, cast, triton_declines
from chvit_kernels.trial import Maker

_OP = "patch_embed"
RAW_DTYPES = (torch.uint8, torch.uint16)


def patch_embed(
    images: Tensor,
    planes: Planes,
    weight: Tensor,
    bias: Tensor | None,
    channel_embed: Tensor,
    pos_embed: Tensor,
    cls_token: Tensor,
    *,
    mean: Tensor | None = None,
    std: Tensor | None = None,
    patches: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Embed the kept planes of images [B, C, H, W] as packed tokens [T, D], in the dtype of `pos_embed`.

    `planes` comes from `plan_planes`. Each image gives `cls_token`, one row [D] or several [E, D], then for each kept
    plane and each of its N patches `weight . patch + bias + channel_embed[id] + pos_embed[n]`. `weight` is [D, P, P],
    and sets the precision of the product unless autocast does. `pos_embed` is [N, D], or [2, N, D] where the second
    table serves images that keep one plane. `mean` and `std` are constants, one per channel id, or [B, C] for one per
    plane of `images`; uint8 and uint16 pixels need them.

    With `patches`, int32 [K, V], the k-th kept plane gives only those V different patches, in that order. The pixels of
    the others are never read.
    """
    if bias is None:
        check_float(_OP, "weight", weight)
        bias = weight.new_zeros(weight.shape[:1])
    _check(images, planes, weight, bias, channel_embed, pos_embed, cls_token, mean, std)
    if patches is not None:
        _check_patches(patches, planes, pos_embed.shape[-2])
    backend = OP.request(backend, images, weight, bias, channel_embed, pos_embed, cls_token)
    given = Inputs(
        images,
        cast(weight, autocast_dtype(weight)),
        bias,
        channel_embed,
        pos_embed if pos_embed.dim() == 3 else pos_embed[None],
        cls_token,
        planes.table,
        None if mean is None else mean.detach(),
        None if std is None else std.detach(),
        planes.starts.shape[0] - 1,
        patches,
        needs_gradient([images]),
    )
    if backend != "reference":
        return OP(*given, backend)
    check_table(given)
    return reference.patch_embed(given)


def _check(
    images: Tensor,
    planes: Planes,
    weight: Tensor,
    bias: Tensor,
    channel_embed: Tensor,
    pos_embed: Tensor,
    cls_token: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
) -> None:
    check_tensor(_OP, "images", images)
    if images.dim() != 4:
        raise ValueError(f"{_OP}: images has shape {list(images.shape)}; it needs [B, C, H, W]")
    if not images.is_floating_point() and images.dtype not in RAW_DTYPES:
        raise TypeError(f"{_OP}: images is {images.dtype}; it needs floating-point, uint8 or uint16 pixels")
    if (mean is None) != (std is None) or (mean is None and images.dtype in RAW_DTYPES):
        got = "only one of mean and std" if (mean is None) != (std is None) else f"{images.dtype} images alone"
        raise ValueError(f"{_OP}: it got {got}; it needs both mean and std, one value per channel")
    if not isinstance(planes, Planes) or planes.table.dtype != torch.int32 or planes.table.shape[1:] != (COLUMNS,):
        raise TypeError(f"{_OP}: planes is a {type(planes).__name__}; it needs the result of plan_planes")
    for name, x in ("weight", weight), ("channel_embed", channel_embed), ("pos_embed", pos_embed):
        check_float(_OP, name, x)
    if weight.dim() != 3 or weight.shape[1] != weight.shape[2] or weight.numel() == 0:
        raise ValueError(f"{_OP}: weight has shape {list(weight.shape)}; it needs [D, P, P]")
    width, size = weight.shape[:2]
    height, breadth = images.shape[2:]
    if height < size or breadth < size:
        raise ValueError(f"{_OP}: images are {height} x {breadth}; they need at least one patch of {size} x {size}")
    if channel_embed.dim() != 2 or channel_embed.shape[1] != width or channel_embed.shape[0] == 0:
        raise ValueError(f"{_OP}: channel_embed has shape {list(channel_embed.shape)}; it needs [channels, {width}]")
    table = (height // size) * (breadth // size), width
    check_shape(_OP, "pos_embed", pos_embed, (2, *table) if pos_embed.dim() == 3 else table)
    check_shape(_OP, "bias", bias, (width,))
    check_float(_OP, "cls_token", cls_token)
    check_shape(_OP, "cls_token", cls_token, (max(1, cls_token.shape[0]), width) if cls_token.dim() == 2 else (width,))
    if mean is not None and std is not None:
        check_float(_OP, "mean", mean)
        check_shape(_OP, "mean", mean, images.shape[:2] if mean.dim() == 2 else channel_embed.shape[:1])
        check_shape(_OP, "std", std, mean.shape)
    check_devices(_OP, weight=weight, images=images, planes=planes.table, bias=bias, cls_token=cls_token)
    check_devices(_OP, weight=weight, channel_embed=channel_embed, pos_embed=pos_embed, mean=mean, std=std)


def _check_patches(patches: Tensor, planes: Planes, count: int) -> None:
    check_tensor(_OP, "patches", patches)
    if patches.dtype != torch.int32:
        raise TypeError(f"{_OP}: patches is {patches.dtype}; it needs torch.int32")
    if patches.dim() != 2 or patches.shape[0] != planes.table.shape[0] or not 1 <= patches.shape[1] <= count:
        needed = f"[{planes.table.shape[0]}, V], with 1 to {count} patch numbers for each kept plane"
        raise ValueError(f"{_OP}: patches has shape {list(patches.shape)}; it needs {needed}")
    check_devices(_OP, planes=planes.table, patches=patches)


def _arguments(*inputs: Any) -> Inputs:
    given = Inputs(*inputs)
    check_table(given)
    return given


def _empty(*inputs: Any) -> Tensor:
    given = Inputs(*inputs)
    return given.pos_embed.new_empty((given.rows, given.weight.shape[0]))


def _triton_declines(*args: Any) -> str | None:
    given = Inputs(*args)
    if given.rows >= 2**31:
        return f"there are {given.rows} tokens, and it takes fewer than 2^31"
    # Pixels of any dtype are converted as they are read, but the interpreter misreads bfloat16 ones.
    pixels = [given.images.dtype] if given.images.dtype == torch.bfloat16 else []
    return triton_declines(given.images.device, *(x.dtype for x in given[1:6]), *pixels)  # type: ignore[union-attr]


def _shape_class(*args: Any) -> str:
    given = Inputs(*args)
    pixels = f"{given.images.dtype}{'' if given.images.stride(3) == 1 else ', strided'}"
    pixels += "" if given.patches is None else ", chosen patches"
    pixels += ", with their gradient" * given.for_images
    return f"{pixels}, filter {given.weight.dtype} {list(given.weight.shape)}, ~{bucket(given.rows)} tokens"


def _sample(make: Maker, *args: Any) -> Sequence[Any]:
    """Two or more images, of which the first keeps one plane and the others all."""
    like = Inputs(*args)
    (width, side, _), (_, depth, height, breadth) = like.weight.shape, like.images.shape
    planes = make.rows(len(like.table), 8 * (height * breadth + like.per_plane * width))
    depth = min(depth, len(like.channel_embed), max(2, planes // 2))
    keep = torch.ones(max(2, planes // depth), depth, dtype=torch.bool, device="cpu")
    keep[0, 1:] = False
    table, patches = plan_planes(keep, device=make.device).table, None
    if like.patches is not None:
        patches = make.normal(torch.float32, len(table), like.pos_embed.shape[1]).argsort(1)[:, : like.per_plane].int()

    raw, shape = like.images.dtype in RAW_DTYPES, (*keep.shape, height, breadth)
    spread = 30 if raw else 1
    images = make.normal(torch.float32 if raw else like.images.dtype, *shape)
    images = images.abs_().mul_(spread).to(like.images.dtype) if raw else images
    mean, std = (
        None if x is None else spread * (1 + make.normal(x.dtype, *(keep if x.dim() == 2 else x).shape).abs())
        for x in (like.mean, like.std)
    )
    parameters = make.like(like.weight) / side, *map(make.like, like[2:6])  # type: ignore[arg-type]
    given = Inputs(images, *parameters, table, mean, std, len(keep), patches, like.for_images)  # type: ignore
    return make.normal(like.pos_embed.dtype, given.rows, width), *given


def _examples(device: torch.device, dtype: torch.dtype) -> Sequence[Inputs]:
    """Floating-point pixels with their gradient; then raw ones, with statistics by channel and by plane."""
    planes = plan_planes(torch.tensor([[True, False, True], [False, True, False]]), device=device)
    images, weight = torch.zeros(2, 3, 32, 48, device=device), torch.zeros(64, 16, 16, device=device, dtype=dtype)
    bias, channel, pos = (torch.zeros(*shape, 64, device=device) for shape in ((), (3,), (2, 6)))
    rest, by_channel, by_plane = (weight, bias, channel, pos, bias, planes.table), channel[:, 0], images[:, :, 0, 0]
    return [
        Inputs(images, *rest, None, None, 2, for_images=True),
        Inputs(images.to(torch.uint8), *rest, by_channel, by_channel, 2),
        Inputs(images.to(torch.uint16), *rest, by_plane, by_plane, 2),
    ]


OP = Op(
    _OP,
    "Tensor images, Tensor weight, Tensor bias, Tensor channel_embed, Tensor pos_embed, Tensor cls_token, "
    "Tensor table, Tensor? mean, Tensor? std, SymInt sequences, Tensor? patches, bool for_images",
    _empty,
    arguments=_arguments,
    gradients=6,
    differentiated=lambda images, *rest: (images if rest[-1] else None, *rest),
    backends={
        "triton": lazy_backend("chvit_kernels.patch_embed.triton_backend", _triton_declines),
        "torch": Backend(accepts_all, torch_backend.forward, torch_backend.backward),
    },
    shape_class=_shape_class,
    sample=_sample,
    examples=_examples,
)
