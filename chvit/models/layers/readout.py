"""What is read from the encoded tokens besides CLS: the patch tokens by plane, and a gate pooled from them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from chvit.models.layers.encoder import init_linear
from chvit.models.layers.fusing import call_linear
from chvit.models.layers.sequences import Packed
from chvit_kernels.attention import cls_attention


class PatchTokens(NamedTuple):
    """`features` [B, D] as `forward` gives them, and the final normed `tokens` [K, V, D] of K planes, in any order.

    The rest are int64 [K]: each plane's `image`, its `channel` id, and its number among all the planes of x. A plane
    that only pads a plan has the image B, the channel and the number 0, and tokens of zero. A ViT has one plane for all
    channels of an image, with the channel 0 and the image's number.
    """

    features: Tensor
    tokens: Tensor
    image: Tensor
    channel: Tensor
    plane: Tensor

    @classmethod
    def read(cls, features: Tensor, rows: Tensor, length: int, first_rows: Tensor, *whose: Tensor) -> "PatchTokens":
        """From the packed `rows`, in which each plane has `length` of them. `whose` are the last three fields."""
        at = first_rows[:, None] + torch.arange(length, device=rows.device)
        tokens = rows.index_select(0, at.flatten()).unflatten(0, at.shape)
        return cls(features, tokens.masked_fill((whose[0] == features.shape[0])[:, None, None], 0), *whose)

    def mean_over_channels(self) -> Tensor:
        """[B, V, D]: the mean of each image's planes."""
        images, wide = self.features.shape[0], torch.promote_types(self.tokens.dtype, torch.float32)
        sums = self.tokens.new_zeros((images + 1, *self.tokens.shape[1:]), dtype=wide)
        sums = sums.index_add(0, self.image, self.tokens.to(wide))
        counts = self.image.new_zeros(images + 1).index_add(0, self.image, torch.ones_like(self.image))
        return (sums[:images] / counts[:images, None, None]).to(self.tokens.dtype)


class GatedPool(nn.Module):
    """One learned query attends to an image's patch tokens, and the sigmoid of its result gates CLS."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.scale = num_heads, (dim // num_heads) ** -0.5
        self.query = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, dim), std=0.02))
        self.kv = nn.Linear(dim, 2 * dim, bias=False)
        self.proj = nn.Linear(dim, dim)
        self.apply(init_linear)

    def forward(self, rows: Tensor, sequences: Packed, extra: int) -> Tensor:
        """Normed rows [T, D], of which the first `extra` of each sequence are no patches -> [B, D]."""
        kv = call_linear(self.kv, rows).unflatten(1, (2, self.num_heads, -1))
        # Each sequence is cut in two, its extra rows and its patches, so that no row has to be moved.
        edges, host = (
            torch.stack([cu, cu + extra], 1).flatten()[:-1] for cu in (sequences.cu_seqlens, sequences.cu_seqlens_host)
        )
        q = self.query.view(1, self.num_heads, -1).repeat(edges.shape[0] - 1, 1, 1)
        pooled = cls_attention(q, kv, edges, scale=self.scale, cu_seqlens_host=host)[1::2].flatten(1)
        return sequences.first(rows) * self.proj(pooled).to(rows.dtype).sigmoid()
