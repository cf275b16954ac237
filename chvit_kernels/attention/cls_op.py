"""`cls_attention`: one query per packed sequence, which is all that the last block of a ViT needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.attention import packed, reference, torch_backend
from chvit_kernels.attention.lengths import Lengths, check_form, example_lengths
from chvit_kernels.backends import lazy_backend
from chvit_kernels.checks import check_devices, check_float, check_shape
from chvit_kernels.op import Op
from chvit_kernels.runtime import autocast_dtype, cast
from chvit_kernels.trial import TIMED_LATE_BYTES, Maker

_OP = "cls_attention"


def cls_attention(
    q: Tensor,
    kv: Tensor,
    cu_seqlens: Tensor,
    *,
    scale: float | None = None,
    backend: str = "auto",
    cu_seqlens_host: Tensor | None = None,
) -> Tensor:
    """Row i of q [B, H, d] attends to sequence i of kv [T, 2, H, d] -> [B, H, d]. An empty sequence gives zeros."""
    check_float(_OP, "kv", kv)
    if kv.dim() != 4 or kv.shape[1] != 2:
        raise ValueError(f"{_OP}: kv has shape {list(kv.shape)}; it needs [T, 2, H, d]")
    check_form(_OP, cu_seqlens, cu_seqlens_host)
    check_shape(_OP, "q", q, (cu_seqlens.shape[0] - 1, *kv.shape[2:]))
    check_devices(_OP, kv=kv, q=q, cu_seqlens=cu_seqlens)
    dtype, scale = autocast_dtype(kv), kv.shape[3] ** -0.5 if scale is None else float(scale)
    backend = OP.request(backend, q, kv)
    inputs = cast(kv, dtype), cast(q, dtype), cu_seqlens.contiguous(), cu_seqlens_host, scale
    if backend != "reference":
        return OP(*inputs, backend)
    if not torch.compiler.is_compiling():
        _arguments(*inputs)
    return reference.cls_attention(inputs[1], inputs[0], cu_seqlens, scale)


def _arguments(kv: Tensor, q: Tensor, cu: Tensor, host: Tensor | None, scale: float) -> Sequence[Any]:
    return kv, q, Lengths(_OP, cu, host, kv.shape[0], kv.shape[0]).checked(), scale


def _sample(make: Maker, kv: Tensor, q: Tensor, lengths: Lengths, scale: float) -> Sequence[Any]:
    lengths, _ = lengths.sample(packed.rows_for(make, kv))
    d_out, q = make.like(q, lengths.count), make.like(q, lengths.count)
    return d_out, make.like(kv, lengths.rows), q, lengths, kv.shape[3] ** -0.5


def _examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    kv = torch.zeros(146, 2, 2, 64, device=device, dtype=dtype)
    return [(kv, kv[:2, 0], example_lengths(_OP, device), 0.125)]


OP = Op(
    _OP,
    "Tensor kv, Tensor q, Tensor cu, Tensor? host, float scale",
    lambda kv, q, *_: packed.empty_results(q),
    arguments=_arguments,
    gradients=2,
    statistic=True,
    backends={
        "triton": lazy_backend("chvit_kernels.attention.triton_backend", packed.heads_decline, "cls_"),
        "torch": torch_backend.CLS,
    },
    shape_class=packed.shape_class,
    sample=_sample,
    examples=_examples,
    timed_bytes=TIMED_LATE_BYTES,
)
