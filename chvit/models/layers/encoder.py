"""The pre-norm Transformer that every model shares, over flat tokens [T, D].

Each residual add is fused into the norm that follows it. So a block hands on two tensors: the float32 residual
stream, and its last branch, which is still to be added. Parameter names are those of the official ChannelViT.
"""

import contextlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from chvit.errors import InputError
from chvit.models.layers.sequences import Packed, Sequences
from chvit_kernels import add_layer_norm, use_backend
from chvit_kernels.backends import current_backend

NormLayer = Callable[[int], nn.Module]


def init_linear(module: nn.Module) -> None:
    """For `Module.apply`: weights from a truncated normal, biases from zero."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


def add_norm(norm: nn.Module, branch: Tensor | None, stream: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """`norm(stream + scale * branch)` in the dtype of the norm's weights or of autocast, and that sum."""
    if branch is not None and type(norm) is nn.LayerNorm and norm.bias is not None and not _hooked(norm):
        return add_layer_norm(branch, stream, norm.weight, norm.bias, eps=norm.eps, scale=scale)
    if branch is not None:
        stream = stream + (branch if scale is None else branch * scale[:, None])
    return norm(stream.to(next(norm.parameters(), stream).dtype)), stream


def _hooked(module: nn.Module) -> bool:
    """A module that someone listens to is called as it is, not fused away."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)


class Attention(nn.Module):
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

    def forward(self, x: Tensor, sequences: Sequences, first_only: bool = False) -> Tensor:
        """[T, D] -> [T, D], or [B, D] for the first row of each sequence."""
        heads, dim = (self.num_heads, self.head_dim), x.shape[1]
        dropout = self.attn_drop.p if self.attn_drop.training else 0.0
        # An adapter such as LoRA wraps qkv, and its weight alone would not be the whole of it.
        if first_only and dropout == 0 and type(self.qkv) is nn.Linear and not _hooked(self.qkv):
            q_weight, kv_weight = self.qkv.weight.split([dim, 2 * dim])
            q_bias, kv_bias = (None, None) if self.qkv.bias is None else self.qkv.bias.split([dim, 2 * dim])
            q = F.linear(sequences.first(x), q_weight, q_bias).unflatten(1, heads)
            out = sequences.attend_first(q, F.linear(x, kv_weight, kv_bias).unflatten(1, (2, *heads)), self.scale)
        else:
            out = sequences.attend(self.qkv(x).unflatten(1, (3, *heads)), self.scale, dropout)
            out = sequences.first(out) if first_only else out
        return self.proj_drop(self.proj(out.flatten(1)))

    def weights(self, x: Tensor) -> Tensor:
        """The attention maps of dense input: [..., L, D] -> [..., H, L, L]."""
        q, k, _ = self.qkv(x).unflatten(-1, (3, self.num_heads, self.head_dim)).transpose(-4, -2).unbind(-3)
        return self.attn_drop((q @ k.mT * self.scale).softmax(-1))


class Mlp(nn.Module):
    def __init__(self, dim: int, hidden: int, drop: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.act = nn.GELU()
        self.fc2 = nn.Linear(hidden, dim)
        self.drop = nn.Dropout(drop)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(self.fc2(self.drop(self.act(self.fc1(x)))))


class LayerScale(nn.Module):
    def __init__(self, dim: int, value: float) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.full((dim,), float(value)))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gamma.to(x.dtype)


class Block(nn.Module):
    def __init__(
        self,
        dim: int,
        num_heads: int,
        mlp_ratio: float = 4.0,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop: float = 0.0,
        attn_drop: float = 0.0,
        drop_path: float = 0.0,
        norm_layer: NormLayer = partial(nn.LayerNorm, eps=1e-6),  # noqa: B008
        layer_scale: float | None = None,
    ) -> None:
        super().__init__()
        self.drop_path_rate = drop_path
        self.norm1 = norm_layer(dim)
        self.attn = Attention(dim, num_heads, qkv_bias, qk_scale, attn_drop, drop)
        self.ls1 = nn.Identity() if layer_scale is None else LayerScale(dim, layer_scale)
        self.norm2 = norm_layer(dim)
        self.mlp = Mlp(dim, int(dim * mlp_ratio), drop)
        self.ls2 = nn.Identity() if layer_scale is None else LayerScale(dim, layer_scale)

    def forward(
        self,
        x: Tensor,
        return_attention: bool = False,
        *,
        sequences: Sequences | None = None,
        branch: Tensor | None = None,
        scales: tuple[Tensor | None, Tensor | None] = (None, None),
        first_only: bool = False,
    ) -> Any:
        """With `sequences`: the stream [T, D] and the branch still to add -> the same two, one block on.

        `scales` holds the drop-path factors per row of the incoming branch and of this block's attention.
        Without `sequences` it is the official block: [B, L, D] -> [B, L, D], or its attention maps.
        """
        if sequences is None:
            return self.attn.weights(self.norm1(x)) if return_attention else self._dense(x)
        normed, x = add_norm(self.norm1, branch, x, scales[0])
        attended = self.ls1(self.attn(normed, sequences, first_only))
        normed, x = add_norm(self.norm2, attended, sequences.first(x) if first_only else x, scales[1])
        return x, self.ls2(self.mlp(normed))

    def draw_scales(
        self, images: int, image_of_row: Tensor | None, like: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        """Drop-path factors per row, for the attention and for the MLP."""
        if image_of_row is None or self.drop_path_rate == 0 or not self.training:
            return None, None
        kept = torch.rand(2, images, device=like.device, dtype=torch.float32) >= self.drop_path_rate
        factors = (kept.to(like.dtype) / (1 - self.drop_path_rate)).index_select(1, image_of_row)
        return factors[0], factors[1]

    def _dense(self, x: Tensor) -> Tensor:
        rows, sequences = x.flatten(0, 1), Packed.equal(x.shape[0], x.shape[1], x.device)
        for_attention, for_mlp = self.draw_scales(x.shape[0], sequences.image_of_row(rows), rows)
        rows, branch = self.forward(rows, sequences=sequences, scales=(None, for_attention))
        return (rows + (branch if for_mlp is None else branch * for_mlp[:, None])).view(x.shape)


class Encoder(nn.ModuleList):
    """The blocks. `checkpointing` recomputes each in the backward pass instead of keeping its activations.
    `trim_last` lets the last block compute no more than the first rows need, when only they are asked for."""

    checkpointing = False
    trim_last = True

    @classmethod
    def build(cls, dim: int, depth: int, num_heads: int, drop_path_rate: float = 0.0, **block: Any) -> "Encoder":
        """`block` holds further keywords of `Block`. The drop-path rate rises linearly over the blocks."""
        if depth < 1:
            raise InputError(f"depth is {depth}; it needs to be 1 or more")
        if not 0 <= drop_path_rate < 1:
            raise InputError(f"drop_path_rate is {drop_path_rate}; it needs to be at least 0 and less than 1")
        if block.get("attn_drop"):
            warnings.warn("with attn_drop_rate > 0, attention trains on the torch backend, not fused", stacklevel=3)
        rates = [drop_path_rate * index / max(depth - 1, 1) for index in range(depth)]
        return cls(Block(dim, num_heads, drop_path=rate, **block) for rate in rates).apply(init_linear)

    def forward(self, tokens: Tensor, sequences: Sequences, norm: nn.Module, first_only: bool = False) -> Tensor:
        """`norm` of the last block's output: [T, D], or [B, D] for the first row of each sequence."""
        return self.last_outputs(tokens, sequences, norm, 1, first_only)[0]

    def last_outputs(
        self, tokens: Tensor, sequences: Sequences, norm: nn.Module, count: int, first_only: bool = False
    ) -> list[Tensor]:
        """`norm` of the outputs of the last `count` blocks, in the dtype of `tokens`, or of the norm if narrower."""
        stream = tokens.to(torch.promote_types(tokens.dtype, torch.float32))
        dropping = any(block.training and block.drop_path_rate for block in self)
        image_of_row = sequences.image_of_row(stream) if dropping else None
        branch, for_branch, outputs = None, None, []
        for index, block in enumerate(self):
            trim = first_only and self.trim_last and index == len(self) - 1
            owners = sequences.first(image_of_row) if trim and image_of_row is not None else image_of_row
            for_attention, for_mlp = block.draw_scales(sequences.images, owners, stream)  # type: ignore[operator]
            scales = (for_branch, for_attention)
            stream, branch = self._run(
                block, stream, sequences=sequences, branch=branch, scales=scales, first_only=trim
            )
            for_branch = for_mlp
            if index >= len(self) - count:
                parts = (branch, stream, for_branch)
                if first_only and not trim:
                    parts = tuple(None if part is None else sequences.first(part) for part in parts)  # type: ignore
                outputs.append(_finish(norm, *parts))
        return outputs

    def _run(self, block: nn.Module, stream: Tensor, **rest: Any) -> tuple[Tensor, Tensor]:
        if not (self.checkpointing and torch.is_grad_enabled()):
            return block(stream, **rest)
        if torch.compiler.is_compiling():
            return checkpoint(block, stream, use_reentrant=False, **rest)
        # The backward pass may run outside the caller's `use_backend`, and must recompute as the forward pass did.
        contexts = partial(_recompute_on, current_backend())
        return checkpoint(block, stream, use_reentrant=False, context_fn=contexts, **rest)


def _recompute_on(backend: str) -> tuple[Any, Any]:
    return contextlib.nullcontext(), use_backend(backend)


def _finish(norm: nn.Module, branch: Tensor, stream: Tensor, scale: Tensor | None) -> Tensor:
    """Under autocast the official model's last norm gives float32, so this one is not cast down."""
    with torch.autocast(stream.device.type, enabled=False):
        return add_norm(norm, branch.to(next(norm.parameters(), stream).dtype), stream, scale)[0]
