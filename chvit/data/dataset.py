"""A whole manifest, checked and indexed for random access. Rows are numbers in arrays; pixels stay in the store."""

import hashlib
import logging
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chvit.data import statistics
from chvit.data.channels import ChannelMatcher
from chvit.data.images.axes import ReadOptions
from chvit.data.limits import MAX_MASK_CLASSES
from chvit.data.masks import MaskCoding, check_mask_size
from chvit.data.progress import track
from chvit.data.recent import Request
from chvit.data.splits import SPLITS, TRAIN
from chvit.data.store import Decoded, PixelStore
from chvit.data.tables.manifest import ImageFile, Manifest, Row
from chvit.data.tables.paths import fold
from chvit.data.windows import Framing, Window, check_centre
from chvit.errors import InputError

log = logging.getLogger("chvit")

_USUAL_MASK_CLASSES = 20


def natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that puts 2 before 10."""
    return [(len(p), p) if i % 2 else p.casefold() for i, p in enumerate(re.split(r"(\d+)", text))], text


def warn_of_odd_labels(classes: Sequence[str], rows: int) -> None:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(fold(name), []).append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        log.warning(f"Some labels differ only in letter case, and are separate classes: {'; '.join(alike[:10])}.")
    numbers = [name for name in classes if re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", name, re.IGNORECASE)]
    fractions = [name for name in numbers if not re.fullmatch(r"[+-]?\d+([.,]0+)?", name)]
    if len(numbers) == len(classes) > 10 and (fractions or 2 * len(classes) > rows):
        log.warning(
            f"The labels look like measurements: {len(classes):,} different numbers in {rows:,} rows, such as "
            f"{(fractions or numbers)[0]}. Each becomes a class of its own; bin them if that is not what you want."
        )


class ImageSet:
    """Every row of a manifest. Building it reads every file once, so that a bad one stops a run before it starts.

    Rows that name the same files, as the cells of one field do, share one image. `label` and `group` are column
    names; `masks` asks for the `mask` column.
    """

    def __init__(
        self,
        manifest: Manifest,
        store: PixelStore,
        *,
        matcher: ChannelMatcher | None = None,
        options: ReadOptions | None = None,
        label: str | None = None,
        group: Sequence[str] = (),
        masks: MaskCoding | None = None,
        workers: int | None = None,
        show_progress: bool = False,
    ) -> None:
        self.store, self.masks = store, masks
        matcher, options = matcher or ChannelMatcher(), options or ReadOptions()
        requests, images = self._read_rows(manifest, matcher, options, label, group)
        decoded: list[Decoded] = []
        filling = store.fill(list(requests), workers)
        for first_row in track(requests.values(), "Reading images", len(requests), show_progress):
            with manifest.blame(*first_row[1:]):
                decoded.append(next(filling)._replace(touched=(), stamp=""))
        next(filling, None)  # lets the store finish
        self._index_planes(manifest, matcher, images, decoded)
        if masks is not None:
            self._index_masks(manifest, masks, images, list(requests))
        self._check_centres(manifest)
        self.table_digest = manifest.digest()
        self._checksums = np.array([item.checksum for item in decoded], np.uint32)

    def __len__(self) -> int:
        return len(self._image)

    def _read_rows(
        self, manifest: Manifest, matcher: ChannelMatcher, options: ReadOptions, label: str | None, group: Sequence[str]
    ) -> tuple[dict[Request, tuple[int, int, int | None]], list[Any]]:
        """Returns each file's (entry, row, line), and each image's (files, entries, mask entry, row, line)."""
        label_column = None if label is None else manifest.column(label, "--label")
        group_columns = [manifest.column(name, "--group") for name in group]
        requests: dict[Request, tuple[int, int, int | None]] = {}
        image_ids: dict[tuple[Any, ...], int] = {}
        images: list[tuple[tuple[ImageFile, ...], list[int], int, int, int | None]] = []
        classes: dict[str, int] = {}
        group_ids: dict[tuple[str, ...], int] = {}
        image, labels, groups, splits, centres = array("i"), array("i"), array("i"), array("b"), array("f")

        def entry(request: Request, row: Row) -> int:
            return requests.setdefault(request, (len(requests), row.number, row.line))[0]

        for row in manifest:
            try:
                mask = None if self.masks is None else manifest.mask(row)
                if label_column is not None:
                    labels.append(classes.setdefault(manifest.text(row, label_column), len(classes)))
                if group_columns:
                    key = tuple(manifest.text(row, column) for column in group_columns)
                    groups.append(group_ids.setdefault(key, len(group_ids)))
            except InputError:
                with manifest.blame(row.number, row.line):
                    raise
            image.append(image_ids.setdefault((row.files, mask), len(images)))
            if image[-1] == len(images):
                entries = [entry((file.source, matcher.options_for(file, options)), row) for file in row.files]
                mask_entry = -1 if mask is None else entry((mask, ReadOptions(legacy=options.legacy)), row)
                images.append((row.files, entries, mask_entry, row.number, row.line))
            splits.append(SPLITS.index(row.split or "train"))
            centres.extend(row.centre or ())

        self.classes = sorted(classes, key=natural_order)
        warn_of_odd_labels(self.classes, len(image))
        rank = {name: i for i, name in enumerate(self.classes)}
        self.labels = np.array([rank[name] for name in classes], np.int32)[np.asarray(labels)] if classes else None
        self.groups = np.asarray(groups) if group_columns else None
        self.splits = np.asarray(splits)  # all TRAIN without a `split` column, until the caller chooses
        self._image = np.asarray(image)
        self._centres = np.asarray(centres).reshape(-1, 2) if manifest.has_centres else None
        return requests, images

    def _index_planes(
        self, manifest: Manifest, matcher: ChannelMatcher, images: list[Any], decoded: list[Decoded]
    ) -> None:
        starts, planes, sizes = array("q", [0]), array("i"), array("i")
        depths: dict[int, dict[str, str]] = {}
        dtypes: set[str] = set()
        for files, entries, _, number, line in images:
            infos = [decoded[entry].info for entry in entries]
            with manifest.blame(number, line):
                for channel, file, plane in matcher.match(files, infos):
                    planes.extend((channel, entries[file], plane))
                    depths.setdefault(channel, {}).setdefault(
                        infos[file].range_type or infos[file].dtype, str(files[file].source)
                    )
                    dtypes.add(infos[file].dtype)
            starts.append(len(planes) // 3)
            sizes.extend(infos[0].shape[1:])
        self.channels = matcher.channels
        self.unused_channels = [name for channel, name in enumerate(self.channels) if channel not in depths]
        self._starts, self._planes = np.asarray(starts), np.asarray(planes).reshape(-1, 3)
        self._sizes = np.asarray(sizes).reshape(-1, 2)
        self._nodata = np.array([item.info.nodata for item in decoded], np.float64)
        self._available = np.zeros((len(images), len(self.channels)), bool)
        self._available[np.repeat(np.arange(len(images)), np.diff(self._starts)), self._planes[:, 0]] = True
        self._dtypes = sorted(dtypes)
        # For each channel, a file of each number type that it comes in.
        self.pixel_types = [depths.get(channel, {}) for channel in range(len(self.channels))]

    def _index_masks(self, manifest: Manifest, masks: MaskCoding, images: list[Any], requests: list[Request]) -> None:
        values: set[int] = set()
        for size, (files, _, entry, number, line) in zip(self._sizes.tolist(), images, strict=True):
            mask, source = self.store.pixels(entry)[0], requests[entry][0]
            with manifest.blame(number, line):
                check_mask_size(mask, size, source, files[0].source)
                values |= masks.present(mask)
                if len(values) > MAX_MASK_CLASSES:
                    raise InputError(
                        f"{source} brings the masks past the limit of {MAX_MASK_CLASSES} classes; if its values "
                        "number the objects, pass --binary-masks"
                    )
        if len(values) > _USUAL_MASK_CLASSES:
            log.warning(
                f"The masks hold {len(values)} classes. If their values number the objects, pass --binary-masks."
            )
        self.masks = replace(masks, values=sorted(values))
        self.classes = [str(value) for value in sorted(values)]
        self._mask_entries = np.array([image[2] for image in images])

    def _check_centres(self, manifest: Manifest) -> None:
        if self._centres is None:
            return
        sizes = self.sizes(np.arange(len(self)))
        outside = ((self._centres < -0.5) | (self._centres > sizes[:, ::-1])).any(1)
        for row in manifest if outside.any() else ():
            with manifest.blame(row.number, row.line):
                height, width = sizes[row.number - 1]
                check_centre(row.centre, height, width, row.files[0].source)

    @property
    def has_centres(self) -> bool:
        return self._centres is not None

    def rows_of(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """[len(rows), 2]: height and width of each row's image."""
        return self._sizes[self._image[rows]]

    def available(self, rows: np.ndarray) -> np.ndarray:
        """bool [len(rows), C]: the channels that each row has."""
        return self._available[self._image[rows]]

    def channel_counts(self, rows: np.ndarray) -> np.ndarray:
        return np.diff(self._starts)[self._image[rows]]

    def survey(self, framing: Framing) -> tuple[set[int], set[str], bool]:
        """The sides of the rows' windows, their number types, and whether any may lack pixels: no-data, or an edge."""
        side, gaps = framing.img_size, not np.isnan(self._nodata[self._planes[:, 1]]).all()
        if self._centres is not None:
            side = framing.crop_size or side
            corners = np.floor(self._centres[:, ::-1].astype(np.float64) + 0.5) - side // 2
            sides, over = {side}, (corners < 0) | (corners + side > self._sizes[self._image])
        elif framing.fit == "crop":
            sides, over = {side}, self._sizes < side
        else:
            sides, over = set(self._sizes.min(1).tolist()), np.zeros(1, bool)
        return sides, set(self._dtypes), gaps or bool(over.any())

    def window(
        self, row: int, framing: Framing, keep: Sequence[bool] | None = None, shift: tuple[float, float] | None = None
    ) -> Window:
        """Views of the row's planes that `keep` marks. The others are not touched."""
        image = self._image[row]
        planes, current, pixels, nodata = [], -1, np.empty(0), None
        for channel, entry, plane in self._planes[self._starts[image] : self._starts[image + 1]].tolist():
            if keep is None or keep[channel]:
                if entry != current:
                    current, pixels, value = entry, self.store.pixels(entry), float(self._nodata[entry])
                    nodata = None if math.isnan(value) else value
                planes.append((channel, pixels[plane], nodata))
        height, width = self._sizes[image].tolist()
        centre = None if self._centres is None else tuple(self._centres[row].tolist())
        return Window(planes, *framing.place(height, width, centre, shift))

    def mask_ids(self, row: int, window: Window) -> np.ndarray:
        assert self.masks is not None
        return self.masks.window_ids(self.store.pixels(self._mask_entries[self._image[row]])[0], window)

    def measure(self, framing: Framing, clip: float | None) -> statistics.PixelStatistics:
        """Statistics of the training split: of its crops where rows have centres, else of its whole images."""
        rows = np.random.default_rng(0).permutation(self.rows_of(TRAIN))
        has = self.available(rows)
        keep = np.zeros_like(has)
        for channel in range(has.shape[1]):
            keep[np.flatnonzero(has[:, channel])[: statistics.MAX_ROWS], channel] = True
        chosen = np.flatnonzero(keep.any(1))
        chosen = chosen[np.argsort(rows[chosen])]  # in the manifest's order, which is the cache's

        def windows() -> Iterator[Window]:
            for i in chosen:
                window = self.window(rows[i], framing, keep[i].tolist())
                yield window if self.has_centres else Window(window.planes, 0, 0, max(window.planes[0][1].shape))

        return statistics.measure(windows, len(chosen), self.channels, clip)

    def fingerprint(self) -> str:
        """A hash of all that training sees. Where the files lie, and the table's other columns, do not count."""
        state = hashlib.sha256(repr(([fold(name) for name in self.channels], self.classes)).encode())
        for part in (self._image, self._planes, self._sizes, self._checksums, self.splits, self.labels, self._centres):
            state.update(b"" if part is None else part.tobytes())
        return state.hexdigest()
