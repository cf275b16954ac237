"""PyTorch's fused attention kernels on a dense [B, H, L, d] batch, each as a forward and a backward pass.

`scaled_dot_product_attention` hides the log-sum-exp that a backward pass needs, and autograd is off inside a custom
op, so these call the operators that it is built on. All give the log-sum-exp as [B, H, L], in natural logarithms.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit_kernels.runtime import capability, gpu_declines

aten = torch.ops.aten
Grads = tuple[Tensor, Tensor, Tensor]
_CHUNK_SCORES = 1 << 22


class Dense(NamedTuple):
    forward: Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor]]
    backward: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float], Grads]


def half_declines(x: Tensor) -> str | None:
    """The limits that the flash and cuDNN kernels share. `x` is [..., d]."""
    if reason := gpu_declines(x.device):
        return reason
    if x.dtype not in (torch.float16, torch.bfloat16):
        return f"it takes float16 or bfloat16, not {x.dtype}"
    if x.shape[-1] % 8 or x.shape[-1] > 128:
        return f"the head size is {x.shape[-1]}, and it takes multiples of 8 up to 128"
    return None


def best(x: Tensor) -> Dense:
    """The kernel that `scaled_dot_product_attention` would take, cuDNN aside."""
    if x.device.type == "cpu":
        return CPU
    if x.is_cuda and torch.version.hip is None and x.dtype != torch.float64:
        return EFFICIENT if half_declines(x) else FLASH
    return CHUNKED


def no_dropout_state(like: Tensor, dtype: torch.dtype, *shape: int) -> Tensor:
    """Stands for the random state that a backward pass reads only with dropout."""
    return like.new_empty(shape, dtype=dtype)


def _cpu_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)


def _cpu_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(d_out, q, k, v, out, lse, 0.0, False, scale=scale)


def _flash_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    return aten._scaled_dot_product_flash_attention(q, k, v, scale=scale)[:2]


def _flash_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
    state = no_dropout_state(q, torch.uint64, 2), no_dropout_state(q, torch.uint64)
    return aten._scaled_dot_product_flash_attention_backward(
        d_out, q, k, v, out, lse.contiguous(), None, None, q.shape[2], k.shape[2], 0.0, False, *state, scale=scale
    )


def _cudnn_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    if k.shape[2] == 1:  # cuDNN refuses a single key.
        return _chunked_forward(q, k, v, scale)
    out, lse = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, scale=scale)[:2]
    return out, lse.reshape(q.shape[:3])


def _cudnn_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
    if k.shape[2] == 1:
        return _chunked_backward(d_out, q, k, v, out, lse, scale)
    state, lse = no_dropout_state(q, torch.int64), lse.contiguous()[..., None]
    return aten._scaled_dot_product_cudnn_attention_backward(
        d_out, q, k, v, out, lse, state, state, None, None, None, q.shape[2], k.shape[2], 0.0, False, scale=scale
    )


def _for_efficient(x: Tensor) -> Tensor:
    """The memory-efficient kernel runs from sm_50, on heads of a multiple of 8, and in bfloat16 only from sm_80."""
    if x.dtype == torch.bfloat16 and x.is_cuda and capability(x.device) < (8, 0):
        x = x.float()
    # Zeros change no product. The backward kernel takes the output to be dense as [B, L, H, d].
    return F.pad(x.transpose(1, 2), (0, -x.shape[3] % 8)).contiguous().transpose(1, 2) if x.shape[3] % 8 else x


def _efficient_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    inputs = map(_for_efficient, (q, k, v))
    out, lse = aten._scaled_dot_product_efficient_attention(*inputs, None, True, scale=scale)[:2]
    return out[..., : q.shape[3]], lse[..., : q.shape[2]]


def _efficient_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
) -> Grads:
    state, (*inputs, out) = no_dropout_state(q, torch.int64), map(_for_efficient, (d_out, q, k, v, out))
    lse = F.pad(lse, (0, -q.shape[2] % 32), value=torch.inf).contiguous()  # As its forward pass pads it.
    d_q, d_k, d_v, _ = aten._scaled_dot_product_efficient_attention_backward(
        *inputs, None, out, lse, state, state, 0.0, [True, True, True, False], scale=scale
    )
    return d_q[..., : q.shape[3]], d_k[..., : q.shape[3]], d_v[..., : q.shape[3]]


def chunks(q: Tensor, k: Tensor) -> list[slice]:
    step = max(1, _CHUNK_SCORES // (k.shape[0] * k.shape[1] * k.shape[2]))
    return [slice(start, start + step) for start in range(0, q.shape[2], step)]


def _chunked_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Where there is no fused kernel: a block of query rows at a time, so that memory stays bounded."""
    q, k, v = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for rows in chunks(q, k):
        scores = q[:, :, rows] @ k.mT * scale
        lse[:, :, rows] = scores.logsumexp(-1)
        out[:, :, rows] = scores.softmax(-1) @ v
    return out, lse


def _chunked_backward(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Grads:
    d_out, q, k, v = (x.to(lse.dtype) for x in (d_out, q, k, v))
    d_q, d_k, d_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows in chunks(q, k):
        weights = (q[:, :, rows] @ k.mT * scale).softmax(-1)
        d_weights = d_out[:, :, rows] @ v.mT
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True)) * scale
        d_q[:, :, rows] = d_scores @ k
        d_k += d_scores.mT @ q[:, :, rows]
        d_v += weights.mT @ d_out[:, :, rows]
    return d_q, d_k, d_v


CPU = Dense(_cpu_forward, _cpu_backward)
FLASH = Dense(_flash_forward, _flash_backward)
CUDNN = Dense(_cudnn_forward, _cudnn_backward)
EFFICIENT = Dense(_efficient_forward, _efficient_backward)
CHUNKED = Dense(_chunked_forward, _chunked_backward)
