"""A U-Net whose coarse skips pass through scale attention and patch attention."""

from typing import Any, ClassVar

from torch import Tensor, nn

from chvit.models.hierarchical.base import BLOCKS, CNN
from chvit.models.hierarchical.patches import PatchAttention
from chvit.models.hierarchical.scale_block import Patches
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from chvit.models.hierarchical.stages import PATCH, ImageSize, height_and_width
from chvit.models.hierarchical.unet import UNet
from chvit.models.layers.encoder import Encoder


class HierarchicalUNet(UNet):
    """Images [B, C, H, W] -> logits [B, K, H, W].

    The U-Net's levels at strides 4 to 32 are the four stages of a `HierarchicalTransformer`. After scale attention
    each token is added to the cell that it came from; after patch attention each scale token is added to its patch in
    the coarsest level. The keywords are those of `UNet` and of `HierarchicalTransformer`.
    """

    takes: ClassVar[dict[str, Any]] = CNN | BLOCKS

    def __init__(
        self,
        num_classes: int = 2,
        in_chans: int = 3,
        img_size: ImageSize = 224,
        *,
        scales: int = 4,
        embed_dim: int = 384,
        depth: int = 4,
        num_heads: int = 6,
        patch_depth: int | None = None,
        patch_layers: str = "blocks",
        **unet: Any,
    ) -> None:
        super().__init__(num_classes, in_chans, img_size, **unet)
        self._record(locals(), "unet")
        block, patch_depth = self._block_options(), depth if patch_depth is None else patch_depth
        grid, channels = [side // PATCH for side in height_and_width(img_size)], self.channels[2:]
        self.tokenizer = ScaleTokenizer(channels, embed_dim, scales)
        self.scale_blocks = Encoder.build(embed_dim, depth, num_heads, **block)
        self.scale_norm = nn.LayerNorm(embed_dim, eps=1e-6)
        self.patch_attention = PatchAttention(grid, embed_dim, patch_depth, num_heads, patch_layers, **block)
        self.to_skips = nn.ModuleList(nn.Conv2d(embed_dim, channels[stage], 1) for stage in self.tokenizer.stages)
        self.to_bottom = nn.Conv2d(embed_dim, channels[-1], 1)

    def encode(self, x: Tensor) -> list[Tensor]:
        levels = super().encode(x)
        stages, grid = levels[2:], levels[-1].shape[2:]
        tokens = self.tokenizer(stages)
        tokens = self.scale_blocks(tokens.flatten(0, 2), Patches(*tokens.shape[:3]), self.scale_norm).view(tokens.shape)
        for to_skip, (stage, attended) in zip(self.to_skips, self.tokenizer.to_maps(tokens, grid).items(), strict=True):
            stages[stage] = stages[stage] + to_skip(attended)
        patches = self.patch_attention(tokens[:, :, 0], grid, cls_only=False)[:, 1:]
        stages[-1] = stages[-1] + self.to_bottom(patches.mT.unflatten(2, grid))
        return levels[:2] + stages
