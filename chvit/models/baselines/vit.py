"""The ordinary Vision Transformer: one token per patch, over all channels."""

from typing import Any

import torch
from torch import Tensor, nn

from chvit.models.layers import positions
from chvit.models.layers.block import NormLayer
from chvit.models.layers.calls import ExtraTokens, Images
from chvit.models.layers.intake import Sampler, rescale
from chvit.models.layers.readout import PlaneRows
from chvit.models.layers.sequences import Tokens
from chvit.models.transformer import ClsTransformer
from chvit.sampling import sample_channels


class PatchEmbed(Sampler):
    """[B, C, H, W] -> [B, N, D], by one linear filter. Called alone, it samples channels as the official one does."""

    def __init__(self, img_size: int, patch_size: int, in_chans: int, embed_dim: int) -> None:
        super().__init__()
        self.img_size, self.patch_size, self.num_patches = img_size, patch_size, (img_size // patch_size) ** 2
        self.proj = nn.Conv2d(in_chans, embed_dim, patch_size, patch_size)

    def forward(self, x: Tensor, extra_tokens: ExtraTokens = None, *, sampled: bool = False) -> Tensor:
        if self.sampling and not sampled:
            x = rescale(x, sample_channels(torch.ones(x.shape[:2], dtype=torch.bool, device="cpu"), self.sampling))
        return self.proj(x).flatten(2).mT


class VisionTransformer(ClsTransformer):
    """A drop-in for the official baseline, with the call forms of ChannelViT."""

    def _build(
        self, norm_layer: NormLayer, enable_sample: bool | None, memory_tokens: int = 0, gated_pool: bool = False
    ) -> None:
        self.patch_embed = PatchEmbed(self.img_size, self._keywords["patch_size"], self.in_chans, self.embed_dim)
        self._add_tables()
        self._add_encoder(norm_layer)
        self._add_options(memory_tokens, gated_pool)

    def _weights_by_channel(self) -> list[Tensor]:
        return [self.patch_embed.proj.weight.transpose(0, 1)]

    def tokenize(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Tokens:
        self._refuse_patches(selection.pop("patches", None))
        groups, order = self._parse(x, extra_tokens, **selection)
        return Tokens.join([self._embed(self._mixed(group)) for group in groups], order)

    def _tokenize_by_plane(self, x: Images, extra_tokens: ExtraTokens, **selection: Any) -> tuple[Tokens, PlaneRows]:
        tokens, (rows, cols) = self.tokenize(x, extra_tokens, **selection), self._one_grid(x)
        first_row = tokens.sequences.cu_seqlens[tokens.sequence_of].long() + self.num_extra_tokens
        image = torch.arange(first_row.shape[0], device=first_row.device)
        return tokens, PlaneRows(rows * cols, first_row, image, torch.zeros_like(image), image)

    def interpolate_pos_encoding(self, x: Tensor, w: int, h: int) -> Tensor:
        """What is added to the tokens of an image of `w` x `h` pixels: [1, num_extra_tokens + N, D]."""
        return self._positions(self.pos_embed[0], w, h)[None]

    def _positions(self, table: Tensor, height: int, width: int) -> Tensor:
        rows, cols = self._grid(height, width)
        stored = height == width and rows * cols == table.shape[0] - 1
        if stored and not self.memory_tokens:
            return table
        grid = table[1:] if stored else positions.resample(table[1:], rows, cols)
        return torch.cat([self._extra_positions(table), grid])

    def _embed(self, x: Tensor) -> Tokens:
        patches = self.patch_embed(x, sampled=True)
        tokens = torch.cat([self._extras().expand(x.shape[0], -1, -1), patches], 1)
        return Tokens.dense(self.pos_drop(tokens + self._positions(self._table(), *x.shape[2:])))
