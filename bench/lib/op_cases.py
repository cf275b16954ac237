"""The table of ops: each at its shapes, with the same thing as plain PyTorch writes it, and the work that it must do.

An op's first case is its headline: a `jump16` batch with balanced sampling, or scale attention over 22 tokens.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lib.harness import DEVICE, DTYPE, ON_GPU
from lib.workloads import WORKLOADS, Workload
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from chvit_kernels import add_layer_norm, patch_embed, plan_planes, scale_attention, varlen_attention
from chvit_kernels.attention import cls_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.linear import linear
from chvit_kernels.mlp import mlp_add_layer_norm

Function = Callable[..., Any]
SCALE_PATCHES, SCALE_HEADS = 49, (12, 64)


@dataclass(frozen=True)
class Case:
    """`op`, `plain` and the further `peers` all take the `inputs`, of which those that are leaves get a gradient.

    `moved` is the least number of bytes, and `flops` the products, of both passes. `targets` holds the least value of a
    column of the table that `bench/ops.py` prints, for the first of the `backends`.
    """

    name: str
    op: Function
    plain: Function
    inputs: list[Tensor]
    moved: float
    flops: float = 0
    peers: dict[str, Function] = field(default_factory=dict)
    backends: tuple[str, ...] = ("triton",)
    targets: dict[str, float] = field(default_factory=dict)


def outputs(function: Function, inputs: list[Tensor]) -> tuple[Tensor, ...]:
    found = function(*inputs)
    return found if isinstance(found, tuple) else (found,)


def both_passes(function: Function, inputs: list[Tensor], cotangents: list[Tensor]) -> list[Tensor]:
    """The outputs, then the gradients."""
    inputs = [x.detach().requires_grad_(x.requires_grad) for x in inputs]
    found = outputs(function, inputs)
    gradients = torch.autograd.grad(found, [x for x in inputs if x.requires_grad], cotangents)
    return [*(out.detach() for out in found), *gradients]


def leaves(*shapes: tuple[int, ...], dtype: torch.dtype = DTYPE, std: float = 1.0) -> list[Tensor]:
    return [torch.randn(shape, device=DEVICE, dtype=dtype).mul_(std).requires_grad_() for shape in shapes]


def nbytes(tensors: list[Tensor]) -> int:
    return sum(x.nbytes for x in tensors)


class Batch:
    """A workload's images with the channels that they `keep`, longest first as the model packs them."""

    def __init__(self, w: Workload, keep: Tensor | None = None) -> None:
        keep = w.draw("balanced", torch.Generator().manual_seed(0)) if keep is None else keep
        self.w, self.keep = w, keep[keep.sum(1).argsort(descending=True, stable=True)]
        self.planes = plan_planes(self.keep, device=DEVICE)
        self.edges = self.planes.cu_seqlens(w.patches)
        self.host = self.edges.cpu()
        self.lengths: list[int] = self.host.diff().tolist()
        self.rows, self.heads = sum(self.lengths), (w.heads, w.dim // w.heads)
        # The number of sequences of each length.
        self.groups = {length: self.lengths.count(length) for length in self.lengths}


def _grouped(packed: Tensor, groups: dict[int, int]) -> list[Tensor]:
    """[T, ...] as a dense [sequences, length, ...] for each length."""
    parts = packed.split([length * count for length, count in groups.items()])
    return [part.unflatten(0, (count, length)) for part, (length, count) in zip(parts, groups.items(), strict=True)]


def _sdpa(qkv: Tensor, mask: Tensor | None = None) -> Tensor:
    # Split before transposing: the gradient is then stacked straight into the packed layout, with one copy.
    q, k, v = (x.transpose(1, 2) for x in qkv.unbind(2))
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).contiguous()


def _axial_mask(length: int, patches: int) -> Tensor:
    token = torch.arange(length, device=DEVICE) - 1
    plane, patch, is_cls = token // patches, token % patches, token < 0
    return (plane[:, None] == plane) | (patch[:, None] == patch) | is_cls[:, None] | is_cls


def _packed_attention(b: Batch, op: Function, masks: dict[int, Tensor]) -> Case:
    groups, inputs = b.groups, leaves((b.rows, 3, *b.heads))

    def plain(qkv: Tensor) -> Tensor:
        return torch.cat([_sdpa(group, masks.get(group.shape[1])).flatten(0, 1) for group in _grouped(qkv, groups)])

    pairs = sum(int(masks[length].sum()) if masks else length**2 for length in b.lengths)
    return Case(b.w.name, op, plain, inputs, 4 * nbytes(inputs), 3.5 * 4 * b.w.dim * pairs)


