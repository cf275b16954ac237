"""Multi-head attention, on packed rows and in the official way."""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.fusing import call_linear, fusable, is_changed
from chvit.models.layers.sequences import Packed, Sequences
from chvit_kernels.linear import linear

_NEEDS_PLANES = (
    "this block has axial attention, and was given tokens without their planes; call the model itself or its "
    'get_intermediate_layers, without a prepare_tokens of your own, or use attention="full"'
)


class Attention(nn.Module):
    """The layout of the tokens says which keys a query sees. `axial` only refuses tokens that come without one."""

    axial = False

    def __init__(
        self, dim: int, num_heads: int, qkv_bias: bool, qk_scale: float | None, attn_drop: float, proj_drop: float
    ) -> None:
        super().__init__()
        if num_heads < 1 or dim % num_heads:
            raise InputError(f"embed_dim is {dim} and num_heads {num_heads}; num_heads needs to divide embed_dim")
        self.num_heads, self.head_dim = num_heads, dim // num_heads
        self.scale = qk_scale or self.head_dim**-0.5
        self.qkv = nn.Linear(dim, 3 * dim, bias=qkv_bias)
        self.attn_drop = nn.Dropout(attn_drop)
        self.proj = nn.Linear(dim, dim)
        self.proj_drop = nn.Dropout(proj_drop)

    def forward(
        self, x: Tensor, sequences: Sequences | None = None, first_only: bool = False, sees: Tensor | None = None
    ) -> Any:
        """As the model calls it: packed rows [T, D] -> [T, D], or [B, D] for the first row of each sequence.

        The official call takes [B, L, D], and gives the attention maps too. Bool `sees` [L, L] marks each query's keys.
        """
        if sequences is not None:
            return self.proj_drop(call_linear(self.proj, self.attend(x, sequences, first_only)))
        if self.axial and sees is None:
            raise InputError(_NEEDS_PLANES)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.num_heads, -1)).transpose(-4, -2).unbind(-3)
        scores = q @ k.mT * self.scale
        maps = self.attn_drop((scores if sees is None else scores.masked_fill(~sees, -torch.inf)).softmax(-1))
        return self.proj_drop(self.proj((maps @ v).transpose(-3, -2).flatten(-2))), maps

    def attend(self, x: Tensor, sequences: Sequences, first_only: bool, needed: Tensor | None = None) -> Tensor:
        """As the packed call, before the projection. `needed` holds the drop-path factors of the result's rows."""
        if self.axial and not _is_axial(sequences):
            raise InputError(_NEEDS_PLANES)
        heads, dim = (self.num_heads, x.shape[1] // self.num_heads), x.shape[1]
        dropout = getattr(self.attn_drop, "p", 0.0) if self.attn_drop.training else 0.0
        if first_only and dropout == 0 and fusable(self.qkv, nn.Linear):
            q_weight, kv_weight = self.qkv.weight.split([dim, 2 * dim])
            q_bias, kv_bias = (None, None) if self.qkv.bias is None else self.qkv.bias.split([dim, 2 * dim])
            q = linear(sequences.first(x), q_weight, q_bias).unflatten(1, heads)
            out = sequences.attend_first(q, linear(x, kv_weight, kv_bias).unflatten(1, (2, *heads)), self.scale)
            return out.flatten(1)
        qkv = call_linear(self.qkv, x).unflatten(1, (3, *heads))
        out = sequences.attend(qkv, self.scale, dropout, None if first_only else needed).flatten(1)
        return sequences.first(out) if first_only else out


def _is_axial(sequences: Sequences) -> TypeGuard[Packed]:
    return isinstance(sequences, Packed) and sequences.axial is not None


def call_attention(attn: Any, x: Tensor, sequences: Sequences, first_only: bool) -> Tensor:
    """`attn` on packed rows [T, D]; or in the official way, on dense batches, where a user's code expects that.

    That is so for a hook on it or on its `attn_drop`, for a `forward` of the user's own, and for a foreign module.
    """
    ours = next((part for part in attn.modules() if isinstance(part, Attention)), None)  # It may be wrapped.
    if ours is not None and type(ours).forward is Attention.forward and not ours._forward_hooks:
        unwatched = type(ours.attn_drop) in (nn.Dropout, nn.Identity) and not is_changed(ours.attn_drop)
        if unwatched and "forward" not in ours.__dict__:
            return attn(x, sequences=sequences, first_only=first_only)
    if not _is_axial(sequences):
        outputs = [attn(batch) for batch in sequences.batches(x)]
    elif ours is not None and type(ours).forward is Attention.forward and "forward" not in ours.__dict__:
        outputs = [attn(own, sees=sees) for own, sees in sequences.masked(x)]
    else:
        raise InputError(
            "attn was replaced or has a forward of its own, which would attend to every token; change the layers "
            'inside it instead, or use attention="full"'
        )
    rows = torch.cat([(out if isinstance(out, Tensor) else out[0]).flatten(0, 1) for out in outputs])
    rows = F.pad(rows, (0, 0, 0, x.shape[0] - rows.shape[0]))
    return sequences.first(rows) if first_only else rows
