"""What `chvit probe` saves: a linear classifier on the CLS tokens of a backbone's last blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from chvit.models.layers.encoder import Encoder
from chvit.runs.trained import TrainedModel


def has_cls_blocks(backbone: nn.Module) -> bool:
    """Whether its features are the CLS token of one Encoder, as those of a ChannelViT and a ViT are."""
    return hasattr(backbone, "tokenize") and isinstance(getattr(backbone, "blocks", None), Encoder)


class ProbedModel(TrainedModel):
    """`head` reads the last block, as in any trained model, and `earlier_head` the `blocks - 1` before it."""

    def __init__(self, backbone: Any, *arguments: Any, blocks: int = 1, **keywords: Any) -> None:
        super().__init__(backbone, *arguments, **keywords)
        self.blocks, dim, classes = blocks, backbone.num_features, len(self.class_names)
        # A CNN keeps its own classifier inside, and whoever fine-tunes one expects no weights in `head`.
        self._last_head = "head" if self._channel_aware else "probe_head"
        self.add_module(self._last_head, nn.Linear(dim, classes))
        self.earlier_head = nn.Linear((blocks - 1) * dim, classes, bias=False) if blocks > 1 else None

    @property
    def config(self) -> dict[str, Any]:  # type: ignore[override]
        return super().config | {"blocks": self.blocks}

    def block_features(
        self, x: Tensor, mask: Tensor | None = None, *, channels: Sequence[str | int] | None = None
    ) -> Tensor:
        """The normed CLS tokens of the last blocks, side by side and the last one last: [B, blocks * D]."""
        if self.blocks == 1:
            return self.features(x, mask, channels=channels)
        backbone = self.backbone
        tokens = backbone.tokenize(x, mask=mask, channels=None if channels is None else self._ids(x, channels))
        outputs = backbone.blocks.last_outputs(tokens.rows, tokens.sequences, backbone.norm, self.blocks, True)
        return torch.cat(outputs, 1).index_select(0, tokens.sequence_of)

    def forward(self, x: Tensor, mask: Tensor | None = None, *, channels: Sequence[str | int] | None = None) -> Tensor:
        features, dim = self.block_features(x, mask, channels=channels), self.backbone.num_features
        logits = self.get_submodule(self._last_head)(features[:, -dim:])
        return logits if self.earlier_head is None else logits + self.earlier_head(features[:, :-dim])

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """Take one linear layer over `block_features`: [K, blocks * D] and [K]."""
        dim = self.backbone.num_features
        self.get_submodule(self._last_head).load_state_dict({"weight": weight[:, -dim:], "bias": bias})
        if self.earlier_head is not None:
            self.earlier_head.load_state_dict({"weight": weight[:, :-dim]})
