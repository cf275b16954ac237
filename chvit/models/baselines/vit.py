"""The ordinary Vision Transformer: one token per patch, over all channels."""

from typing import Any

import torch
from torch import Tensor, nn

from chvit.models.baselines.baseline import Baseline
from chvit.models.channelvit.model import ExtraTokens, Images
from chvit.models.layers import packing, positions
from chvit.models.layers.encoder import NormLayer
from chvit.models.layers.packing import Tokens
from chvit.models.layers.sequences import Packed


class PatchEmbed(nn.Module):
    """[B, C, H, W] -> [B, D, H // P, W // P], by one linear filter."""

    def __init__(self, img_size: int, patch_size: int, in_chans: int, embed_dim: int) -> None:
        super().__init__()
        self.img_size, self.patch_size, self.num_patches = img_size, patch_size, (img_size // patch_size) ** 2
        self.proj = nn.Conv2d(in_chans, embed_dim, patch_size, patch_size)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(x)


class VisionTransformer(Baseline):
    """A drop-in for the official baseline, with the call forms of ChannelViT.

    Channels that are absent or not sampled are zeroed, and the m others scaled by C / m.
    """

    def _build(self, norm_layer: NormLayer) -> None:
        self.patch_embed = PatchEmbed(self.img_size, self.patch_size, self.in_chans, self.embed_dim)
        self.cls_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, self.embed_dim), std=0.02))
        table = torch.empty(1, 1 + self.patch_embed.num_patches, self.embed_dim)
        self.pos_embed = nn.Parameter(nn.init.trunc_normal_(table, std=0.02))
        self.pos_drop = nn.Dropout(self._sizes["drop_rate"])
        self.blocks = self._encoder(norm_layer)
        self.norm = norm_layer(self.embed_dim)

    def forward(self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None) -> Tensor:
        """The normed CLS token of each image: [B, D]. As officially, `head` is not applied."""
        tokens = self.tokenize(x, extra_tokens, channels=channels, mask=mask)
        features = self.blocks(tokens.rows, tokens.sequences, self.norm, first_only=True)
        return features.index_select(0, tokens.sequence_of)

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of the first block: [B, L, D], or a list of [L, D] where lengths differ."""
        tokens = self.tokenize(x, extra_tokens, **selection)
        return tokens.unpack(tokens.rows.to(self.pos_embed.dtype))

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """The normed tokens after each of the last `n` blocks, each shaped as by `prepare_tokens`."""
        tokens = self.tokenize(x, extra_tokens, **selection)
        return [tokens.unpack(rows) for rows in self.blocks.last_outputs(tokens.rows, tokens.sequences, self.norm, n)]

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last block's attention: [B, H, L, L], or a list of [H, L, L] where lengths differ."""
        tokens, last = self.tokenize(x, extra_tokens, **selection), self.blocks[-1]
        rows = self.blocks[:-1](tokens.rows, tokens.sequences, nn.Identity()) if len(self.blocks) > 1 else tokens.rows
        before = tokens.unpack(rows.to(self.pos_embed.dtype))
        if isinstance(before, Tensor):
            return last(before, return_attention=True)
        return [last(one, return_attention=True) for one in before]

    def tokenize(
        self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None
    ) -> Tokens:
        """Any call form as packed tokens."""
        batches = self._read(x, extra_tokens, channels=channels, mask=mask)
        return packing.join([self._embed(self._mixed(part)) for part in batches.parts], batches.images)

    def _embed(self, x: Tensor) -> Tokens:
        patches = self.patch_embed(x)
        images, _, rows, cols = patches.shape
        table = self.pos_embed[0].to(torch.promote_types(self.pos_embed.dtype, torch.float32))
        native = x.shape[2] == x.shape[3] and rows * cols == table.shape[0] - 1
        tokens = patches.flatten(2).mT + (table[1:] if native else positions.resample(table[1:], rows, cols))
        tokens = torch.cat([(self.cls_token + table[0]).expand(images, 1, -1), tokens], 1)
        sequences = Packed.equal(images, 1 + rows * cols, x.device)
        return Tokens(self.pos_drop(tokens.flatten(0, 1)), sequences, torch.arange(images, device=x.device))
