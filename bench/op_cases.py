"""Each op at its headline shape: a `jump16` batch with balanced sampling, and scale attention over 22 tokens."""

from collections.abc import Callable

import torch
from harness import DEVICE, DTYPE
from torch import Tensor
from workloads import Workload

from chvit_kernels import add_layer_norm, patch_embed, plan_planes, scale_attention, varlen_attention
from chvit_kernels.attention import cls_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.linear import linear
from chvit_kernels.mlp import mlp_add_layer_norm
from chvit_kernels.patch_embed.layout import Planes

OPS = (
    "patch_embed", "varlen_attention", "cls_attention", "axial_attention", "add_layer_norm", "mlp", "linear",
    "scale_attention",
)  # fmt: skip


def planes_of(w: Workload) -> Planes:
    return plan_planes(w.draw("balanced", torch.Generator().manual_seed(0)), device=DEVICE)


def case(op: str, w: Workload, scale_patches: int) -> tuple[Callable[..., Tensor], list[Tensor]]:
    """The op as a function of the inputs that have a gradient, and those inputs."""
    planes = planes_of(w)
    edges, heads = planes.cu_seqlens(w.patches), (w.heads, w.dim // w.heads)
    host, rows, longest = edges.cpu(), int(edges[-1]), 1 + w.channels * w.patches

    def leaves(*shapes: tuple[int, ...], dtype: torch.dtype = DTYPE) -> list[Tensor]:
        return [torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True) for shape in shapes]

    if op == "varlen_attention":
        return lambda qkv: varlen_attention(qkv, edges, longest, cu_seqlens_host=host), leaves((rows, 3, *heads))
    if op == "axial_attention":
        return lambda qkv: axial_attention(qkv, edges, longest, w.patches, cu_seqlens_host=host), leaves(
            (rows, 3, *heads)
        )
    if op == "cls_attention":
        inputs = leaves((w.batch, *heads), (rows, 2, *heads))
        return lambda q, kv: cls_attention(q, kv, edges, cu_seqlens_host=host), inputs
    if op == "scale_attention":
        return scale_attention, leaves((scale_patches, 22, 3, 2 * w.heads, 64))
    if op == "add_layer_norm":
        wide = leaves((rows, w.dim), (w.dim,), (w.dim,), dtype=torch.float32)
        return lambda *inputs: add_layer_norm(*inputs)[0], leaves((rows, w.dim)) + wide
    if op in ("mlp", "linear"):  # The first ends in the add and the norm, and the second is the qkv layer.
        shapes = [(4 * w.dim, w.dim), (w.dim, 4 * w.dim)] if op == "mlp" else [(3 * w.dim, w.dim)]
        layers = [x for shape in shapes for x in leaves(shape, shape[:1], dtype=torch.float32)]
        for weight in layers[::2]:
            weight.data *= weight.shape[1] ** -0.5
        if op == "linear":
            return linear, leaves((rows, w.dim)) + layers
        norm = leaves((rows, w.dim), (w.dim,), (w.dim,), dtype=torch.float32)
        return lambda *inputs: mlp_add_layer_norm(*inputs)[0], leaves((rows, w.dim)) + layers + norm
    images = torch.randn(w.batch, w.channels, w.side, w.side, device=DEVICE)
    wide = leaves((w.dim,), (w.channels, w.dim), (w.patches, w.dim), (w.dim,), dtype=torch.float32)
    return lambda *weights: patch_embed(images, planes, *weights), leaves((w.dim, w.patch, w.patch)) + wide
