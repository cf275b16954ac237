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

    def forward(self, x: Tensor, cls_only: bool = False) -> Tensor:
        if cls_only:
            dim, weight, bias = x.shape[2], self.qkv.weight, self.qkv.bias
            parts = [F.linear(x[:, :1], weight[:dim], bias[:dim]), F.linear(x, weight[dim:], bias[dim:])]
        else:
            parts = [self.qkv(x)]
        heads = self.num_heads, x.shape[2] // self.num_heads
        q, k, v = (one.transpose(1, 2) for part in parts for one in part.unflatten(2, (-1, *heads)).unbind(2))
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

    def forward(self, x: Tensor, cls_only: bool = False) -> Tensor:
        x = (x[:, :1] if cls_only else x) + self.drop(self.attn(self.norm1(x), cls_only))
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

    def encode(self, tokens: Tensor, trim: bool = False) -> Tensor:
        """With `trim`, the last block computes only what CLS needs."""
        for block in self.blocks:
            tokens = block(tokens, trim and block is self.blocks[-1])
        return self.norm(tokens)[:, 0]

    def embed(self, x: Tensor, ids: Tensor) -> Tensor:
        tokens = self.patch_embed["proj"](x[:, None]) + self.patch_embed["channel_embed"](ids).T[:, :, None, None]
        table, (rows, cols) = self.pos_embed[:, 1:], tokens.shape[3:]
        if len(ids) > 1 or x.shape[2] != x.shape[3] or rows != math.isqrt(table.shape[1]):
            table = self._resampled(rows, cols)
        cls = (self.cls_token + self.pos_embed[:, :1]).expand(len(x), -1, -1)
        return torch.cat([cls, tokens.flatten(2).mT + table.repeat(1, len(ids), 1)], 1)

    def number_patches(self, ids: Tensor) -> Tensor:
        """For `embed_patches`: each token's patch, numbered over all channels. CLS has a copy of the first number."""
        count = self.pos_embed.shape[1] - 1
        patches = (count * ids[:, None] + torch.arange(count, device=ids.device)).flatten()
        return torch.cat([patches[:1], patches])

    def embed_patches(self, x: Tensor, patches: Tensor) -> Tensor:
        """`embed` as a compiler needs it, for images of the native size with all their channels.

        The only size that varies is the number of tokens, so one graph serves every draw. Dynamo would compile again
        for one channel, and torch 2.11's Inductor fails on sizes that are products or sums, as 1 + m * N.
        """
        proj, table = self.patch_embed["proj"], self.pos_embed[0, 1:]
        side = math.isqrt(len(table))
        channel, place = patches // len(table), patches % len(table)
        grid = x.unflatten(3, (side, -1)).unflatten(2, (side, -1)).transpose(3, 4)
        pixels = grid[:, channel, place // side, place % side].flatten(2)
        if not x.is_cuda:  # CUDA's resampling copies a table whose size stays.
            table = torch.where(channel[0] == channel[-1], table, self._resampled(side, side)[0])
        tokens = F.linear(pixels, proj.weight.flatten(1), proj.bias)  # type: ignore[operator, arg-type]
        tokens = tokens + (self.patch_embed["channel_embed"](channel) + table[place])
        is_cls = torch.arange(patches.shape[0], device=x.device)[:, None] == 0
        return torch.where(is_cls, self.cls_token + self.pos_embed[:, :1], tokens)

    def _resampled(self, rows: int, cols: int) -> Tensor:
        table = self.pos_embed[:, 1:]
        side = math.isqrt(table.shape[1])
        factors = (rows + 0.1) / side, (cols + 0.1) / side
        return F.interpolate(table.mT.unflatten(2, (side, side)), scale_factor=factors, mode="bicubic").flatten(2).mT
