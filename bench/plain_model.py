"""ChannelViT as plain PyTorch writes it: a dense batch, a convolution, and a pass for every step. Rungs 1 to 4."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, fused: bool) -> None:
        super().__init__()
        self.num_heads, self.scale, self.fused = heads, (dim // heads) ** -0.5, fused
        self.qkv, self.proj = nn.Linear(dim, 3 * dim), nn.Linear(dim, dim)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.num_heads, -1)).unbind(2))
        out = F.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT * self.scale).softmax(-1) @ v
        return self.proj(out.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, fused: bool, drop_path: float) -> None:
        super().__init__()
        self.rate = drop_path
        self.norm1, self.attn, self.norm2 = (
            nn.LayerNorm(dim, 1e-6),
            Attention(dim, heads, fused),
            nn.LayerNorm(dim, 1e-6),
        )
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(dim, 4 * dim), "fc2": nn.Linear(4 * dim, dim)})

    def drop(self, x: Tensor) -> Tensor:
        return x * F.dropout(x.new_ones(x.shape[0], 1, 1), self.rate) if self.training and self.rate else x

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop(self.attn(self.norm1(x)))
        return x + self.drop(self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)))))


class PlainChannelViT(nn.Module):
    """Its state dict is that of `hcs_channelvit_*`. With `fused`, attention is `scaled_dot_product_attention`."""

    def __init__(
        self,
        side: int,
        patch: int,
        channels: int,
        dim: int,
        depth: int,
        heads: int,
        fused: bool,
        drop_path: float = 0.0,
    ) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, dim))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + (side // patch) ** 2, dim))
        convolution = nn.Conv3d(1, dim, (1, patch, patch), (1, patch, patch))
        self.patch_embed = nn.ModuleDict({"proj": convolution, "channel_embed": nn.Embedding(channels, dim)})
        self.blocks = nn.Sequential(
            *(Block(dim, heads, fused, drop_path * i / max(depth - 1, 1)) for i in range(depth))
        )
        self.norm = nn.LayerNorm(dim, 1e-6)

    def forward(self, x: Tensor, ids: Tensor) -> Tensor:
        """x [B, m, H, W] holds the channels `ids` [m]."""
        return self.encode(self.embed(x, ids))

    def encode(self, tokens: Tensor) -> Tensor:
        return self.norm(self.blocks(tokens))[:, 0]

    def embed(self, x: Tensor, ids: Tensor) -> Tensor:
        tokens = self.patch_embed["proj"](x[:, None]) + self.patch_embed["channel_embed"](ids).T[:, :, None, None]
        table, (rows, cols) = self.pos_embed[:, 1:], tokens.shape[3:]
        side = math.isqrt(table.shape[1])
        if len(ids) > 1 or x.shape[2] != x.shape[3] or rows != side:
            factors = (rows + 0.1) / side, (cols + 0.1) / side
            table = (
                F.interpolate(table.mT.unflatten(2, (side, side)), scale_factor=factors, mode="bicubic").flatten(2).mT
            )
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(len(x), -1, -1)
        return torch.cat([cls, tokens.flatten(2).mT + table.repeat(1, len(ids), 1)], 1)
