"""The Fully Attentional Network of Zhou et al. (2022): a ViT whose MLPs are gated by attention over hidden channels.

The blocks see patches alone. A CLS token then reads them through two blocks of class attention.
"""

import itertools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.baselines.vit import PatchEmbed
from chvit.models.layers.block import Block, NormLayer
from chvit.models.layers.calls import ExtraTokens, Images
from chvit.models.layers.encoder import init_linear
from chvit.models.layers.sequences import Packed
from chvit.models.transformer import Settings, Transformer, takes_settings

_CLASS_BLOCKS, _FREQUENCIES = 2, 16


class ChannelAttention(nn.Module):
    """[B, h, w, D] -> the same: an MLP with a depthwise convolution, each of whose outputs is gated for each image.

    The gate of hidden channel d is a sigmoid of the overlap of two softmaxes over the patches: that of its query, and
    that of the mean input of its head, the prototype. So it costs D dot products, where full attention would cost D^2.
    """

    def __init__(self, dim: int, hidden: int, num_heads: int, drop: float, norm_layer: NormLayer) -> None:
        super().__init__()
        self.query = nn.Linear(dim, dim)
        self.temperature = nn.Parameter(torch.ones(num_heads))
        self.fc1 = nn.Linear(dim, hidden)
        self.local = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden)
        self.fc2 = nn.Linear(hidden, dim)
        self.drop = nn.Dropout(drop)
        self.norm = norm_layer(dim)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(x)
        hidden = hidden + F.gelu(self.local(hidden.movedim(3, 1))).movedim(1, 3)
        values = self.norm(self.drop(self.fc2(self.drop(hidden))))
        heads, wide = (len(self.temperature), -1), torch.promote_types(x.dtype, torch.float32)
        queries = self.query(x).flatten(1, 2).unflatten(2, heads).softmax(1, dtype=wide)
        prototype = x.flatten(1, 2).unflatten(2, heads).mean(3, keepdim=True).softmax(1, dtype=wide)
        gates = (queries * prototype).sum(1).sigmoid() * self.temperature[:, None]
        return values * gates.flatten(1)[:, None, None].to(values.dtype)


class FANBlock(Block):
    """The Encoder's block, with `ChannelAttention` for its MLP."""

    def __init__(self, dim: int, num_heads: int, *, norm_layer: NormLayer, drop: float, **block: Any) -> None:
        super().__init__(dim, num_heads, norm_layer=norm_layer, drop=drop, **block)
        self.mlp: Any = ChannelAttention(dim, self.mlp.fc1.out_features, num_heads, drop, norm_layer)

    def _mix(self, rows: Tensor, sequences: Packed) -> Tensor:
        return self.mlp(rows.unflatten(0, (sequences.images, *sequences.grid))).flatten(0, 2)


class ConvPatchEmbed(nn.Module):
    """[B, C, H, W] -> [B, N, D], by 3 x 3 convolutions that each halve the size and double the width."""

    def __init__(self, patch_size: int, in_chans: int, embed_dim: int) -> None:
        super().__init__()
        if patch_size < 2 or patch_size & (patch_size - 1):
            raise InputError(f"patch_size is {patch_size}; it needs to be 2, 4, 8, 16, ..., or use stem='linear'")
        self.patch_size = patch_size
        widths = [in_chans, *(max(1, embed_dim >> halvings) for halvings in range(int(math.log2(patch_size)))[::-1])]
        layers: list[nn.Module] = []
        for narrow, wide in itertools.pairwise(widths):
            layers += [nn.Conv2d(narrow, wide, 3, 2, 1, bias=False), nn.BatchNorm2d(wide), nn.GELU()]
        self.proj = nn.Sequential(*layers[:-1])

    def forward(self, x: Tensor) -> Tensor:
        height, width = (side - side % self.patch_size for side in x.shape[2:])
        return self.proj(x[:, :, :height, :width]).flatten(2).mT


