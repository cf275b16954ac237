"""Attention across the patches of an image."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.layers.attention import Attention, call_attention
from chvit.models.layers.encoder import Encoder
from chvit.models.layers.sequences import Sequences, pack
from chvit.models.parts import first_weight


class BareAttention(nn.ModuleList):
    """Layers of attention with no residual, norm or MLP between them. Called as an `Encoder` is."""

    @classmethod
    def build(cls, dim: int, depth: int, num_heads: int, drop: float, attn_drop: float) -> "BareAttention":
        layers = [Attention(dim, num_heads, True, None, attn_drop, drop) for _ in range(depth)]
        # With no residual to carry the signal, the blocks' std of 0.02 would shrink it at every layer.
        for linear in (linear for layer in layers for linear in (layer.qkv, layer.proj)):
            nn.init.normal_(linear.weight, std=dim**-0.5)
            nn.init.zeros_(linear.bias)
        return cls(layers)

    def forward(self, tokens: Tensor, sequences: Sequences, norm: nn.Module, first_only: bool = False) -> list[Tensor]:
        dtype = first_weight(self).dtype
        for index, layer in enumerate(self):
            tokens = call_attention(layer, tokens.to(dtype), sequences, first_only and index == len(self) - 1)
        return [norm(tokens.to(dtype))]


class PatchAttention(nn.Module):
    """A CLS token and a position embedding, then `layers` ("blocks" or "bare") of attention, then a norm.

    The position table is stored for `grid` (rows, columns), and resampled for any other.
    """

    def __init__(
        self, grid: Sequence[int], dim: int, depth: int, num_heads: int, layers: str = "blocks", **block: Any
    ) -> None:
        super().__init__()
        if depth < 1:
            raise InputError(f"the depth of patch attention is {depth}; it needs to be 1 or more")
        self.grid = tuple(grid)
        self.cls_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, dim), std=0.02))
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1 + grid[0] * grid[1], dim), std=0.02))
        self.blocks: nn.Module
        if layers == "blocks":
            self.blocks = Encoder.build(dim, depth, num_heads, **block)
        elif layers == "bare":
            self.blocks = BareAttention.build(dim, depth, num_heads, block.get("drop", 0), block.get("attn_drop", 0))
        else:
            raise InputError(f'patch_layers is {layers!r}; it needs to be "blocks" or "bare"')
        self.norm = nn.LayerNorm(dim, eps=1e-6)

    def forward(self, patches: Tensor, grid: Sequence[int], cls_only: bool = True) -> Tensor:
        """Patches [B, N, D] of a grid of (rows, columns) -> CLS [B, D], or CLS and the patches [B, 1 + N, D]."""
        tokens = torch.cat([self.cls_token.expand(patches.shape[0], -1, -1), patches], 1) + self._positions(grid)
        (out,) = self.blocks(*pack(tokens), self.norm, first_only=cls_only)
        return out if cls_only else out.unflatten(0, tokens.shape[:2])

    def _positions(self, grid: Sequence[int]) -> Tensor:
        if tuple(grid) == self.grid:
            return self.pos_embed
        table = self.pos_embed[:, 1:].mT.unflatten(2, self.grid)
        return torch.cat([self.pos_embed[:, :1], F.interpolate(table, tuple(grid), mode="bicubic").flatten(2).mT], 1)
