"""Scale attention for the shared blocks: each patch is a sequence of its own."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.errors import InputError
from chvit.models.layers.block import Block
from chvit.models.layers.encoder import init_linear
from chvit_kernels.scale_attention import first_token_attention, scale_attention


class Patches(NamedTuple):
    """The `Sequences` of rows [images x patches x tokens, D]: attention stays within a patch."""

    images: int
    patches: int
    tokens: int

    def image_of_row(self, rows: Tensor) -> Tensor:
        return torch.arange(rows.shape[0], device=rows.device) // (self.patches * self.tokens)

    def first(self, rows: Tensor) -> Tensor:
        return rows[:: self.tokens]

    def attend(self, qkv: Tensor, scale: float, dropout: float, needed: Tensor | None = None) -> Tensor:
        if dropout == 0:
            return scale_attention(self._by_patch(qkv), scale=scale).flatten(0, 1)
        q, k, v = self._by_patch(qkv).transpose(1, 3).unbind(2)
        return (F.dropout((scale * (q @ k.mT)).softmax(-1), dropout) @ v).transpose(1, 2).flatten(0, 1)

    def attend_first(self, q: Tensor, kv: Tensor, scale: float) -> Tensor:
        return first_token_attention(q, self._by_patch(kv), scale=scale)

    def batches(self, rows: Tensor) -> list[Tensor]:
        return [self._by_patch(rows)]

    def _by_patch(self, rows: Tensor) -> Tensor:
        return rows.unflatten(0, (self.images * self.patches, self.tokens))


class ScaleBlock(Block):
    """A pre-norm Transformer block whose attention runs within each patch, for use in any model.

    It takes the keywords of the shared block: `mlp_ratio`, `qkv_bias`, `qk_scale`, `drop`, `attn_drop`, `drop_path`,
    `norm_layer` and `layer_scale`. Drop-path is drawn once for each entry of the first axis.
    """

    def __init__(self, dim: int, num_heads: int, **block: Any) -> None:
        super().__init__(dim, num_heads, **block)
        self.dim = dim
        self.apply(init_linear)

    def forward(self, tokens: Tensor, first_only: bool = False) -> Tensor:  # type: ignore[override]
        """[B, ..., S, D] -> the same. With `first_only`, [B, ..., D]: each patch's first token, at less cost."""
        if tokens.dim() < 3 or tokens.shape[-1] != self.dim:
            raise InputError(f"the tokens have shape {list(tokens.shape)}; the block needs [B, ..., S, {self.dim}]")
        patches = Patches(tokens.shape[0], math.prod(tokens.shape[1:-2]), tokens.shape[-2])
        rows = tokens.flatten(0, -2).to(torch.promote_types(tokens.dtype, torch.float32))
        rows = self.alone(rows, patches, first_only)
        return rows.to(tokens.dtype).unflatten(0, tokens.shape[: -2 if first_only else -1])
