"""A model on its device, with a reader that treats pixels as its training did."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from chvit.compiling import Compiled
from chvit.data import statistics
from chvit.data.batch import Batch
from chvit.data.limits import check_tokens
from chvit.data.progress import track
from chvit.data.statistics import PixelStatistics
from chvit.data.tables.manifest import Row
from chvit.data.windows import Framing
from chvit.devices import autocast, device_type
from chvit.errors import InputError
from chvit.inference.config import InferenceConfig
from chvit.inference.reader import Reader
from chvit.models.base import Backbone
from chvit.runs.channels import with_channels
from chvit.runs.loading import load
from chvit.runs.trained import READING_VERSION, TrainedModel

log = logging.getLogger("chvit")

ModelLike = str | Path | nn.Module
_ROWS_MEASURED = 512


class Runner:
    def __init__(
        self, model: ModelLike, manifest: str | Path, config: InferenceConfig, compile: bool | None = False
    ) -> None:
        """`compile=None` compiles on a GPU."""
        self.config = config
        module = model if isinstance(model, nn.Module) else load(model)
        self.model = module if isinstance(module, TrainedModel) else _wrap_bare(module, manifest, config)
        self.reader = Reader(manifest, self.model.channel_names, self.model.reading, config)
        self.manifest = self.reader.manifest
        self.framing = self.model.framing
        if config.img_size is not None:
            self.framing = replace(self.framing, img_size=config.img_size)
            if patch_size := self.model.backbone.patch_size:
                check_tokens(len(self.model.channel_names), config.img_size, patch_size)
        self.manifest.check_crop(config.crop_size)
        if config.crop_size is not None:
            if self.model.segments and config.crop_size != self.framing.img_size:
                raise InputError("segmentation works at the images' own scale; leave out --crop-size")
            self.framing = replace(self.framing, crop_size=config.crop_size)
        if self.model.reading.get("cells") and not self.manifest.has_centres and not self.model.segments:
            log.warning(
                "The model was trained on crops round x, y, and this manifest has none: it gets whole images. "
                "--x-column and --y-column name other columns."
            )
        self.device = torch.device(device_type(config.accelerator))
        compile = self.device.type == "cuda" if compile is None else compile
        if compile and (reason := self.model.backbone.untraceable):
            log.warning(f"The model cannot be compiled, and runs without: {reason}.")
            compile = False
        self._run = Compiled(self.model.run, compile, "The model", varying=True)

    def outputs(self, images: Tensor, keep: Tensor, features: bool = False) -> Tensor:
        """The model's logits, or features, as float32, for images [B, C, S, S] with the channels in bool `keep`."""
        layout = self.model.lay_out(keep, torch.arange(keep.numel()).view_as(keep), images.shape[-1])
        return self._run.attempt(lambda: self._run(images.flatten(0, 1).detach(), layout, features)).float()

    def need_classes(self, command: str) -> None:
        if not self.model.class_names:
            raise InputError(f"{command} needs a model with classes, as `chvit train` makes; this one can only embed")

    @contextmanager
    def running(self) -> Iterator[None]:
        """A module that the caller owns goes back to its device and mode afterwards."""
        home = next(self.model.parameters()).device
        modes = {module: module.training for module in self.model.modules()}
        if home.type == self.device.type:
            self.device = home
        self.model.to(self.device).eval()
        try:
            with torch.no_grad(), autocast(self.config.precision, self.device):
                yield
            self.reader.report_absent()
        finally:
            self.model.to(home)
            for module, training in modes.items():
                module.training = training

    def track(self, rows: Iterable[Row], description: str, total: int) -> Iterator[Row]:
        return track(rows, description, total, self.config.progress)

    def batches(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Tensor, Tensor]]:
        """Rows, their normalised images [B, C, S, S] on the device, and bool [B, C] of the channels they have."""
        for chunk, windows in self.reader.chunks(rows, self.framing):
            batch = Batch(windows, len(self.model.channel_names)).to(self.device)
            table, size = self.model.table(batch.device), self.framing.img_size
            yield chunk, batch.images(table, size, self.model.statistics.per_image), batch.keep


def _wrap_bare(backbone: Any, manifest: str | Path, config: InferenceConfig) -> TrainedModel:
    """Weights from elsewhere carry no pixel statistics, so they are measured on rows spread over the manifest."""
    if not isinstance(backbone, Backbone):
        raise InputError(f"the model is a {type(backbone).__name__}; it needs to be one of chvit's own")
    count, names, img_size = backbone.in_chans, backbone.channel_names, backbone.native_size
    if not isinstance(img_size, int):
        if len(set(img_size)) > 1:
            raise InputError(f"the model takes images of {img_size[0]} x {img_size[1]}; the commands need a square one")
        img_size = img_size[0]
    alike = backbone.channels_are_alike
    reader = Reader(
        manifest,
        names,
        {"version": READING_VERSION},
        replace(config, channels=config.channels if names or alike else None),
    )
    if config.img_size is None:
        log.info(f"Images are brought to {img_size} px, the model's own size; --img-size sets another.")
    img_size = config.img_size or img_size
    framing = Framing(img_size, "crop" if backbone.gives == "masks" else "resize", config.crop_size)
    stride = max(1, sum(1 for _ in reader.manifest) // _ROWS_MEASURED)
    if names is None:
        for _ in reader.items(itertools.islice(reader.manifest, 0, None, stride), framing):
            pass
        names = reader.matcher.channels
        if alike:
            backbone, count = with_channels(backbone, names), len(names)
        elif len(names) != count:
            raise InputError(
                f"the model has {count} unnamed channels and {manifest} has {len(names)} ({', '.join(names)}); they "
                "can only be matched in order. Give the model channel_names, or the manifest as many channels"
            )
        else:
            log.warning(f"The model names no channels; they are taken to be {', '.join(names)}, in this order.")
    if backbone.config.get("pixel_mean") is not None:  # it normalises raw pixels itself
        return _with_numbered_classes(backbone, names, PixelStatistics([0.0] * count, [1.0] * count), framing)
    log.warning(
        "The model carries no pixel statistics, so they are measured on this manifest: its features cannot be "
        "compared with those of another manifest."
    )
    pixels = statistics.measure(
        lambda: (item.window for item in reader.items(itertools.islice(reader.manifest, 0, None, stride), framing)),
        _ROWS_MEASURED,
        names,
        None,
    )
    return _with_numbered_classes(backbone, names, pixels, framing)


def _with_numbered_classes(backbone: Any, names: list[str], pixels: PixelStatistics, framing: Framing) -> TrainedModel:
    """A head that came with the weights is used, and its classes are called 0, 1, ..."""
    classes = list(range(backbone.config.get("num_classes", 0)))
    masks = {"values": classes} if backbone.gives == "masks" else None
    model = TrainedModel(
        backbone, names, asdict(pixels), asdict(framing), [str(i) for i in classes], {"version": READING_VERSION}, masks
    )
    if classes and backbone.gives == "features":
        model.head = backbone.head
    return model
