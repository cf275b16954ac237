"""What `chvit probe` saves: a linear classifier on a backbone's frozen features."""

from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.classifiers import ChannelsClassifier
from chvit.trained.model import Channels, RunPlan, TrainedModel

PER_CHANNEL = ("channels", "isolated")  # the readouts that give [B, C, D]


class ProbedModel(TrainedModel):
    """`head` reads the last block by `readout`, and `earlier_head` the CLS tokens of the `blocks - 1` before it."""

    backbone: Any

    def __init__(self, backbone: Any, *arguments: Any, blocks: int = 1, readout: str = "cls", **keywords: Any) -> None:
        super().__init__(backbone, *arguments, **keywords)
        self._record({"blocks": blocks, "readout": readout})
        self.blocks, self.readout, dim, classes = blocks, readout, backbone.num_features, len(self.class_names)
        # A CNN keeps its own classifier inside, and whoever fine-tunes one expects no weights in `head`.
        self._last_head = "head" if backbone.gives == "features" else "probe_head"
        channels = len(self.channel_names)
        head = ChannelsClassifier(channels, dim, classes) if readout in PER_CHANNEL else nn.Linear(dim, classes)
        self.add_module(self._last_head, head)
        self.earlier_head = nn.Linear((blocks - 1) * dim, classes, bias=False) if blocks > 1 else None

    def block_features(
        self, x: Tensor, mask: Tensor | None = None, *, channels: Channels = None, plan: RunPlan | None = None
    ) -> Tensor:
        """What `logits` reads. For "cls", the normed CLS tokens of the last blocks in turn: [B, blocks * D]."""
        if self.readout == "isolated":
            if plan is not None:
                raise InputError("this model runs each channel alone, and takes no plan; give it mask or channels")
            return self._isolated(x, mask, channels)
        if self.readout != "cls":
            return self.read_out(x, plan or self.plan(x, mask, channels=channels), self.readout)
        keywords = self._for_backbone(x, mask, channels, plan)
        if self.blocks == 1:
            return self.backbone.forward_features(x, **keywords)
        return self.backbone.encode_packed(*self.backbone.packed_tokens(x, **keywords), n=self.blocks)

    def _isolated(self, x: Tensor, mask: Tensor | None, channels: Channels) -> Tensor:
        ids, keep = self._ids(x, channels), self._combination(len(x), mask, channels).to(x.device)
        alone = [self.features(x[:, [plane]], channels=[self.channel_names[i]]).float() for plane, i in enumerate(ids)]
        table = alone[0].new_zeros(*keep.shape, alone[0].shape[1])
        table[:, ids] = torch.stack(alone, 1)
        return table.masked_fill(~keep[..., None], torch.nan)

    def set_classifier(self, weight: Tensor, bias: Tensor, usual: Tensor) -> None:
        """Take one linear layer over the flattened `block_features`: [K, F] and [K]. `usual` [F] is their mean."""
        dim, head = self.backbone.num_features, self.get_submodule(self._last_head)
        if self.readout in PER_CHANNEL:
            by_channel = {"weight": weight.unflatten(1, (-1, dim)), "usual": usual.view(-1, dim)}
            head.load_state_dict(by_channel | {"bias": bias + weight @ usual})
        else:
            head.load_state_dict({"weight": weight[:, -dim:], "bias": bias})
        if self.earlier_head is not None:
            self.earlier_head.load_state_dict({"weight": weight[:, :-dim]})

    def logits(self, features: Tensor) -> Tensor:
        dim = self.backbone.num_features
        logits = getattr(self, self._last_head)(features[..., -dim:])
        return logits if self.earlier_head is None else logits + self.earlier_head(features[:, :-dim])

    def forward(self, x: Tensor, mask: Tensor | None = None, **selection: Any) -> Tensor:  # type: ignore[override]
        return self.logits(self.block_features(x, mask, **selection))
