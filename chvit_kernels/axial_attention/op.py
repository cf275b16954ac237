"""`axial_attention`: its checks, and its backends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chvit_kernels.attention import packed
from chvit_kernels.attention.lengths import READS_LENGTHS, Lengths
from chvit_kernels.axial_attention import reference, torch_backend
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.backends import Backend, accepts_all, lazy_backend
from chvit_kernels.checks import check_devices
from chvit_kernels.op import Op
from chvit_kernels.runtime import autocast_dtype, cast, is_traced
from chvit_kernels.trial import Maker

_OP = "axial_attention"


def axial_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    patches: int | Tensor,
    *,
    extra: int = 1,
    scale: float | None = None,
    backend: str = "auto",
    cu_seqlens_host: Tensor | None = None,
    patches_host: Tensor | None = None,
) -> Tensor:
    """Attention within planes and across them, in each of the sequences packed in `qkv`: [T, 3, H, d] -> [T, H, d].

    A sequence is empty, or holds `extra` rows such as CLS and then any number of planes of `patches` rows each.
    `patches` is one number, or int32 [B] with one for each sequence. An extra row sees its whole sequence. Any other
    sees the extra rows, its own plane, and the row at its place in each other plane. `patches_host` is a copy of a
    tensor `patches` on the CPU. The other arguments, and the padding, are as in `varlen_attention`.
    """
    packed.check_qkv(_OP, qkv, cu_seqlens, cu_seqlens_host, max_seqlen)
    packed.check_int(_OP, "extra", extra)
    if extra < 1:
        raise ValueError(f"{_OP}: extra is {extra}; it needs to be 1 or more")
    sizes, host = _per_sequence(patches, patches_host, cu_seqlens)
    check_devices(_OP, qkv=qkv, patches=sizes)

    backend = OP.request(backend, qkv)
    qkv = cast(qkv, autocast_dtype(qkv))
    scale = qkv.shape[3] ** -0.5 if scale is None else float(scale)
    layout = cu_seqlens.contiguous(), cu_seqlens_host, sizes.contiguous(), host, max_seqlen, extra
    if backend != "reference":
        return OP(qkv, *layout, scale, backend)
    if not is_traced():
        _arguments(qkv, *layout, scale)
    return reference.axial_attention(qkv, cu_seqlens, max_seqlen, sizes, extra, scale)


def _per_sequence(patches: Any, host: Any, cu_seqlens: Tensor) -> tuple[Tensor, Tensor | None]:
    """`patches` as int32 [B], and its copy on the CPU if there is one."""
    shape = (cu_seqlens.shape[0] - 1,)
    if isinstance(patches, int | torch.SymInt):
        if patches < 1:
            raise ValueError(f"{_OP}: patches is {patches}; it needs to be 1 or more")
        return cu_seqlens.new_full(shape, patches), cu_seqlens.new_full(shape, patches, device="cpu")
    if not isinstance(patches, Tensor) or patches.dtype != torch.int32 or patches.shape != shape:
        got = f"{patches.dtype} {list(patches.shape)}" if isinstance(patches, Tensor) else f"a {type(patches).__name__}"
        raise TypeError(f"{_OP}: patches is {got}; it needs a Python int, or int32 {list(shape)}")
    if host is not None and not (
        isinstance(host, Tensor) and host.is_cpu and (host.dtype, host.shape) == (torch.int32, shape)
    ):
        raise ValueError(f"{_OP}: patches_host needs to be a copy of patches on the CPU, int32 {list(shape)}")
    return patches, host


def _arguments(
    qkv: Tensor, cu: Tensor, cu_host: Tensor | None, patches: Tensor, host: Tensor | None,
    max_seqlen: int, extra: int, scale: float,
) -> Sequence[Any]:  # fmt: skip
    return qkv, Axes(Lengths(_OP, cu, cu_host, qkv.shape[0], max_seqlen), patches, host, extra).checked(), scale


def _sample(make: Maker, qkv: Tensor, axes: Axes, scale: float) -> Sequence[Any]:
    axes = axes.sample(packed.rows_for(make, qkv))
    return *packed.sample_qkv(make, qkv, axes.lengths), axes, qkv.shape[3] ** -0.5


def _examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    edges, sizes = (torch.tensor(values, dtype=torch.int32, device="cpu") for values in ([0, 81, 98], [16, 16]))
    qkv = torch.zeros(98, 3, 2, 64, device=device, dtype=dtype)
    return [_arguments(qkv, edges.to(device), edges, sizes.to(device), sizes, 81, 1, 0.125)]


OP = Op(
    _OP,
    "Tensor qkv, Tensor cu, Tensor? cu_host, Tensor patches, Tensor? patches_host, SymInt max_seqlen, SymInt extra, "
    "float scale",
    lambda qkv, *_: packed.empty_results(qkv[:, 0]),
    arguments=_arguments,
    statistic=True,
    backends={
        "triton": lazy_backend("chvit_kernels.axial_attention.triton_backend", packed.triton_declines),
        "torch": Backend(accepts_all, torch_backend.forward, torch_backend.backward, READS_LENGTHS),
    },
    shape_class=packed.shape_class,
    sample=_sample,
    examples=_examples,
)
