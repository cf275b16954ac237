"""The plain formula, in the dtype of its input, and the comparison of a backend with it."""

import torch

from chvit_kernels.scale_attention import first_token_attention, scale_attention
from tests.proof import DEVICE, DTYPES, assert_matches, in_nan

ALL_DTYPES = DTYPES
KERNELS = [(backend, dtype) for backend in ("cuda", "triton") for dtype in DTYPES]


def short(value):
    return str(value).removeprefix("torch.")


def attend(q, k, v, scale):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v)


def formula(qkv, scale=None):
    return attend(*qkv.unbind(-3), scale)


def draw(*shape, dtype, device=DEVICE):
    x = torch.randn(shape).to(dtype)
    return in_nan(x) if device.type == DEVICE.type else x


def check(backend, qkv, d_out=None, scale=None):
    """Hold the output and dq, dk and dv, each on its own, to the error rule."""
    if d_out is None:
        d_out = draw(*qkv.shape[:-3], *qkv.shape[-2:], dtype=qkv.dtype, device=qkv.device)

    def op(*parts):
        return scale_attention(_Repack.apply(qkv, *parts), scale=scale, backend=backend)

    return assert_matches(op, lambda *parts: attend(*parts, scale), qkv.unbind(-3), [d_out])


def check_first_token(backend, q, kv):
    return assert_matches(
        lambda q, kv: first_token_attention(q, kv, backend=backend),
        lambda q, kv: attend(q.unsqueeze(-3), *kv.unbind(-3), None).squeeze(-3),
        [q, kv],
        [draw(*q.shape, dtype=q.dtype, device=q.device)],
    )


class _Repack(torch.autograd.Function):
    """Stacks q, k and v into the very tensor that they are views of, so that its strides and its moat are kept."""

    @staticmethod
    def forward(ctx, qkv, *parts):
        return qkv.detach()

    @staticmethod
    def backward(ctx, d_qkv):
        return None, *d_qkv.unbind(-3)
