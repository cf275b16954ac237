"""The Hierarchical Transformer of Tang, Zhang and Tasdizen, "Bring Scale To Your Attention"."""

from typing import Any

from torch import Tensor, nn

from chvit.models.hierarchical.base import CnnClassifier
from chvit.models.hierarchical.patches import PatchAttention
from chvit.models.hierarchical.scale_block import Patches
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from chvit.models.hierarchical.stages import ImageSize
from chvit.models.layers.encoder import Encoder
from chvit.models.layers.intake import Placement


class HierarchicalTransformer(CnnClassifier):
    """A CNN, `depth` blocks of attention within each patch, then attention across patches: images -> logits [B, K].

    `backbone` is a timm name, built with `backbone_options`, or a module that returns feature maps at strides 4, 8, 16
    and 32. A patch has tokens from the `scales` coarsest of them. Patch attention has `patch_depth` layers (`depth` by
    default): ordinary "blocks", or the authors' "bare" attention. Images are enlarged `zoom` times before the CNN; the
    default is 4 for an `img_size` of 32, else 1. Any image whose sides 32 divides can be passed, whatever `img_size`.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        num_classes: int = 4,
        scales: int = 4,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        pretrained: bool = False,
        *,
        patch_depth: int | None = None,
        patch_layers: str = "blocks",
        **shared: Any,
    ) -> None:
        super().__init__(locals())
        block, patch_depth = self._block_options(), depth if patch_depth is None else patch_depth
        self.tokenizer = ScaleTokenizer(self.backbone.channels, embed_dim, scales)
        self.scale_blocks = Encoder.build(embed_dim, depth, num_heads, **block)
        self.scale_norm = nn.Identity()  # The Encoder ends in a norm, and this model has none here.
        self.patch_attention = PatchAttention(self.grid, embed_dim, patch_depth, num_heads, patch_layers, **block)
        self.add_head(embed_dim, num_classes)

    def attend_scales(self, maps: list[Tensor]) -> Tensor:
        """The backbone's four maps -> each patch's scale token after scale attention, [B, N, D]."""
        tokens = self.tokenizer(maps)
        patches = Patches(*tokens.shape[:3])
        first = self.scale_blocks(tokens.flatten(0, 2), patches, self.scale_norm, first_only=True)
        return first.to(tokens.dtype).unflatten(0, tokens.shape[:2])

    def forward_features(self, x: Tensor, *, plan: Placement | None = None) -> Tensor:  # type: ignore[override]
        maps = self.backbone(self._mixed(x, plan))
        return self.patch_attention(self.attend_scales(maps), maps[-1].shape[2:])
