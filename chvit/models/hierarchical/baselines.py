"""The Hierarchical Transformer's baselines: the CNN alone, and a ViT on its last stage."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from chvit.models.hierarchical.base import CnnClassifier
from chvit.models.hierarchical.patches import PatchAttention
from chvit.models.hierarchical.stages import ImageSize, check_images
from chvit.models.layers.calls import ExtraTokens, Images


class ConvClassifier(CnnClassifier):
    """The CNN alone: a linear head on the mean of its last stage. The keywords are `HierarchicalTransformer`'s.

    It is the ChannelViT paper's ResNet baseline too. So it takes ChannelViT's call forms, and treats absent channels,
    `hcs` and `input_drop` as the ViT does.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        num_classes: int = 4,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        pretrained: bool = False,
        *,
        freeze_backbone: bool = False,
        backbone_options: dict[str, Any] | None = None,
        zoom: int | None = None,
        hcs: str | None = None,
        input_drop: float = 0.0,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        super().__init__(locals())
        self._set_channels(in_chans, channel_names, hcs, input_drop)
        self.add_head(self.backbone.channels[-1], num_classes)

    def forward(self, x: Images, extra_tokens: ExtraTokens = None, **selection: Any) -> Tensor:
        """Logits [B, K]; with `num_classes=0`, the features. `selection` is `channels=` and `mask=`."""
        return self.head(self.forward_features(x, extra_tokens, **selection))

    def forward_features(  # type: ignore[override]
        self, x: Images, extra_tokens: ExtraTokens = None, *, channels: Any = None, mask: Any = None
    ) -> Tensor:
        if isinstance(x, Tensor) and not extra_tokens and channels is None:
            check_images(x, self.in_chans)
        call = self._parse(x, extra_tokens, channels=channels, mask=mask)
        return call.merge([self.backbone(self._mixed(group))[-1].mean((2, 3)) for group in call.groups])


class HybridViT(CnnClassifier):
    """A ViT whose tokens are the cells of the CNN's last stage. The keywords are `HierarchicalTransformer`'s."""

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        num_classes: int = 4,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        pretrained: bool = False,
        *,
        freeze_backbone: bool = False,
        backbone_options: dict[str, Any] | None = None,
        zoom: int | None = None,
        mlp_ratio: float = 4.0,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__(locals())
        self.projection = nn.Linear(self.backbone.channels[-1], embed_dim)
        self.patch_attention = PatchAttention(self.grid, embed_dim, depth, num_heads, **self._block_options())
        self.add_head(embed_dim, num_classes)

    def forward_features(self, x: Tensor) -> Tensor:  # type: ignore[override]
        last = self.backbone(x)[-1]
        return self.patch_attention(self.projection(last.flatten(2).mT), last.shape[2:])
