"""Masked training, after ChA-MAEViT (Pham, Caicedo and Plummer, 2025): from some patches of some channels, to all."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.data.batch import Batch, Drawn
from chvit.data.pipeline import Pipeline, Prepared
from chvit.errors import InputError
from chvit.models.decoder import Decoder
from chvit.models.layers.calls import Selection, ranks
from chvit.models.layers.plan import Plan, Planner
from chvit.runs import report
from chvit.runs.schedules import Progress
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.objectives.base import Objective, count_tokens, drop_path_factors
from chvit.training.objectives.patches import draw_patches, patch_counts
from chvit.training.objectives.supervised import Criterion, Supervised
from chvit_kernels.patch_embed.reference import as_patches
from chvit_kernels.runtime import to_device

_FOURIER_WEIGHT = 0.01
_DRAWN_CHANNELS = 8


class Inputs(NamedTuple):
    """The encoder's `plan` holds the `visible` patches [K, V] of the drawn planes, and the decoder's holds everything.

    `weights` [K, N] is each patch's share of the loss: 0 for one that the encoder sees, and for padding.
    """

    batch: Prepared
    plan: RunPlan
    decoder_plan: Plan
    visible: Tensor
    weights: Tensor
    drop_path: Tensor | None


def _moments(patches: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(patches, 2, correction=0, keepdim=True)
    return mean, (variance + 1e-6).sqrt()


class Masked(Objective):
    """Hides the share `--reconstruct` of each drawn channel's patches, and all of the channels that were not drawn.

    With a `criterion`, the same pass also learns the labels, whose loss gets `--label-weight`.
    """

    reads_undrawn = True
    picture = "reconstructions.png"
    fourier: Tensor

    def __init__(
        self, model: TrainedModel, pipeline: Pipeline, config: Any, criterion: Criterion | None = None
    ) -> None:
        super().__init__()
        backbone, self.size, hidden = model.backbone, model.backbone.patch_size or 1, config.reconstruct
        self.model, self.pipeline, self.config, self.criterion = model, pipeline, config, criterion
        self.metric = "loss" if criterion is None else model.task.metric
        self.share = 1 - hidden
        self.patches, self.visible = patch_counts(backbone, model.framing.img_size, self.share)
        if self.visible == self.patches and (config.hcs == "none" or len(model.channel_names) == 1):
            raise InputError(
                f"--reconstruct {hidden:g} hides none of a channel's {self.patches} patch(es), and no channel is "
                "dropped; raise it, lower --patch-size, or pass --hcs balanced"
            )
        width = config.decoder_width or max(32, backbone.num_features // 64 * 32)
        self.decoder = Decoder(
            backbone.num_features, width, config.decoder_depth, len(model.channel_names), self.patches, self.size
        )
        # A patch's Fourier transform as a real matrix, which compiles where complex numbers would not.
        basis = torch.fft.fft2(torch.eye(self.size**2).unflatten(1, (self.size, self.size)), norm="ortho").flatten(1)
        self.register_buffer("fourier", torch.cat([basis.real, basis.imag], 1), persistent=False)

    def tokens(self, batch: Batch) -> int:
        keep = batch.drawn.keep if batch.drawn else batch.keep
        return count_tokens(self.model.backbone, keep, self.pipeline.size, self.share)

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Inputs:
        model, prepared, side = self.model, self.pipeline.prepare(batch, self.training), self.pipeline.size
        planes, (drawn, capacity) = len(prepared.pixels), batch.drawn or Drawn(batch.keep, 0)
        image, channel = batch.keep.nonzero().T
        visible = draw_patches(model.backbone, batch.seeds, batch.keep, planes, side, self.share)
        hidden = torch.zeros(len(visible), self.patches)
        hidden[: len(image)] = 1
        hidden[: len(image)].scatter_(
            1, visible[: len(image)], (~drawn[image, channel])[:, None].float().expand(-1, self.visible)
        )
        counts = (batch.keep.sum(1) * self.patches - drawn.sum(1) * self.visible).clamp(min=1)
        hidden[: len(image)] /= counts[image, None] * len(batch)
        planner = Planner(batch.keep.shape[1], self.size, batch.device)
        return Inputs(
            prepared,
            model.plan(Selection.stacked(drawn, side, capacity, ranks(batch.keep)), patches=visible),
            planner.plan(Selection.stacked(batch.keep, side, planes)),
            to_device(visible, batch.device),
            to_device(hidden, batch.device),
            drop_path_factors(model.backbone, batch.seeds),
        )

    def _reconstruct(self, inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        """The features [B, D]; the true patches [K, N, P * P]; and the decoder's, each normalised by itself."""
        pixels, plan = self.pipeline(inputs.batch)[0], inputs.plan.backbone
        encoded = self.model.backbone.forward_tokens(pixels, plan=plan, drop_path=inputs.drop_path)  # type: ignore
        guessed = self.decoder(encoded, inputs.visible, inputs.decoder_plan, self.model.backbone.attention == "axial")
        return encoded.features, as_patches(pixels[0], self.size), guessed.float()

    def _loss(self, true: Tensor, guessed: Tensor, weights: Tensor) -> Tensor:
        with torch.autocast(true.device.type, enabled=False):
            mean, spread = _moments(true)
            true = (true - mean) / spread
            magnitudes = [
                ((own @ self.fourier).unflatten(2, (2, -1)).square().sum(2) + 1e-12).sqrt() for own in (true, guessed)
            ]
            errors = (guessed - true).square() + _FOURIER_WEIGHT * (magnitudes[0] - magnitudes[1]).abs()
            return (errors.mean(2) * weights).sum()

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        features, true, guessed = self._reconstruct(inputs)
        loss = self._loss(true, guessed, inputs.weights)
        if self.criterion is None:
            return {"loss": loss}
        own = self.criterion(self.model.classify(features, plan=inputs.plan), inputs.batch.targets)
        total = loss + self.config.label_weight * own["loss"]
        return own | {"loss": total, "label_loss": own["loss"], "reconstruction": loss}

    def tally(self, batch: Batch) -> Tensor:
        """Labels are scored with nothing hidden."""
        if self.criterion is None:
            return super().tally(batch)
        return Supervised(self.model, self.pipeline, self.criterion).eval().tally(batch)

    def scores(self, tally: Tensor) -> dict[str, float]:
        if self.criterion is None:
            return super().scores(tally)
        scores = self.criterion.scores(tally)
        return {"label_loss": scores.pop("loss"), **scores}

    def draw(self, batch: Batch, path: Path) -> None:
        """The last image loses a whole channel. A hidden patch is drawn with the mean and spread of the true one."""
        batch.seeds, drawn = np.arange(len(batch), dtype=np.uint64), batch.keep.clone()
        drawn[-1, drawn[-1].int().argmax()] = bool(drawn[-1].sum() == 1)
        batch.drawn = Drawn(drawn, 0)
        inputs = self.prepare(batch)
        _, true, guessed = self._reconstruct(inputs)
        (mean, spread), hidden, across = _moments(true), inputs.weights[..., None] > 0, int(self.patches**0.5)
        views = torch.stack(
            [true, true.masked_fill(hidden, torch.nan), torch.where(hidden, guessed * spread + mean, true)], 1
        )
        views = views.view(-1, 3, across, across, self.size, self.size).transpose(3, 4).flatten(4).flatten(2, 3)
        shown = batch.keep.any(0).nonzero()[:_DRAWN_CHANNELS, 0]
        dense = views.new_full((*batch.keep.shape, *views.shape[1:]), torch.nan).cpu()
        dense[batch.keep] = views.cpu()
        report.plot_reconstructions(path, dense[:, shown].numpy(), [self.model.channel_names[i] for i in shown])
