"""What `chvit probe` saves: a linear classifier on the CLS tokens of a backbone's last blocks."""

from typing import Any

from torch import Tensor, nn

from chvit.trained.model import Channels, RunPlan, TrainedModel


class ProbedModel(TrainedModel):
    """`head` reads the last block, as in any trained model, and `earlier_head` the `blocks - 1` before it."""

    backbone: Any

    def __init__(self, backbone: Any, *arguments: Any, blocks: int = 1, **keywords: Any) -> None:
        super().__init__(backbone, *arguments, **keywords)
        self.blocks, dim, classes = blocks, backbone.num_features, len(self.class_names)
        # A CNN keeps its own classifier inside, and whoever fine-tunes one expects no weights in `head`.
        self._last_head = "head" if backbone.gives == "features" else "probe_head"
        self.add_module(self._last_head, nn.Linear(dim, classes))
        self.earlier_head = nn.Linear((blocks - 1) * dim, classes, bias=False) if blocks > 1 else None

    def _current(self) -> dict[str, Any]:
        return super()._current() | {"blocks": self.blocks}

    def block_features(
        self, x: Tensor, mask: Tensor | None = None, *, channels: Channels = None, plan: RunPlan | None = None
    ) -> Tensor:
        """The normed CLS tokens of the last blocks, side by side and the last one last: [B, blocks * D]."""
        keywords = self._for_backbone(x, mask, channels, plan)
        if self.blocks == 1:
            return self.backbone.forward_features(x, **keywords)
        return self.backbone.last_cls_tokens(x, self.blocks, **keywords)

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """Take one linear layer over `block_features`: [K, blocks * D] and [K]."""
        dim = self.backbone.num_features
        self.get_submodule(self._last_head).load_state_dict({"weight": weight[:, -dim:], "bias": bias})
        if self.earlier_head is not None:
            self.earlier_head.load_state_dict({"weight": weight[:, :-dim]})

    def forward(self, x: Tensor, mask: Tensor | None = None, **selection: Any) -> Tensor:  # type: ignore[override]
        features, dim = self.block_features(x, mask, **selection), self.backbone.num_features
        logits = getattr(self, self._last_head)(features[:, -dim:])
        return logits if self.earlier_head is None else logits + self.earlier_head(features[:, :-dim])
