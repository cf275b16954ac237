"""The ordinary Vision Transformer: one token per patch, over all channels."""

from typing import Any

import torch
from torch import Tensor, nn

from chvit.models.layers import positions
from chvit.models.layers.calls import Call, ExtraTokens, Images
from chvit.models.layers.intake import Sampler, rescale
from chvit.models.layers.sequences import Packed, join, pack
from chvit.models.token_methods import TokenMethods
from chvit.models.transformer import Settings, takes_settings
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


class VisionTransformer(TokenMethods):
    """A drop-in for the official baseline, with the call forms of ChannelViT."""

    @takes_settings
    def __init__(
        self,
        *official: Any,
        memory_tokens: int = 0,
        gated_pool: bool = False,
        resampling: str | None = None,
        **keywords: Any,
    ) -> None:
        settings = Settings(*official, **keywords)
        super().__init__(settings, memory_tokens=memory_tokens, gated_pool=gated_pool, resampling=resampling)
        self.resampling = positions.checked_way(resampling)
        self.patch_embed = PatchEmbed(self.img_size, self.patch_size, self.in_chans, self.embed_dim)
        self.cls_token, self.pos_embed = settings.table(1), settings.table(1 + self.patch_embed.num_patches)
        self.pos_drop, self.blocks = nn.Dropout(settings.drop_rate), settings.encoder()
        self.norm = settings.norm_layer(self.embed_dim)
        self._add_memory_and_pool(settings, memory_tokens, gated_pool)
        self.head, self.hcs = settings.head(), settings.hcs

    def forward(
        self,
        x: Images,
        extra_tokens: ExtraTokens = None,
        *,
        drop_path: Tensor | None = None,
        output: str = "features",
        **selection: Any,
    ) -> Any:
        """The normed CLS token of each image: [B, D]. As officially, `head` is not applied."""
        if output != "features":
            return self._other_output(output, x, extra_tokens, drop_path=drop_path, **selection)
        return self.encode_packed(*self.packed_tokens(x, extra_tokens, **selection), drop_path)

    def embed_packed(self, call: Call) -> tuple[Tensor, Packed]:
        parts = []
        for pixels, plan in call.parts:
            patches = self.patch_embed(self._mixed(pixels, plan), sampled=True)
            tokens = torch.cat([self._extras().expand(patches.shape[0], -1, -1), patches], 1)
            parts.append(pack(self.pos_drop(tokens + self._positions(self._table(), *pixels.shape[2:]))))
        return join(parts, call.order)

    def _places(self, call: Call, sequences: Packed, length: int) -> tuple[Tensor, ...]:
        first_rows = sequences.by_image(sequences.cu_seqlens[:-1]).long() + self.num_extra_tokens
        image = torch.arange(sequences.images, device=first_rows.device)
        return first_rows, image, torch.zeros_like(image), image

    @property
    def channels_are_alike(self) -> bool:
        return self._alike(self.patch_embed.proj.weight.transpose(0, 1))

    def interpolate_pos_encoding(self, x: Tensor, w: int, h: int) -> Tensor:
        """What is added to the tokens of an image of `w` x `h` pixels: [1, num_extra_tokens + N, D]."""
        return self._positions(self.pos_embed[0], w, h)[None]

    def _positions(self, table: Tensor, height: int, width: int) -> Tensor:
        rows, cols = height // self.patch_size, width // self.patch_size
        stored = height == width and rows * cols == table.shape[0] - 1
        if stored and not self.memory_tokens:
            return table
        grid = table[1:] if stored else positions.resample(table[1:], rows, cols, self.resampling or "native")
        return torch.cat([self._extra_positions(table[:1]), grid])
