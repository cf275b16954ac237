"""The Hierarchical Transformer of Tang, Zhang and Tasdizen, "Bring Scale To Your Attention", and its baselines."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.hierarchical.cnn import (
    BLOCKS,
    CNN,
    PATCH,
    CnnModel,
    ImageSize,
    Stages,
    check_images,
    height_and_width,
)
from chvit.models.hierarchical.patches import PatchAttention
from chvit.models.hierarchical.scale_block import Patches
from chvit.models.hierarchical.scale_tokens import ScaleTokenizer
from chvit.models.layers.calls import ExtraTokens
from chvit.models.layers.encoder import Encoder, init_linear
from chvit.models.layers.intake import Placement
from chvit.sampling import check_mode


class CnnClassifier(CnnModel):
    """`head(forward_features(x))`. A subclass sets `num_features` and `head` by `add_head`."""

    gives = "logits"
    takes: ClassVar[dict[str, Any]] = CNN | BLOCKS | {"zoom": None}

    def __init__(self, keywords: dict[str, Any]) -> None:
        super().__init__(keywords)
        sides, zoom = height_and_width(keywords["img_size"]), self._keywords["zoom"]
        if zoom is None:  # A 32 px image would be a single patch. Enlarged four times, each pixel is a cell.
            zoom = 4 if max(sides) == PATCH else 1
        self.backbone = Stages(self._keywords, keywords["pretrained"], zoom)
        self.grid = tuple(side * zoom // PATCH for side in sides)

    def add_head(self, num_features: int, num_classes: int) -> None:
        if num_classes < 0:
            raise InputError(f"num_classes is {num_classes}; it needs to be 1 or more, or 0 for features")
        self.num_features = num_features
        self.head = nn.Linear(num_features, num_classes).apply(init_linear) if num_classes else nn.Identity()

    def forward(self, x: Any, *arguments: Any, **keywords: Any) -> Tensor:
        """Logits [B, K], for the arguments of `forward_features`; with `num_classes=0`, the features."""
        return self.head(self.forward_features(x, *arguments, **keywords))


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
        (first,) = self.scale_blocks(tokens.flatten(0, 2), patches, self.scale_norm, first_only=True)
        return first.to(tokens.dtype).unflatten(0, tokens.shape[:2])

    def forward_features(self, x: Tensor, *, plan: Placement | None = None) -> Tensor:  # type: ignore[override]
        maps = self.backbone(self._mixed(x, plan))
        return self.patch_attention(self.attend_scales(maps), maps[-1].shape[2:])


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
