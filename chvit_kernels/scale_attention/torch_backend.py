"""The torch backend of `scale_attention`, computed in float32 at least. The arguments are those of `layout`."""

import torch
from torch import Tensor

from chvit_kernels.runtime import without_autocast
from chvit_kernels.scale_attention.layout import new_gradients, split


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(1, 2).to(torch.promote_types(x.dtype, torch.float32))


@without_autocast
def forward(packed: Tensor, query: Tensor | None, scale: float) -> Tensor:
    q, k, v = map(_by_head, split(packed, query))
    out = (scale * (q @ k.mT)).softmax(-1) @ v
    return out.transpose(1, 2).to(packed.dtype).contiguous()


@without_autocast
def backward(d_out: Tensor, packed: Tensor, query: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    q, k, v, d_out = map(_by_head, (*split(packed, query), d_out))
    p = (scale * (q @ k.mT)).softmax(-1)
    dp = d_out @ v.mT
    ds = scale * p * (dp - (p * dp).sum(-1, keepdim=True))
    results, (dq, dk, dv) = new_gradients(packed, query)
    dq.copy_((ds @ k).transpose(1, 2))
    dk.copy_((ds.mT @ q).transpose(1, 2))
    dv.copy_((p.mT @ d_out).transpose(1, 2))
    return results
