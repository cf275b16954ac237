"""The Hierarchical Transformer's baselines: the CNN alone, and a ViT on its last stage."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from chvit.models.hierarchical.base import CNN, CnnClassifier
from chvit.models.hierarchical.patches import PatchAttention
from chvit.models.hierarchical.stages import ImageSize, check_images
from chvit.models.layers.calls import ExtraTokens
from chvit.models.layers.intake import Placement
from chvit.sampling import check_mode


class ConvClassifier(CnnClassifier):
    """The CNN alone: a linear head on the mean of its last stage. The keywords are `HierarchicalTransformer`'s.

    It is the ChannelViT paper's ResNet baseline too. So it takes ChannelViT's call forms, and treats absent channels,
    `hcs` and `input_drop` as the ViT does.
    """

    takes: ClassVar[dict[str, Any]] = CNN | {"zoom": None}

    def __init__(
        self,
        backbone: str | nn.Module = "resnet18",
        num_classes: int = 4,
        img_size: ImageSize = 224,
        in_chans: int = 3,
        pretrained: bool = False,
        *,
        hcs: str | None = None,
        input_drop: float = 0.0,
        channel_names: Sequence[str] | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(locals())
        check_mode(hcs)
        self.hcs = hcs
        self.add_head(self.backbone.channels[-1], num_classes)

    def forward_features(self, x: Any, extra_tokens: ExtraTokens = None, **selection: Any) -> Tensor:
        if isinstance(x, Tensor) and not extra_tokens and all(selection.get(n) is None for n in ("channels", "plan")):
            check_images(x, self.in_chans)
        call = self._planned(x, extra_tokens, **selection)
        return call.merge([self.backbone(self._mixed(*part))[-1].mean((2, 3)) for part in call.parts])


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
        **shared: Any,
    ) -> None:
        super().__init__(locals())
        self.projection = nn.Linear(self.backbone.channels[-1], embed_dim)
        self.patch_attention = PatchAttention(self.grid, embed_dim, depth, num_heads, **self._block_options())
        self.add_head(embed_dim, num_classes)

    def forward_features(self, x: Tensor, *, plan: Placement | None = None) -> Tensor:  # type: ignore[override]
        last = self.backbone(self._mixed(x, plan))[-1]
        return self.patch_attention(self.projection(last.flatten(2).mT), last.shape[2:])