def _varlen_attention(w: Workload) -> Iterator[Case]:
    b = Batch(w)
    op = partial(varlen_attention, cu_seqlens=b.edges, max_seqlen=b.lengths[0], cu_seqlens_host=b.host)
    yield _packed_attention(b, op, {})


def _axial_attention(w: Workload) -> Iterator[Case]:
    b = Batch(w)
    op = partial(
        axial_attention, cu_seqlens=b.edges, max_seqlen=b.lengths[0], patches=w.patches, cu_seqlens_host=b.host
    )
    yield _packed_attention(b, op, {length: _axial_mask(length, w.patches) for length in b.groups})


def _cls_attention(w: Workload) -> Iterator[Case]:
    b = Batch(w)
    groups, inputs = b.groups, leaves((w.batch, *b.heads), (b.rows, 2, *b.heads))

    def plain(q: Tensor, kv: Tensor) -> Tensor:
        found = []
        for queries, group in zip(q.split(list(groups.values())), _grouped(kv, groups), strict=True):
            k, v = (x.transpose(1, 2) for x in group.unbind(2))
            found.append(F.scaled_dot_product_attention(queries[:, :, None], k, v)[:, :, 0])
        return torch.cat(found)

    op = partial(cls_attention, cu_seqlens=b.edges, cu_seqlens_host=b.host)
    yield Case(w.name, op, plain, inputs, 3 * nbytes(inputs), 3.5 * 4 * w.dim * b.rows)


