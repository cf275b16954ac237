"""The decoder of masked training: from the visible tokens to the pixels of every patch of every channel."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from chvit.models.layers.encoder import Encoder, init_linear
from chvit.models.layers.readout import PatchTokens
from chvit.models.layers.sequences import Axial, Packed
from chvit_kernels.runtime import to_device

_HEAD_WIDTH = 32


class Places(NamedTuple):
    """The decoder's rows for a stack of K planes: for each image its features, then all N patches of each plane.

    `first_row` and `channel` are [K], and `visible` [K, V] holds the patches that the encoder was given.
    """

    first_row: Tensor
    channel: Tensor
    visible: Tensor
    cu_seqlens: Tensor
    cu_seqlens_host: Tensor
    axial: Axial | None

    @classmethod
    def of(cls, keep: Tensor, visible: Tensor, patches: int, device: torch.device, is_axial: bool) -> "Places":
        """The stack holds the planes of bool `keep` [B, C] image by image, and then any padding."""
        (image, channel), planes = keep.nonzero().T, torch.arange(len(visible))
        padding = 0, len(planes) - len(image)
        first_row = planes * patches + 1 + nn.functional.pad(image, padding, value=len(keep) - 1)
        cu_seqlens = nn.functional.pad((1 + keep.sum(1) * patches).cumsum(0), (1, 0)).int()
        parts = first_row, nn.functional.pad(channel, padding), visible, cu_seqlens.clone()
        axial = Axial.equal(len(keep), patches, 1, device) if is_axial else None
        return cls._make([*(to_device(part, device) for part in parts), cu_seqlens, axial])


class Decoder(nn.Module):
    """One for all channels. A place holds its encoded token or the mask token, and embeddings of where it is."""

    def __init__(self, features: int, width: int, depth: int, channels: int, patches: int, patch_size: int) -> None:
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.mask_token = nn.Parameter(torch.zeros(width))
        # As large as the tokens, or the hidden places would at first all look alike.
        self.pos_embed = nn.Parameter(torch.randn(patches, width) / 2)
        self.channel_embed = nn.Parameter(torch.randn(channels, width) / 2)
        self.blocks = Encoder.build(width, depth, width // _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else 1)
        for layer in (module for module in self.blocks.modules() if isinstance(module, nn.Linear)):
            nn.init.xavier_uniform_(layer.weight)  # All that a hidden place learns of the image passes through these.
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pixels = nn.Linear(width, patch_size**2).apply(init_linear)

    def forward(self, encoded: PatchTokens, places: Places) -> Tensor:
        """[K, N, P * P]"""
        (patches, width), planes, images = self.pos_embed.shape, places.channel.shape[0], encoded.features.shape[0]
        # The encoder's padding goes to a spare plane, which is dropped.
        plane = torch.where(encoded.image == images, planes, encoded.plane)
        seen = (plane[:, None] * patches + places.visible[encoded.plane]).flatten()
        tokens = self.embed(encoded.tokens).flatten(0, 1).to(self.mask_token.dtype)
        grid = self.mask_token.expand((planes + 1) * patches, width).index_copy(0, seen, tokens)
        grid = grid.unflatten(0, (-1, patches))[:planes] + self.pos_embed + self.channel_embed[places.channel, None]
        at = (places.first_row[:, None] + torch.arange(patches, device=grid.device)).flatten()
        rows = grid.new_zeros(images + planes * patches, width).index_copy(0, at, grid.flatten(0, 1))
        rows = rows.index_copy(0, places.cu_seqlens[:-1].long(), self.embed(encoded.features).to(rows.dtype))
        longest = 1 + self.channel_embed.shape[0] * patches
        sequences = Packed(places.cu_seqlens, places.cu_seqlens_host, longest, places.axial)
        return self.pixels(self.blocks(rows, sequences, self.norm).index_select(0, at)).unflatten(0, (planes, patches))
