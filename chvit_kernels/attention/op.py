"""`varlen_attention`: its checks, and its backends."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import cpu, onednn
from chvit_kernels.attention import cpu_backend, packed, peers, reference, torch_backend
from chvit_kernels.attention.lengths import Lengths, example_lengths
from chvit_kernels.backends import BackendError, lazy_backend, record
from chvit_kernels.checks import check_devices, check_shape
from chvit_kernels.op import Op
from chvit_kernels.runtime import autocast_dtype, cast
from chvit_kernels.trial import Maker

_OP = "varlen_attention"
_LONG_ON_CPU = 512


def varlen_attention(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    *,
    scale: float | None = None,
    backend: str = "auto",
    dropout: float = 0.0,
    cu_seqlens_host: Tensor | None = None,
    needed: Tensor | None = None,
) -> Tensor:
    """Attention within each of the sequences packed in `qkv`: [T, 3, H, d] -> [T, H, d].

    Sequence i is rows `cu_seqlens[i]` to `cu_seqlens[i + 1]` (int32 [B + 1]) and may be empty. Rows past the last
    are padding: their outputs and gradients are zero. `max_seqlen` is at least the longest length. `scale` defaults
    to 1 / sqrt(d). `dropout` needs the torch backend. `cu_seqlens_host` is a copy of `cu_seqlens` on the CPU; with
    it, the lengths are checked and no backend waits for the device to read them.

    `needed` [T] holds the factors by which the caller will multiply the rows, as drop-path does. A sequence whose first
    factor is 0 may then be skipped, and come out as zeros.
    """
    packed.check_qkv(_OP, qkv, cu_seqlens, cu_seqlens_host, max_seqlen)
    if needed is not None:
        check_shape(_OP, "needed", needed, qkv.shape[:1])
        check_devices(_OP, qkv=qkv, needed=needed)
        needed = needed.detach().contiguous()
    if not 0 <= dropout <= 1:
        raise ValueError(f"{_OP}: dropout is {dropout}; it needs to be between 0 and 1")

    backend = OP.request(backend, qkv)
    qkv = cast(qkv, autocast_dtype(qkv))
    scale = qkv.shape[3] ** -0.5 if scale is None else float(scale)
    if backend == "reference":
        if not torch.compiler.is_compiling():
            _arguments(qkv, cu_seqlens, cu_seqlens_host, max_seqlen, scale)
        return reference.varlen_attention(qkv, cu_seqlens, max_seqlen, scale, dropout)
    if dropout > 0 and backend not in ("auto", "torch"):
        raise BackendError(f"{_OP}: the {backend} backend cannot run: it has no attention dropout; use the torch one")
    foreign = torch.version.hip is not None if qkv.is_cuda else not (qkv.is_cpu or qkv.is_meta)
    unfused = foreign and backend in ("auto", "torch")
    if dropout > 0 or (unfused and not torch.compiler.is_compiling()):
        record(_OP, "torch")
        return torch_backend.through_sdpa(qkv, cu_seqlens, cu_seqlens_host, max_seqlen, scale, dropout)
    return OP(qkv, cu_seqlens.contiguous(), cu_seqlens_host, max_seqlen, scale, needed, backend)


def _arguments(
    qkv: Tensor, cu: Tensor, host: Tensor | None, max_seqlen: int, scale: float, needed: Tensor | None = None
) -> Sequence[Any]:
    return qkv, Lengths(_OP, cu, host, qkv.shape[0], max_seqlen, needed=needed).checked(), scale


def _sample(make: Maker, qkv: Tensor, lengths: Lengths, scale: float) -> Sequence[Any]:
    lengths, _ = lengths.sample(packed.rows_for(make, qkv))
    return *packed.sample_qkv(make, qkv, lengths), lengths, qkv.shape[3] ** -0.5


def _on_cpu(qkv: Tensor, lengths: Lengths, scale: float) -> str:
    """oneDNN takes a head at a time, so it pays only for long sequences in bfloat16, on few threads."""
    if cpu.expected_to_win(qkv):
        return "cpu"
    suits = qkv.dtype == torch.bfloat16 and len(qkv) >= _LONG_ON_CPU * max(lengths.count, 1)
    wins = suits and onednn.expected_to_win() and onednn.fast_bfloat16() and torch.get_num_threads() <= 4
    return "onednn" if wins and not onednn.declines(qkv) else "torch"


def _examples(device: torch.device, dtype: torch.dtype) -> Sequence[Sequence[Any]]:
    return [(torch.zeros(146, 3, 2, 64, device=device, dtype=dtype), example_lengths(_OP, device), 0.125)]


OP = Op(
    _OP,
    "Tensor qkv, Tensor cu, Tensor? host, SymInt max_seqlen, float scale, Tensor? needed",
    lambda qkv, *_: packed.empty_results(qkv[:, 0]),
    arguments=_arguments,
    statistic=True,
    backends={
        "triton": lazy_backend("chvit_kernels.attention.triton_backend", packed.triton_declines),
        "flash4": peers.FLASH4,
        "flash3": peers.FLASH3,
        "flash": peers.FLASH,
        "varlen": peers.VARLEN,
        "cudnn_varlen": peers.CUDNN_VARLEN,
        "torch": torch_backend.TORCH,
        "cudnn": torch_backend.CUDNN,
        "cpu": cpu_backend.CPU,
        "onednn": torch_backend.ONEDNN,
    },
    shape_class=packed.shape_class,
    sample=_sample,
    examples=_examples,
    on_cpu=_on_cpu,
)
