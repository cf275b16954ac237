"""The backends that run one of PyTorch's dense kernels on each group of equally long sequences."""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels import onednn
from chvit_kernels.attention import dense, grouped, onednn_kernel, reference
from chvit_kernels.attention.lengths import READS_LENGTHS, Lengths
from chvit_kernels.backends import Backend, accepts_all
from chvit_kernels.runtime import capturing, fresh


def _varlen(declines: Callable[..., str | None], kernel: Callable[[Tensor], dense.Dense]) -> Backend:
    def forward(qkv: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
        return grouped.forward(qkv[:, 0], qkv[:, 1:], lengths.edges, scale, False, kernel(qkv))

    def backward(d_out: Tensor, out: Tensor, lse: Tensor, qkv: Tensor, lengths: Lengths, scale: float) -> Tensor:
        d_qkv = fresh(qkv.shape, qkv)
        q, kv, d_q, d_kv = qkv[:, 0], qkv[:, 1:], d_qkv[:, 0], d_qkv[:, 1:]
        grouped.backward(d_out, q, kv, out, lse, d_q, d_kv, lengths.edges, scale, False, kernel(qkv))
        return d_qkv

    return Backend(declines, forward, backward, READS_LENGTHS)


def _cudnn_declines(qkv: Tensor, lengths: Lengths, scale: float) -> str | None:
    return dense.half_declines(qkv) or (None if torch.backends.cudnn.is_available() else "cuDNN is not available")


def _cudnn_plans(qkv: Tensor, lengths: Lengths, scale: float) -> set[Hashable] | None:
    """One for each length and number of sequences that have it."""
    if lengths.host is None:
        return None
    counts = Counter(end - start for start, end in itertools.pairwise(lengths.edges))
    return {(qkv.shape[1:], qkv.dtype, length, count) for length, count in counts.items() if length > 1}


def _cls_forward(kv: Tensor, q: Tensor, lengths: Lengths, scale: float) -> tuple[Tensor, Tensor]:
    return grouped.forward(q, kv, lengths.edges, scale, True, dense.best(kv))


def _cls_backward(
    d_out: Tensor, out: Tensor, lse: Tensor, kv: Tensor, q: Tensor, lengths: Lengths, scale: float
) -> tuple[Tensor, Tensor]:
    d_kv, d_q = fresh(kv.shape, kv), fresh(q.shape, q)
    grouped.backward(d_out, q, kv, out, lse, d_q, d_kv, lengths.edges, scale, True, dense.best(kv))
    return d_kv, d_q


def through_sdpa(qkv: Tensor, cu: Tensor, host: Tensor | None, max_seqlen: int, scale: float, dropout: float) -> Tensor:
    """Attention by `scaled_dot_product_attention` and plain autograd: for dropout, and for devices such as MPS."""
    if not (torch.compiler.is_compiling() or capturing()):
        return grouped.sdpa(qkv, Lengths("varlen_attention", cu, host, len(qkv), max_seqlen).edges, scale, dropout)
    # A graph cannot group by length, so it pads. Every query keeps its first key, so that no softmax is empty.
    padded, real = reference.pad(qkv, cu, max_seqlen)
    mask = real | (torch.arange(max_seqlen, device=qkv.device) == 0)
    q, k, v = padded.permute(2, 0, 3, 1, 4)
    out = F.scaled_dot_product_attention(q, k, v, mask[:, None, None], dropout, scale=scale)
    return reference.unpad(out.transpose(1, 2), cu, qkv.shape[0])


TORCH = _varlen(accepts_all, lambda qkv: dense.best(qkv))
CUDNN = _varlen(_cudnn_declines, lambda _: dense.CUDNN)._replace(plans=_cudnn_plans)
ONEDNN = _varlen(onednn.declines, lambda _: onednn_kernel.ONEDNN)
CLS = Backend(accepts_all, _cls_forward, _cls_backward, READS_LENGTHS)
