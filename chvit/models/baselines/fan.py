"""The Fully Attentional Network of Zhou et al. (2022): a ViT whose MLPs are gated by attention over hidden channels.

The blocks see patches alone. A CLS token then reads them through two blocks of class attention.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.baselines.baseline import Baseline
from chvit.models.baselines.vit import PatchEmbed
from chvit.models.channelvit.model import ExtraTokens, Images
from chvit.models.layers.encoder import Block, Encoder, NormLayer, add_norm, init_linear
from chvit.models.layers.sequences import Packed

_CLASS_BLOCKS, _FREQUENCIES = 2, 16


@dataclass(frozen=True)
class Grids:
    """The Encoder's sequences, each of which is a grid of `rows` x `cols` patches."""

    packed: Packed
    rows: int
    cols: int

    @property
    def images(self) -> int:
        return self.packed.images

    def image_of_row(self, rows: Tensor) -> Tensor:
        return self.packed.image_of_row(rows)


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

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *,
        sequences: Grids,
        branch: Tensor | None,
        scales: tuple[Tensor | None, Tensor | None],
        first_only: bool,
    ) -> tuple[Tensor, Tensor]:
        normed, x = add_norm(self.norm1, branch, x, scales[0])
        normed, x = add_norm(self.norm2, self.ls1(self.attn(normed, sequences.packed)), x, scales[1])
        grids = normed.unflatten(0, (sequences.images, sequences.rows, sequences.cols))
        return x, self.ls2(self.mlp(grids).flatten(0, 2))


class ConvPatchEmbed(nn.Module):
    """[B, C, H, W] -> [B, D, H // P, W // P], by 3 x 3 convolutions that each halve the size and double the width."""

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
        return self.proj(x[:, :, :height, :width])


class FAN(Baseline):
    """`stem` is "conv" or "linear": how patches are embedded. Absent channels are treated as by the ViT."""

    def __init__(self, *sizes: Any, stem: str = "conv", **keywords: Any) -> None:
        if stem not in ("conv", "linear"):
            raise InputError(f"stem is {stem!r}; it needs 'conv' or 'linear'")
        self.stem = stem
        super().__init__(*sizes, **keywords)

    def _build(self, norm_layer: NormLayer) -> None:
        sizes, width = (self.patch_size, self.in_chans, self.embed_dim), self.embed_dim
        self.patch_embed = ConvPatchEmbed(*sizes) if self.stem == "conv" else PatchEmbed(self.img_size, *sizes)
        self.cls_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(1, 1, width), std=0.02))
        self.pos_proj = nn.Linear(4 * _FREQUENCIES, width).apply(init_linear)
        self.pos_drop = nn.Dropout(self._sizes["drop_rate"])
        block = {name: self._sizes[name] for name in ("num_heads", "mlp_ratio", "qkv_bias", "qk_scale", "layer_scale")}
        block |= {
            "norm_layer": norm_layer,
            "drop": self._sizes["drop_rate"],
            "attn_drop": self._sizes["attn_drop_rate"],
        }
        with torch.device("meta"):  # For its checks and its drop-path rates.
            rates = [plain.drop_path_rate for plain in self._encoder(norm_layer)]
        self.blocks = Encoder(FANBlock(width, drop_path=rate, **block) for rate in rates).apply(init_linear)
        self.class_blocks = self._encoder(norm_layer, depth=_CLASS_BLOCKS, drop_path_rate=0.0)
        self.norm = norm_layer(width)

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        return super().config | {"stem": self.stem}

    def forward(self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None) -> Tensor:
        """The normed CLS token of each image: [B, D]. As in the other models, `head` is not applied."""
        batches = self._read(x, extra_tokens, channels=channels, mask=mask)
        tokens = [self._layers(self._mixed(part), 1)[0][:, 0] for part in batches.parts]
        return batches.merge([self._normed(cls) for cls in tokens])

    def prepare_tokens(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The input of the first block, which has no CLS token: [B, N, D], or a list of [N, D] where lengths differ."""
        batches = self._read(x, extra_tokens, **selection)
        return batches.merge([self._embed(self._mixed(part)).flatten(1, 2) for part in batches.parts])

    def get_intermediate_layers(
        self, x: Images, extra_tokens: ExtraTokens = None, n: int = 1, **selection: Any
    ) -> list[Any]:
        """The normed tokens [B, 1 + N, D] after each of the last `n` blocks. Only the last two change the CLS row."""
        batches = self._read(x, extra_tokens, **selection)
        layers = zip(*(self._layers(self._mixed(part), n) for part in batches.parts), strict=True)
        return [batches.merge([self._normed(tokens) for tokens in parts]) for parts in layers]

    def get_last_selfattention(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Any:
        """The last class attention, whose one query is CLS: [B, H, 1, 1 + N], or a list where lengths differ."""
        batches, last = self._read(x, extra_tokens, **selection), self.class_blocks[-1]
        before = [self._layers(self._mixed(part), 2)[0].to(self.cls_token.dtype) for part in batches.parts]
        return batches.merge([last(tokens, return_attention=True)[:, :, :1] for tokens in before])

    def _normed(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens.to(self.cls_token.dtype))

    def _embed(self, x: Tensor) -> Tensor:
        """[B, h, w, D]. A patch's position is a linear map of the sines and cosines of its place in the image."""
        patches = self.patch_embed(x).movedim(1, 3)
        like: dict[str, Any] = {"device": x.device, "dtype": torch.promote_types(x.dtype, torch.float32)}
        places = torch.meshgrid([torch.arange(1, n + 1, **like) / n for n in patches.shape[1:3]], indexing="ij")
        rates = 2 * math.pi * 1e-4 ** (torch.arange(_FREQUENCIES, **like) / _FREQUENCIES)
        angles = (torch.stack(places, 2)[..., None] * rates).flatten(2)
        return self.pos_drop(patches + self.pos_proj(torch.cat([angles.sin(), angles.cos()], 2).to(x.dtype)))

    def _layers(self, x: Tensor, count: int) -> list[Tensor]:
        """The tokens [B, 1 + N, D] after each of the last `count` blocks, class attention included."""
        embedded = self._embed(x)
        images, rows, cols, _ = embedded.shape
        grids: Any = Grids(Packed.equal(images, rows * cols, x.device), rows, cols)
        outputs = self.blocks.last_outputs(embedded.flatten(0, 2), grids, nn.Identity(), max(1, count - _CLASS_BLOCKS))
        cls = self.cls_token.expand(images, 1, -1)
        layers = [torch.cat([cls, patches.unflatten(0, (images, rows * cols))], 1) for patches in outputs]
        sequences = Packed.equal(images, 1 + rows * cols, x.device)
        for block in self.class_blocks:
            stream, branch = block(layers[-1].flatten(0, 1), sequences=sequences, first_only=True)
            layers.append(torch.cat([(stream + branch)[:, None], layers[-1][:, 1:]], 1))
        return layers[max(0, len(layers) - count) :]
