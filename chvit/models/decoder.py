"""The decoder of masked training: from the visible tokens to the pixels of every patch of every channel."""

import torch
from torch import Tensor, nn

from chvit.models.layers.encoder import Encoder, init_linear
from chvit.models.layers.plan import Plan
from chvit.models.layers.readout import PatchTokens
from chvit_kernels.patch_embed.layout import CHANNEL, IMAGE, PLANE

_HEAD_WIDTH = 32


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

    def forward(self, encoded: PatchTokens, visible: Tensor, plan: Plan, axial: bool) -> Tensor:
        """[K, N, P * P] for a stack of K planes, of which the encoder was given the patches `visible` [K, V].

        `plan` lays out the whole stack: for each image its features, then all N patches of each plane.
        """
        (patches, width), planes, images = self.pos_embed.shape, visible.shape[0], encoded.features.shape[0]
        # The encoder's padding goes to a spare plane, which is dropped.
        plane = torch.where(encoded.image == images, planes, encoded.plane)
        seen = (plane[:, None] * patches + visible[encoded.plane]).flatten()
        tokens = self.embed(encoded.tokens).flatten(0, 1).to(self.mask_token.dtype)
        grid = self.mask_token.expand((planes + 1) * patches, width).index_copy(0, seen, tokens)
        # The row of the plan's table for each plane of the stack. Both end in the same padding.
        table, numbers = plan.table.long(), torch.arange(planes, device=grid.device)
        listed = numbers.index_copy(0, torch.where(table[:, IMAGE] < 0, numbers, table[:, PLANE]), numbers)
        grid = grid.unflatten(0, (-1, patches))[:planes] + self.pos_embed
        grid = grid + self.channel_embed[table[listed, CHANNEL], None]
        at = (plan.first_rows(patches, 1)[listed, None] + torch.arange(patches, device=grid.device)).flatten()
        sequences = plan.sequences(patches, 1, self.channel_embed.shape[0], axial)
        rows = grid.new_zeros(images + planes * patches, width).index_copy(0, at, grid.flatten(0, 1))
        firsts = sequences.by_image(plan.cu_seqlens[:-1]).long()
        rows = rows.index_copy(0, firsts, self.embed(encoded.features).to(rows.dtype))
        (rows,) = self.blocks(rows, sequences, self.norm)
        return self.pixels(rows.index_select(0, at)).unflatten(0, (planes, patches))
