"""The one way from a batch to a model's input, for training, validation and inference.

host:    inputs = pipeline.prepare(batch)
device:  pixels, targets, statistics = pipeline(inputs)
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from chvit.data.augment import Augmentation, View
from chvit.data.batch import Batch, PlaneGroup
from chvit.data.dataset import ImageSet
from chvit.trained.inputs import normalize
from chvit.trained.model import TrainedModel
from chvit_kernels.runtime import to_device

_CONVERTED_AT_ONCE = 1 << 26  # pixels; whole fields are converted in parts

Route = Literal["converted", "fused", "raw"]


class Prepared(NamedTuple):
    """A batch's planes in the order of `batch.keep.nonzero()`, then its padding; and what is still to be done."""

    route: Route
    planes: PlaneGroup
    view: View | None
    targets: Tensor | None


@dataclass
class Pipeline:
    """Planes are normalised by `table`, which is `PixelStatistics.table`, or by their batch's own, and resized to
    `size`. In training, `augment` then changes them, and moves masks with them. A channel that was not drawn takes no
    memory and no time.

    "converted" is the plain route: planes of any size and number type are normalised before the step, a few at a time.
    Training may take a faster `route`, the same for a whole run so that its step has one form:

    "fused": the step converts, normalises and augments the planes, in one pass where it is compiled.
    "raw": the patch embedding reads the file's own integers, which the loader has flipped and turned.
    """

    table: Tensor
    size: int
    per_image: bool = False
    augment: Augmentation | None = None
    route: Route = "converted"

    @classmethod
    def for_run(
        cls, model: TrainedModel, images: ImageSet, augment: Augmentation | None, may_be_raw: bool = False
    ) -> "Pipeline":
        """With the fastest route for these files. `may_be_raw` says that only the model will read the pixels."""
        size, statistics, (sides, types, gaps) = model.framing.img_size, model.statistics, images.survey(model.framing)
        only_scaled = not (gaps or statistics.per_image or statistics.low or augment is None or augment.resamples)
        embeds = may_be_raw and model.backbone.reads == "tokens" and sides == {size} and types <= {"uint8", "uint16"}
        mixed = len(sides) > 1 or len(types) > 1 or max(sides) > 2 * size or images.tables is not None
        route: Route = "converted" if mixed else "raw" if only_scaled and embeds else "fused"
        return cls(statistics.table(), size, statistics.per_image, augment, route)

    @property
    def turning(self) -> Augmentation | None:
        """The flips and turns that the loader makes as it copies planes and masks."""
        return self.augment if self.route == "raw" else None

    def prepare(self, batch: Batch, training: bool = False) -> Prepared:
        if self.table.device != batch.device:
            self.table = self.table.to(batch.device)
        route, view = self.route if training else "converted", None
        if training and self.augment is not None:
            moves = self.augment.moves and route != "raw"
            view = self.augment.draw(batch.seeds, batch.keep.shape[1], batch.device, moves=moves)
        (planes,) = [self._converted(batch)] if route == "converted" else batch.groups
        return Prepared(route, planes, view, batch.targets)

    def __call__(self, inputs: Prepared) -> tuple[Tensor, Tensor | None, tuple[Tensor, Tensor] | None]:
        """The stack of planes [1, K, S, S] and the targets; and for raw planes, the mean and std [1, K] of each."""
        route, planes, view, targets = inputs
        if targets is not None and targets.dim() == 3:
            targets = targets.long() if view is None else view.of_masks(targets)
        if route == "raw":
            assert view is not None
            return planes.pixels[None], targets, view.folded(self.table, planes.slots[None])
        pixels = planes.pixels if route == "converted" else self._normalised(planes, self.table)
        return (pixels if view is None else view.of_planes(pixels, planes.slots, self.size))[None], targets, None

    def images(self, batch: Batch) -> Tensor:
        """The batch without augmentation, as float32 [B, C, S, S]. An absent channel is 0."""
        inputs = self.prepare(batch)
        planes, kept = self(inputs)[0][0], int(batch.keep.sum())
        if kept < batch.keep.numel():
            dense = planes.new_zeros(batch.keep.numel(), self.size, self.size)
            planes = dense.index_copy_(0, inputs.planes.slots[:kept], planes[:kept])
        return planes[: batch.keep.numel()].unflatten(0, batch.keep.shape)

    def _normalised(self, group: PlaneGroup, table: Tensor) -> Tensor:
        """float32 [P, S, S]. Whatever is absent is 0, the mean."""
        planes, side = group.pixels.float(), group.pixels.shape[-1]
        if group.nodata is not None:
            planes = planes.masked_fill(planes == group.nodata[:, None, None], torch.nan)
        if group.boxes is not None:
            top, bottom, left, right = group.boxes[:, :, None, None].unbind(1)
            at = torch.arange(side, device=planes.device)
            outside = (at[:, None] < top) | (at[:, None] >= bottom) | (at < left) | (at >= right)
            planes = planes.masked_fill(outside, torch.nan)
        planes = normalize(planes, table[group.slots % table.shape[0]], self.per_image)
        if side != self.size:
            planes = F.interpolate(planes[:, None], (self.size, self.size), mode="bilinear", antialias=True)[:, 0]
        return planes

    def _converted(self, batch: Batch) -> PlaneGroup:
        """All planes as one normalised group."""
        slots = to_device(batch.keep.flatten().nonzero()[:, 0], batch.device)
        planes = self.table.new_zeros(max(batch.capacity, len(slots)), self.size, self.size)
        table = self.table if batch.table is None else batch.table
        for part in _parts(batch):
            planes.index_copy_(0, torch.searchsorted(slots, part.slots), self._normalised(part, table))
        return PlaneGroup(planes, F.pad(slots, (0, len(planes) - len(slots))), None, None)


def _parts(batch: Batch) -> Iterator[PlaneGroup]:
    """The planes without their padding, a few at a time."""
    for group in batch.groups:
        count = min(len(group.slots), int(batch.keep.sum()))
        step = max(1, _CONVERTED_AT_ONCE // group.pixels.shape[-1] ** 2)
        for start in range(0, count, step):
            yield PlaneGroup._make(None if own is None else own[start : min(start + step, count)] for own in group)