class FAN(Transformer):
    """`stem` is "conv" or "linear": how patches are embedded. Absent channels are treated as by the ViT."""

    @takes_settings
    def __init__(self, *official: Any, stem: str = "conv", **keywords: Any) -> None:
        settings = Settings(*official, **keywords)
        super().__init__(settings, stem=stem)
        if stem not in ("conv", "linear"):
            raise InputError(f"stem is {stem!r}; it needs 'conv' or 'linear'")
        self.hcs, sizes = settings.hcs, (self.patch_size, self.in_chans, self.embed_dim)
        self.patch_embed: Any = ConvPatchEmbed(*sizes) if stem == "conv" else PatchEmbed(self.img_size, *sizes)
        self.cls_token = settings.table(1)
        self.pos_proj = nn.Linear(4 * _FREQUENCIES, self.embed_dim).apply(init_linear)
        self.pos_drop = nn.Dropout(settings.drop_rate)
        self.blocks = settings.encoder(kind=FANBlock)
        self.class_blocks = settings.encoder(depth=_CLASS_BLOCKS, drop_path_rate=0.0)
        self.norm = settings.norm_layer(self.embed_dim)
        self.head = settings.head()

    def forward(
        self, x: Images, extra_tokens: ExtraTokens = None, *, drop_path: Tensor | None = None, **selection: Any
    ) -> Tensor:
        """The normed CLS token of each image: [B, D]. `head` is not applied. `drop_path` needs x as one batch."""
        call = self._planned(x, extra_tokens, **selection)
        return call.merge([self._normed(self._layers(part, 1, drop_path)[0][:, 0]) for part in call.parts])

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of the first block, which has no CLS token: [B, N, D], or a list of [N, D] where lengths differ."""
        call = self._planned(x, extra_tokens, **selection)
        return call.merge([self._embed(self._mixed(*part)).flatten(1, 2) for part in call.parts])

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """The normed tokens [B, 1 + N, D] after each of the last `n` blocks. Only the last two change the CLS row."""
        call = self._planned(x, extra_tokens, **selection)
        layers = zip(*(self._layers(part, n) for part in call.parts), strict=True)
        return [call.merge([self._normed(tokens) for tokens in parts]) for parts in layers]

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last class attention, whose one query is CLS: [B, H, 1, 1 + N], or a list where lengths differ."""
        call, last = self._planned(x, extra_tokens, **selection), self.class_blocks[-1]
        before = [self._layers(part, 2)[0].to(self.cls_token.dtype) for part in call.parts]
        return call.merge([last(tokens, return_attention=True)[:, :, :1] for tokens in before])

    def _normed(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens.to(self.cls_token.dtype))

    def _embed(self, x: Tensor) -> Tensor:
        """[B, h, w, D]. A patch's position is a linear map of the sines and cosines of its place in the image."""
        patches = self.patch_embed(x).unflatten(1, [side // self.patch_embed.patch_size for side in x.shape[2:]])
        like: dict[str, Any] = {"device": x.device, "dtype": torch.promote_types(x.dtype, torch.float32)}
        places = torch.meshgrid([torch.arange(1, n + 1, **like) / n for n in patches.shape[1:3]], indexing="ij")
        rates = 2 * math.pi * 1e-4 ** (torch.arange(_FREQUENCIES, **like) / _FREQUENCIES)
        angles = (torch.stack(places, 2)[..., None] * rates).flatten(2)
        return self.pos_drop(patches + self.pos_proj(torch.cat([angles.sin(), angles.cos()], 2).to(x.dtype)))

    def _layers(self, part: tuple[Tensor, Any], count: int, drop_path: Tensor | None = None) -> list[Tensor]:
        """The tokens [B, 1 + N, D] after each of the last `count` blocks, class attention included."""
        embedded = self._embed(self._mixed(*part))
        images, rows, cols, _ = embedded.shape
        grids = Packed.equal(images, rows * cols, embedded.device)._replace(grid=(rows, cols))
        last = max(1, count - _CLASS_BLOCKS)
        outputs = self.blocks(embedded.flatten(0, 2), grids, nn.Identity(), last, drop_path=drop_path)
        cls = self.cls_token.expand(images, 1, -1)
        layers = [torch.cat([cls, patches.unflatten(0, (images, rows * cols))], 1) for patches in outputs]
        sequences = Packed.equal(images, 1 + rows * cols, embedded.device)
        for block in self.class_blocks:
            stream, branch = block(layers[-1].flatten(0, 1), sequences=sequences, first_only=True)
            layers.append(torch.cat([(stream + branch)[:, None], layers[-1][:, 1:]], 1))
        return layers[max(0, len(layers) - count) :]