def _scale_attention(w: Workload) -> Iterator[Case]:
    """A peer goes from packed qkv to a contiguous output, as a model needs, so it pays for its own copies."""

    def plain(qkv: Tensor) -> Tensor:
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        return ((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v).transpose(1, 2).contiguous()

    def by(kernel: SDPBackend, qkv: Tensor) -> Tensor:
        with sdpa_kernel(kernel):
            return _sdpa(qkv)

    kernels = {"flash": SDPBackend.FLASH_ATTENTION}
    if ON_GPU:
        kernels |= {"efficient": SDPBackend.EFFICIENT_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
    peers: dict[str, Function] = {f"SDPA {name}": partial(by, kernel) for name, kernel in kernels.items()}
    patches = 1 if w.is_toy else 2 * w.batch * SCALE_PATCHES
    for tokens, over_sdpa in (22, 2.0), (6, 2.0), (86, 1.3):
        (qkv,) = leaves((patches, tokens, 3, *SCALE_HEADS))
        # For each token and head, 4 rows move in the forward pass and 7 more in the backward.
        moved, flops = 11 * qkv.nbytes / 3, 4 * tokens * qkv.numel()
        targets = {"of the bound": 0.8, "x SDPA": over_sdpa}
        yield Case(
            f"S = {tokens}", scale_attention, plain, [qkv], moved, flops, peers, ("cuda", "triton", "torch"), targets
        )


def _patch_case(name: str, b: Batch, pixels: torch.dtype = torch.float32) -> Case:
    w, raw, counts = b.w, not pixels.is_floating_point, b.keep.sum(1)
    shape = w.batch, w.channels, w.side, w.side
    images = torch.randint(256, shape, device=DEVICE).to(pixels) if raw else torch.randn(shape, device=DEVICE)
    mean, std = (torch.full((w.channels,), value, device=DEVICE) if raw else None for value in (128.0, 64.0))
    tables = leaves((w.dim,), (w.channels, w.dim), (w.patches, w.dim), (w.dim,), dtype=torch.float32, std=0.05)
    picks = []  # For each channel count: its images [n, 1], and their channels [n, m].
    for count in counts.unique_consecutive():
        image, channel = (b.keep & (counts == count)[:, None]).nonzero().to(DEVICE).view(-1, count, 2).unbind(2)
        picks.append((image[:, :1], channel))

    def op(x: Tensor, *parameters: Any) -> Tensor:
        return patch_embed(x, b.planes, *parameters, mean=mean, std=std)  # type: ignore[misc]

    def official(x: Tensor, weight: Tensor, bias: Tensor, embed: Tensor, positions: Tensor, cls: Tensor) -> Tensor:
        """Normalise, pick the channels, convolve, add the embeddings, transpose and join CLS: a pass for each."""
        if mean is not None and std is not None:
            x = (x.float() - mean[:, None, None]) / std[:, None, None]
        found, size = [], weight.shape[1]
        for image, channel in picks:
            planes = x[image, channel][:, None].to(weight.dtype)
            tokens = F.conv3d(planes, weight[:, None, None], bias.to(weight.dtype), (1, size, size))
            tokens = (tokens + embed[channel].mT[..., None, None]).flatten(2).mT + positions.repeat(channel.shape[1], 1)
            found.append(torch.cat([cls.expand(len(image), 1, -1), tokens], 1).flatten(0, 1))
        return torch.cat(found) if len(found) > 1 else found[0]

    inputs = [images, *leaves((w.dim, w.patch, w.patch), std=0.05), *tables]
    moved = 2 * (
        images.nbytes * float(b.keep.double().mean()) + 4 * b.rows * w.dim
    )  # Pixels and tokens, once each way.
    return Case(name, op, official, inputs, moved, 4 * (b.rows - w.batch) * w.dim * w.patch**2)


def _patch_embed(w: Workload) -> Iterator[Case]:
    def one_draw(w: Workload) -> Batch:
        """Every other channel: about HCS's mean, and one draw for the batch, as the official code needs."""
        return Batch(w, (torch.arange(w.channels) % 2 == 0).expand(w.batch, -1))

    yield _patch_case(f"{w.name}, balanced", Batch(w))
    yield replace(_patch_case(w.name, one_draw(w)), targets={"of the bound": 0.8, "x eager": 2.0})
    yield _patch_case(f"{w.name}, uint16", one_draw(w), torch.uint16)
    for other in *WORKLOADS.values(), replace(WORKLOADS["jump16"], name="jump14", patch=14):
        if other.name != w.name:
            yield _patch_case(other.name, one_draw(other.sized(w.is_toy)))


def _add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x
    return F.layer_norm(total, weight.shape, weight, bias, 1e-6), total


def _stream(rows: int, width: int) -> list[Tensor]:
    """The float32 residual stream, and a norm's weight and bias."""
    return leaves((rows, width), (width,), (width,), dtype=torch.float32)


def _add_layer_norm(w: Workload) -> Iterator[Case]:
    rows = Batch(w).rows
    scale = (torch.rand(rows, device=DEVICE) > 0.1) / 0.9

    def plain(x: Tensor, *stream: Tensor) -> tuple[Tensor, Tensor]:
        normed, total = _add_norm(x * scale[:, None], *stream)
        return normed.to(x.dtype), total

    for width in w.dim, 192, 768, 1024:
        inputs = leaves((rows, width)) + _stream(rows, width)
        moved, targets = 4 * inputs[0].nbytes + 5 * inputs[1].nbytes, {"of the bound": 0.85} if width == w.dim else {}
        yield Case(f"width {width}", partial(add_layer_norm, scale=scale), plain, inputs, moved, targets=targets)


def _layer(inputs: int, width: int) -> list[Tensor]:
    return leaves((width, inputs), dtype=torch.float32, std=inputs**-0.5) + leaves((width,), dtype=torch.float32)


def _product(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.linear(x, weight.to(x.dtype), bias.to(x.dtype))


def _linear(w: Workload) -> Iterator[Case]:
    """The qkv layer."""
    (x,) = leaves((Batch(w).rows, w.dim))
    yield Case(w.name, linear, _product, [x, *_layer(w.dim, 3 * w.dim)], 9 * x.nbytes, 18 * x.numel() * w.dim)


def _mlp(w: Workload) -> Iterator[Case]:
    """With the add and the norm that follow it."""

    def plain(x: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        normed, total = _add_norm(_product(F.gelu(_product(x, *rest[:2])), *rest[2:4]), *rest[4:])
        return normed.to(x.dtype), total

    (x,) = leaves((Batch(w).rows, w.dim))
    stream = _stream(len(x), w.dim)
    inputs = [x, *_layer(w.dim, 4 * w.dim), *_layer(4 * w.dim, w.dim), *stream]
    moved = (5 + 2 * 4) * x.nbytes + 5 * stream[0].nbytes  # The hidden layer is written once, and read once.
    yield Case(w.name, mlp_add_layer_norm, plain, inputs, moved, 48 * x.numel() * w.dim)


OPS: dict[str, Callable[[Workload], Iterator[Case]]] = {
    "patch_embed": _patch_embed,
    "varlen_attention": _varlen_attention,
    "cls_attention": _cls_attention,
    "axial_attention": _axial_attention,
    "add_layer_norm": _add_layer_norm,
    "mlp": _mlp,
    "linear": _linear,
    "scale_attention": _scale_attention,
}
