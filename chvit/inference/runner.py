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

from chvit.data import statistics
from chvit.data.batch import Batch
from chvit.data.limits import check_tokens
from chvit.data.progress import track
from chvit.data.statistics import PixelStatistics
from chvit.data.tables.manifest import Row
from chvit.data.windows import Framing
from chvit.errors import InputError
from chvit.inference.config import InferenceConfig
from chvit.inference.reader import Reader
from chvit.models.channels import with_channels
from chvit.runs.loading import load
from chvit.runs.trained import TrainedModel, is_channel_aware
from chvit.training import hardware

log = logging.getLogger("chvit")

ModelLike = str | Path | nn.Module
_ROWS_MEASURED = 512


class Runner:
    def __init__(self, model: ModelLike, manifest: str | Path, config: InferenceConfig) -> None:
        self.config = config
        module = model if isinstance(model, nn.Module) else load(model)
        self.model = module if isinstance(module, TrainedModel) else _wrap_bare(module, manifest, config)
        self.reader = Reader(manifest, self.model.channel_names, self.model.reading, config)
        self.manifest = self.reader.manifest
        self.framing = self.model.framing
        if config.img_size is not None:
            self.framing = replace(self.framing, img_size=config.img_size)
            if patch_size := self.model.backbone.config.get("patch_size"):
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
        self.device = torch.device(hardware.device_type(config))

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
            with torch.no_grad(), hardware.autocast(self.config, self.device):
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
            yield chunk, self.model.images(batch), batch.keep


def _wrap_bare(backbone: Any, manifest: str | Path, config: InferenceConfig) -> TrainedModel:
    """Weights from elsewhere carry no pixel statistics, so they are measured on rows spread over the manifest."""
    own = getattr(backbone, "config", None)
    if not isinstance(own, dict) or "in_chans" not in own:
        raise InputError(f"the model is a {type(backbone).__name__}; it needs to be one of chvit's own")
    count, names, img_size = own["in_chans"], own.get("channel_names"), own.get("img_size", 224)
    if not isinstance(img_size, int):
        if len(set(img_size)) > 1:
            raise InputError(f"the model takes images of {img_size[0]} x {img_size[1]}; the commands need a square one")
        img_size = img_size[0]
    alike = getattr(backbone, "channels_are_alike", False)
    reader = Reader(manifest, names, {}, replace(config, channels=config.channels if names or alike else None))
    if config.img_size is None:
        log.info(f"Images are brought to {img_size} px, the model's own size; --img-size sets another.")
    img_size = config.img_size or img_size
    framing = Framing(img_size, "crop" if getattr(backbone, "segments", False) else "resize", config.crop_size)
    stride = max(1, sum(1 for _ in reader.manifest) // _ROWS_MEASURED)
    if names is None:
        for _ in reader.items(itertools.islice(reader.manifest, 0, None, stride), framing):
            pass
        names = reader.matcher.channels
        if alike:
            backbone, count = with_channels(backbone, names), len(names)
            own = backbone.config
        elif len(names) != count:
            raise InputError(
                f"the model has {count} unnamed channels and {manifest} has {len(names)} ({', '.join(names)}); they "
                "can only be matched in order. Give the model channel_names, or the manifest as many channels"
            )
        else:
            log.warning(f"The model names no channels; they are taken to be {', '.join(names)}, in this order.")
    if own.get("pixel_mean") is not None or own.get("pixel_std") is not None:  # it normalises raw pixels itself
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
    masks = {"values": classes} if getattr(backbone, "segments", False) else None
    model = TrainedModel(backbone, names, asdict(pixels), asdict(framing), [str(i) for i in classes], masks=masks)
    if classes and is_channel_aware(backbone):
        model.head = backbone.head
    return model
