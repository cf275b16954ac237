"""The one way from a batch to a model's input, for training, validation and inference.

host:    inputs = pipeline.prepare(batch)
device:  pixels, targets = pipeline(inputs)
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.augment import Augmentation, View
from chvit.data.batch import Batch
from chvit.data.dataset import ImageSet
from chvit.trained.inputs import normalize
from chvit.trained.model import TrainedModel
from chvit_kernels.runtime import to_device

_CONVERTED_AT_ONCE = 1 << 26  # pixels; whole fields are converted in parts


class Prepared(NamedTuple):
    """A batch's planes [K, S, S] in the order of `batch.keep.nonzero()`, then its padding, and what remains to be done.

    `gaps` are the `nodata` and the `boxes` of planes that have not been normalised yet.
    """

    pixels: Tensor
    slots: Tensor
    gaps: tuple[Tensor, Tensor] | None
    view: View | None
    targets: Tensor | None


@dataclass
class Pipeline:
    """Planes are normalised by `table`, which is `PixelStatistics.table`, or by their batch's own, and resized to
    `size`. In training, `augment` then changes them, and moves masks with them. A channel that was not drawn takes no
    memory and no time.

    "converted" is the plain route: planes of any size and number type are normalised before the step, a few at a time.
    Where all are alike, training takes the `route` "fused": the step normalises them, in one pass with the
    augmentation where it is compiled. A run keeps its route, so that its step has one form.
    """

    table: Tensor
    size: int
    per_image: bool = False
    augment: Augmentation | None = None
    route: Literal["converted", "fused"] = "converted"

    @classmethod
    def for_run(cls, model: TrainedModel, images: ImageSet, augment: Augmentation | None) -> "Pipeline":
        size, statistics, sides = model.framing.img_size, model.statistics, images.window_sides(model.framing)
        mixed = len(sides) > 1 or len(images.number_types) > 1 or max(sides) > 2 * size or images.tables is not None
        return cls(statistics.table(), size, statistics.per_image, augment, "converted" if mixed else "fused")

    def prepare(self, batch: Batch, training: bool = False) -> Prepared:
        if self.table.device != batch.device:
            self.table = self.table.to(batch.device)
        view = None
        if training and self.augment is not None:
            view = self.augment.draw(batch.seeds, batch.keep.shape[1], batch.device, moves=self.augment.moves)
        if not training or self.route == "converted":
            return Prepared(*self._converted(batch), None, view, batch.targets)
        ((pixels, slots, nodata, boxes),) = batch.groups
        return Prepared(pixels, slots, (nodata, boxes), view, batch.targets)

    def __call__(self, inputs: Prepared) -> tuple[Tensor, Tensor | None]:
        """The stack of planes [1, K, S, S], and the targets."""
        pixels, slots, gaps, view, targets = inputs
        if gaps is not None:
            pixels = self._normalised(self.table, pixels, slots, *gaps)
        if targets is not None and targets.dim() == 3:
            targets = targets.long() if view is None else view.of_masks(targets)
        return (pixels if view is None else view.of_planes(pixels, slots, self.size))[None], targets

    def images(self, batch: Batch) -> Tensor:
        """The batch without augmentation, as float32 [B, C, S, S]. An absent channel is 0."""
        (planes, slots, *_), kept = self.prepare(batch), int(batch.keep.sum())
        if kept < batch.keep.numel():
            dense = planes.new_zeros(batch.keep.numel(), self.size, self.size)
            planes = dense.index_copy_(0, slots[:kept], planes[:kept])
        return planes[: batch.keep.numel()].unflatten(0, batch.keep.shape)

    def _normalised(self, table: Tensor, pixels: Tensor, slots: Tensor, nodata: Tensor, boxes: Tensor) -> Tensor:
        """The fields of a `PlaneGroup` as float32 [P, S, S]. Whatever is absent is 0, the mean."""
        planes, at = pixels.float(), torch.arange(pixels.shape[-1], device=pixels.device)
        top, bottom, left, right = boxes[:, :, None, None].unbind(1)
        outside = ((at[:, None] < top) | (at[:, None] >= bottom)) | ((at < left) | (at >= right))
        planes = planes.masked_fill(outside | (planes == nodata[:, None, None]), torch.nan)
        planes = normalize(planes, table[slots % table.shape[0]], self.per_image)
        if planes.shape[-1] != self.size:
            planes = F.interpolate(planes[:, None], (self.size, self.size), mode="bilinear", antialias=True)[:, 0]
        return planes

    def _converted(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """All planes, normalised a few at a time, and their slots."""
        slots = to_device(batch.keep.flatten().nonzero()[:, 0], batch.device)
        planes = self.table.new_zeros(max(batch.capacity, len(slots)), self.size, self.size)
        table = self.table if batch.table is None else batch.table
        for group in batch.groups:
            at_once = max(1, _CONVERTED_AT_ONCE // group.pixels.shape[-1] ** 2)
            for part in zip(*(own[: len(slots)].split(at_once) for own in group), strict=True):  # without the padding
                planes.index_copy_(0, torch.searchsorted(slots, part[1]), self._normalised(table, *part))
        return planes, F.pad(slots, (0, len(planes) - len(slots)))
