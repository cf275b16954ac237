"""The floating-point operations of each declared op, for PyTorch's `FlopCounterMode`.

They are counted as PyTorch counts its own: matrix products alone, and five of them in attention's backward pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def _lengths(rows: int, cu: Tensor, host: Tensor | None) -> list[int]:
    """Where the edges have no values, the sequences are taken to be equally long."""
    edges, count = cu if host is None else host, cu.shape[0] - 1
    return edges.diff().tolist() if type(edges) is Tensor and not edges.is_meta else [rows // max(count, 1)] * count


def _varlen(qkv: Tensor, cu: Tensor, host: Tensor | None, *_: Any) -> int:
    return 4 * qkv.shape[2:].numel() * sum(length**2 for length in _lengths(len(qkv), cu, host))


def _axial(qkv: Tensor, cu: Tensor, host: Any, patches: Tensor, patches_host: Any, _: int, extra: int, *__: Any) -> int:
    sizes = (patches if patches_host is None else patches_host).tolist()
    pairs = sum(
        extra * length + (length - extra) * (extra + size + (length - extra) // size - 1)
        for length, size in zip(_lengths(len(qkv), cu, host), sizes, strict=True)
        if length
    )
    return 4 * qkv.shape[2:].numel() * pairs


def _scale(packed: Tensor, query: Tensor | None, *_: Any) -> int:
    return 4 * packed[:, :, 0].numel() * (packed.shape[1] if query is None else 1)


def _patches(images: Tensor, weight: Tensor, *rest: Any) -> int:
    positions, table, chosen = rest[2], rest[4], rest[8]
    return 2 * weight.numel() * len(table) * (positions if chosen is None else chosen).shape[1]


def _layer(x: Tensor, weight: Tensor, *_: Any) -> int:
    return 2 * len(x) * weight.numel()


def _weight_gradient(d_y: Tensor, x: Tensor, *_: Any) -> int:
    return 2 * d_y.numel() * x.shape[1]


FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["linear", "linear_add_layer_norm", "mlp_hidden", "mlp_hidden_backward"], _layer),
    **dict.fromkeys(["weight_gradient", "weight_and_bias_gradient"], _weight_gradient),
    "varlen_attention": _varlen,
    "varlen_attention_backward": lambda *inputs: 5 * _varlen(*inputs[3:]) // 2,
    "axial_attention": _axial,
    "axial_attention_backward": lambda *inputs: 5 * _axial(*inputs[3:]) // 2,
    "cls_attention": lambda kv, *_: 2 * kv.numel(),
    "cls_attention_backward": lambda *inputs: 5 * inputs[3].numel(),
    "scale_attention": _scale,
    "scale_attention_backward": lambda *inputs: 5 * _scale(*inputs[1:]) // 2,
    "patch_embed": _patches,
    "patch_embed_backward": lambda *inputs: (1 + inputs[-2]) * _patches(*inputs[1:]),
}


def tell_counters(name: str) -> None:
    """Give the formula of this op to each open counter. Registering it for all would import Triton with chvit."""
    for mode in _get_current_dispatch_mode_stack():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None and name in FORMULAS:
            registry.setdefault(getattr(torch.ops.chvit, name), lambda *inputs, out_val: FORMULAS[name](*inputs))
