"""A model on its device, with a reader that treats pixels as its training did."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from chvit.compiling import Compiled
from chvit.data.batch import Batch
from chvit.data.channels import refuse_idle_options
from chvit.data.limits import check_tokens
from chvit.data.pipeline import Pipeline
from chvit.data.progress import track
from chvit.data.tables.manifest import Manifest, Row, Skip
from chvit.data.windows import Window
from chvit.devices import autocast, device_type
from chvit.errors import InputError
from chvit.inference import bare
from chvit.inference.checks import InputCheck
from chvit.inference.config import EmbedConfig, InferenceConfig
from chvit.inference.normalising import Normalisation
from chvit.inference.reader import Chunk, Reader
from chvit.models.layers.calls import Selection
from chvit.models.layers.intake import Normaliser
from chvit.models.parts import changed, evaluating
from chvit.options import refuse_unused
from chvit.trained.inputs import Framing
from chvit.trained.loading import load
from chvit.trained.model import RunPlan, TrainedModel
from chvit.trained.probed import ProbedModel

log = logging.getLogger("chvit")

ModelLike = str | Path | nn.Module


class Runner:
    def __init__(self, model: ModelLike, manifest: str | Path, config: InferenceConfig, maps: bool = False) -> None:
        """With `maps`, a classifier will slide over whole images."""
        self.config = config
        module = model if isinstance(model, nn.Module) else load(model)
        self.model = module if isinstance(module, TrainedModel) else bare.wrap(module, manifest, config)
        self.reader = Reader(Manifest(manifest, config, self.model.reading), self.model.channel_names)
        self.manifest = self.reader.manifest
        refuse_idle_options(self.manifest)
        whole = maps or (self.model.segments and not isinstance(config, EmbedConfig))
        self.reader.blank &= not whole
        self.framing = self._framing(maps, whole)
        self._seen = replace(self.framing, fit="tiles") if whole else self.framing
        self._is_bare = self.reader.matcher.takes_order = module is not self.model
        self._is_checked = config.check_input and not self._is_bare
        if self._is_checked and config.crop_size is None:
            self._keep_pixel_size()
        self.normalisation = Normalisation(self.model, module, self.reader, self._seen, config)
        self.device = torch.device(device_type(config.accelerator))
        compile = getattr(config, "compile", False)
        compile = self.device.type == "cuda" if compile is None else compile
        if compile and (reason := self.model.backbone.untraceable):
            refuse_unused(config, True, reason, "compile")
            log.warning(f"The model cannot be compiled, and runs without: {reason}.")
            compile = False
        self._run = Compiled(self._read_out, compile, "The model", varying=True)

    def _framing(self, maps: bool, whole: bool) -> Framing:
        model, config, framing = self.model, self.config, self.model.framing
        if config.img_size is not None:
            framing = replace(framing, img_size=config.img_size)
            model.check_size(config.img_size)
            if patch_size := model.backbone.patch_size:
                check_tokens(len(model.channel_names), config.img_size, patch_size)
        refuse_unused(config, whole, "a map is made of all tiles", "fit")
        refuse_unused(config, self.manifest.has_centres and not whole, "rows are cropped round their centres", "fit")
        self.manifest.check_crop(None if maps or config.fit == "tiles" else config.crop_size, self.reader.blank)
        if config.crop_size is not None:
            if model.segments and config.crop_size != framing.img_size:
                raise InputError("segmentation works at the images' own scale; leave out --crop-size")
            framing = replace(framing, crop_size=config.crop_size)
        elif maps and framing.crop_size is None:
            framing = replace(framing, crop_size=model.reading.side)
        return framing if whole else replace(framing, fit=config.fit or framing.fit)

    def _keep_pixel_size(self) -> None:
        """A georeferenced image is resampled, and a crop of any other is cut larger or smaller."""
        size, has_centres = self.model.reading.pixel_size, self.manifest.has_centres
        if not self.manifest.reading.is_literal and (has_centres or self._seen.fit in ("crop", "tiles")):
            self.manifest.pixel_size = size
        if has_centres and not self.model.segments:
            self.reader.pixel_size = size

    def readout(self, asked: str | None) -> str:
        """Weights whose channels are alike tell them apart only by giving each its own features."""
        is_blind = self._is_bare and self.model.backbone.channels_are_alike and len(self.reader.used) > 1
        own = self.model.readout if isinstance(self.model, ProbedModel) else "isolated" if is_blind else "cls"
        self.model.check_embeds(readout := asked or own)
        return readout

    def outputs(self, images: Tensor, keep: Tensor, readout: str | None = None) -> Tensor:
        """The model's logits, or features, as float32, for images [B, C, S, S] with the channels in bool `keep`.

        The readouts "channels" and "isolated" give [B, C, D], with NaN for a channel that is not kept.
        """
        if readout is None and isinstance(self.model, ProbedModel) and self.model.readout != "cls":
            return self.model.logits(self.outputs(images, keep, self.model.readout)).float()
        source, kept = torch.arange(keep.numel()).view_as(keep), keep
        if readout == "isolated":  # Each plane becomes an image of its own.
            image, channel = keep.nonzero().T
            source, kept = source[image], channel[:, None] == torch.arange(keep.shape[1])
        plan = self.model.plan(Selection.stacked(kept, images.shape[-1], source=source))
        stack, read = images.flatten(0, 1).detach(), "cls" if readout == "isolated" else readout
        found = self._run.attempt(lambda: self._run(stack, plan, read)).float()
        if readout != "isolated":
            return found
        return found.new_full((*keep.shape, found.shape[1]), torch.nan).index_put((image, channel), found)

    def _read_out(self, stack: Tensor, plan: RunPlan, readout: str | None) -> Tensor:
        """The number of planes comes first here, since that is the size that may change without a new compilation."""
        return self.model.read_out(stack[None], plan, readout)

    def need_classes(self, command: str) -> None:
        if not self.model.class_names:
            raise InputError(f"{command} needs a model with classes, as `chvit train` makes; this one can only embed")

    @contextmanager
    def running(self, rows: range | None = None) -> Iterator[None]:
        """For these rows of the table, or all. The caller's own module goes back to its device and mode afterwards."""
        if self._is_checked:
            InputCheck(self.model, self.reader, self._seen, self.normalisation.keeps_range).start(rows)
        home = next(self.model.parameters()).device
        if home.type == self.device.type and self.device.index is None:
            self.device = home
        self.model.to(self.device)
        try:
            on_device = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
            holders = [part for part in self.model.modules() if isinstance(part, Normaliser)]
            normalised_here = changed(holders, "applies_statistics", not self.normalisation.took_over)
            precision = autocast(self.config.precision, self.device)
            with evaluating(self.model), on_device, normalised_here, precision:
                yield
            self.reader.report_absent()
        finally:
            self.model.to(home)

    def track(self, rows: Iterable[Row], description: str, total: int) -> Iterator[Row]:
        return track(rows, description, total, self.config.progress)

    def images(self, rows: Sequence[Row], windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
        """Normalised images [B, C, S, S] on the device, and bool [B, C] of the channels that they have."""
        batch = Batch(windows, len(self.model.channel_names)).to(self.device)
        table = self.normalisation.table(rows, batch.keep)
        return Pipeline(table, self.framing.img_size, self.normalisation.per_image).images(batch), batch.keep

    def batches(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Tensor, Tensor]]:
        """Rows with their `images`."""
        for chunk in self.reader.chunks(rows, self.framing, self.config.batch_size):
            yield chunk.rows, *self.images(chunk.rows, chunk.windows)

    def results(
        self, rows: Iterable[Row], compute: Callable[[Tensor, Tensor], Tensor], skip: Skip | None = None
    ) -> Iterator[tuple[list[Row], Tensor]]:
        """Rows, and `compute(images, keep)` for them on the host. A row of several tiles gets the mean over those."""
        place, total, weight = -1, torch.zeros(()), 0.0
        for chunk, values in self._computed(rows, compute, skip):
            if self.framing.fit != "tiles":
                yield chunk.rows, values
                continue
            for row, value, share, is_last in zip(chunk.rows, values, chunk.weights, chunk.ends, strict=True):
                if row.place != place:
                    place, total, weight = row.place, torch.zeros(()), 0.0
                share = max(share, 1e-12)  # An image without any data still gets a result.
                total, weight = total + share * value.double(), weight + share
                if is_last:
                    yield [row], (total / weight).float()[None]

    def _computed(
        self, rows: Iterable[Row], compute: Callable[[Tensor, Tensor], Tensor], skip: Skip | None
    ) -> Iterator[tuple[Chunk, Tensor]]:
        """A result is fetched only after the next batch has been read, so a GPU works while the host reads."""
        chunks = self.reader.chunks(rows, self.framing, self.config.batch_size, skip)
        waiting: list[tuple[Chunk, Tensor]] = []
        while True:
            try:
                chunk = next(chunks, None)
            except InputError:
                yield from ((own, values.cpu()) for own, values in waiting)
                raise
            yield from ((own, values.cpu()) for own, values in waiting)
            if chunk is None:
                return
            waiting = [(chunk, compute(*self.images(chunk.rows, chunk.windows)))]
