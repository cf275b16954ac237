"""What `chvit train` saves: a backbone, its head, and all that is needed to treat new pixels as training did."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.base import Backbone
from chvit.models.classifiers import CombinationClassifier, DenseHead, make_classifier
from chvit.models.layers.calls import Selection
from chvit.models.layers.readout import PatchTokens
from chvit.models.saving import Saveable
from chvit.names import select_channels
from chvit.trained.inputs import Framing, MaskCoding, PixelStatistics, normalize
from chvit.trained.reading import Reading
from chvit.trained.tasks import Multilabel, Regression, Segmentation, Task
from chvit_kernels.runtime import to_device

Channels = Sequence[str | int] | None


class RunPlan(NamedTuple):
    """The backbone's plan, and bool [B, C] on the device of the channels that each image has."""

    backbone: Any
    keep: Tensor


class TrainedModel(Saveable):
    """`model(model.normalize(pixels))` gives logits, or features where there are no classes.

    `pixels`, `framing` and `masks` are the fields of PixelStatistics, Framing and MaskCoding; `reading` holds the
    options with which the files were read. `classifier` is one of `classifiers.CLASSIFIERS`. A model whose `task` is
    "regress" gives a number; `target` is the mean and standard deviation of those that it was trained on.
    """

    def __init__(
        self,
        backbone: Backbone,
        channel_names: Sequence[str],
        pixels: dict[str, Any],
        framing: dict[str, Any],
        class_names: Sequence[str] = (),
        reading: dict[str, Any] | None = None,
        masks: dict[str, Any] | None = None,
        classifier: str = "linear",
        task: str = "classify",
        target: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self._record(locals(), "backbone")
        self.backbone = backbone
        self.channel_names, self.class_names = list(channel_names), list(class_names)
        self.statistics, self.framing = PixelStatistics(**pixels), Framing(**framing)
        self.reading, self.mask_coding = Reading(**reading or {}), None if masks is None else MaskCoding(**masks)
        self.segments, self.classifier = backbone.gives == "masks" or masks is not None, classifier
        kind = Segmentation if self.segments else Multilabel if task == "multilabel" else Task
        self.task = kind() if target is None else Regression(*target)
        self.head: nn.Module = nn.Identity()
        if backbone.gives == "features" and self.segments:
            self.check_size(self.framing.img_size)
            self.head = DenseHead(backbone.num_features, backbone.patch_size or 1, len(class_names))
        elif backbone.gives == "features" and self.class_names:
            self.head = make_classifier(classifier, backbone.num_features, len(channel_names), len(class_names))

    def _current(self) -> dict[str, Any]:
        current = {name: getattr(self, name) for name in ("backbone", "channel_names", "class_names")}
        return current | {"reading": self.reading.stored()}

    def normalize(self, pixels: Tensor, channels: Channels = None) -> Tensor:
        """Raw pixels [..., m, H, W] as the model's input. `channels` says which they are, if not all in order."""
        table = to_device(self.statistics.table()[self._ids(pixels, channels)], pixels.device)
        return normalize(pixels.float(), table, self.statistics.per_image)

    def plan(
        self, x: Tensor | Selection, mask: Tensor | None = None, *, channels: Channels = None, **options: Any
    ) -> RunPlan:
        """The host's share of a call, for `model(x, plan=...)`. See `Backbone.plan`."""
        if isinstance(x, Selection):
            keep, ids = x.keep, None
        else:
            keep, ids = self._combination(len(x), mask, channels), self._ids(x, channels) if channels else None
        plan = self.backbone.plan(x, mask=mask, channels=ids, **options)
        return RunPlan(plan, to_device(keep, self.backbone.weight_device))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None = None,
        *,
        channels: Channels = None,
        plan: RunPlan | None = None,
        **keywords: Any,
    ) -> Tensor:
        """Normalised x [B, m, H, W] -> [B, K], or [B, K, H, W] for segmentation. bool `mask` [B, m] keeps planes."""
        keywords = {name: value for name, value in keywords.items() if value is not None}
        keywords |= self._for_backbone(x, mask, channels, plan)
        if not isinstance(self.head, DenseHead):
            return self.classify(self.backbone(x, **keywords), mask, channels=channels, plan=plan)
        logits = self.head(self.backbone.feature_map(x, **keywords))  # type: ignore[operator]
        below, beside = x.shape[-2] - logits.shape[-2], x.shape[-1] - logits.shape[-1]  # past the last whole patch
        return nn.functional.pad(logits, (0, beside, 0, below), "replicate") if below or beside else logits

    def features(
        self, x: Tensor, mask: Tensor | None = None, *, channels: Channels = None, plan: RunPlan | None = None
    ) -> Tensor:
        """What the classifier reads, [B, D]."""
        self.check_embeds()
        return self.backbone.forward_features(x, **self._for_backbone(x, mask, channels, plan))

    def feature_map(self, x: Tensor, mask: Tensor | None = None, *, channels: Channels = None) -> Tensor:
        """The patch tokens on their grid, averaged over each image's channels: [B, D, H / P, W / P]."""
        if not self.backbone.has_patch_tokens:
            raise InputError(
                f"a {type(self.backbone).__name__} has no grid of patch tokens; it needs a ChannelViT or a ViT"
            )
        return self.backbone.feature_map(x, **self._for_backbone(x, mask, channels, None))  # type: ignore[operator]

    def classify(
        self, features: Tensor, mask: Tensor | None = None, *, channels: Channels = None, plan: RunPlan | None = None
    ) -> Tensor:
        """`head` on the `features` of this `mask` and these `channels`, which some classifiers are told."""
        if isinstance(self.head, CombinationClassifier):
            keep = self._combination(len(features), mask, channels) if plan is None else plan.keep
            logits = self.head(features, keep)
        else:
            logits = self.head(features)
        task = self.task
        return logits.float() * task.spread + task.centre if isinstance(task, Regression) else logits

    def read_out(self, x: Tensor, plan: RunPlan, readout: str | None) -> Tensor:
        """The logits; or for "cls" the `features`, for "mean" the mean of the patch tokens, and for "channels" that of
        each channel: [B, C, D], with NaN for one that is not kept."""
        if readout in (None, "cls"):
            return self.features(x, plan=plan) if readout else self(x, plan=plan)
        found: PatchTokens = self.backbone.forward_tokens(x, plan=plan.backbone)  # type: ignore[operator]
        found = found._replace(tokens=found.tokens.float().mean(1, keepdim=True))
        if readout == "mean":
            return found.mean_over_channels()[:, 0]
        images, channels = plan.keep.shape
        table = found.tokens.new_full((images + 1, channels, found.tokens.shape[2]), torch.nan)
        return table.index_put((found.image, found.channel), found.tokens[:, 0])[:images]

    def check_embeds(self, readout: str = "cls") -> None:
        kind = type(self.backbone).__name__
        if self.backbone.gives == "masks":
            raise InputError("a segmentation model has no feature vector per image; `chvit predict` gives its masks")
        if readout == "mean" and not self.backbone.has_patch_tokens:
            raise InputError(f"--readout mean needs patch tokens, and a {kind} gives none; use cls or isolated")
        if readout == "channels" and self.backbone.reads != "tokens":
            raise InputError(f"--readout channels needs the tokens of a ChannelViT, and this is a {kind}; use isolated")

    def check_size(self, img_size: int) -> None:
        if self.segments and (patch := self.backbone.patch_size) and img_size % patch:
            raise InputError(f"--img-size is {img_size}; to segment, it must be a whole number of patches of {patch}")

    def _combination(self, images: int, mask: Tensor | None, channels: Channels) -> Tensor:
        """bool [B, C] of the channels in a call."""
        keep = torch.zeros(images, len(self.channel_names), dtype=torch.bool)
        keep[:, self._ids(None, channels)] = True if mask is None else torch.as_tensor(mask).cpu()
        return keep

    def _ids(self, x: Tensor | None, channels: Channels) -> list[int]:
        names = self.channel_names if channels is None else select_channels(channels, self.channel_names)
        if x is not None and (x.dim() < 3 or x.shape[-3] != len(names)):
            raise InputError(
                f"x has shape {list(x.shape)}; it needs the {len(names)} plane(s) {', '.join(names)} on its third axis "
                "from the end, or channels=[...] to say which it has"
            )
        return [self.channel_names.index(name) for name in names]

    def _for_backbone(self, x: Tensor, mask: Tensor | None, channels: Channels, plan: RunPlan | None) -> dict[str, Any]:
        """A call's keywords. A backbone that is built on a CNN is told of absent channels by a plan."""
        if plan is not None:
            if mask is not None or channels is not None:
                raise InputError("plan came with channels or mask; give those to model.plan")
            return {"plan": plan.backbone}
        selection: dict[str, Any] = {"mask": mask, "channels": None if channels is None else self._ids(x, channels)}
        return selection if self.backbone.gives == "features" else {"plan": self.backbone.plan(x, **selection)}
