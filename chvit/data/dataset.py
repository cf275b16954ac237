"""A whole manifest, checked and indexed for random access. Rows are numbers in arrays; pixels stay in the store."""

import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chvit.data.channels import ChannelMatcher
from chvit.data.images.objects import number_at
from chvit.data.limits import MAX_MASK_CLASSES
from chvit.data.progress import track
from chvit.data.splits import TRAIN, VAL, regions_held_out
from chvit.data.store import Decoded, PixelStore, Request
from chvit.data.tables.manifest import Manifest, Row
from chvit.data.tables.row_files import ImageFile
from chvit.data.targets import LabelledRows
from chvit.data.windows import Window, check_centre, check_mask_size, part_of, window_of
from chvit.errors import InputError
from chvit.names import fold
from chvit.trained.inputs import Framing, MaskCoding


class _Image(NamedTuple):
    """The files of one or more rows, their entries in the store (-1 for none), and the first of those rows."""

    files: tuple[ImageFile, ...]
    entries: list[int]
    mask: int
    objects: int
    number: int
    line: int | None


class ImageSet(LabelledRows):
    """Every row of a manifest. Building it reads every file once, so that a bad one stops a run before it starts.

    Rows that name the same files, as the cells of one field do, share one image. `label` and `group` are column
    names, and `task` says what the label is. `masks` asks for the `mask` column.
    """

    tables: np.ndarray | None = None  # [plates, C, 4], where each of `plates` has a `PixelStatistics.table` of its own

    def __init__(
        self,
        manifest: Manifest,
        store: PixelStore,
        matcher: ChannelMatcher,
        label: str | None = None,
        task: str = "classify",
        masks: MaskCoding | None = None,
        group: Sequence[str] | None = None,
    ) -> None:
        self.store, self.masks = store, masks
        requests: dict[Request, tuple[int, int, int | None]] = {}  # each file's entry, and its first row and line
        image_ids: dict[tuple[object, ...], int] = {}
        images: list[_Image] = []
        image, objects, plates = array("i"), array("i"), array("i")
        by, plate_ids = manifest.reading.normalize_by, dict[str, int]()
        plate_column = None if by is None else manifest.column(by, "--normalize-by")

        def entry(request: Request | None, row: Row) -> int:
            return -1 if request is None else requests.setdefault(request, (len(requests), row.number, row.line))[0]

        def add_files(row: Row) -> None:
            mask, labels = None if masks is None else manifest.mask(row), row.cell and row.cell[:2]
            image.append(image_ids.setdefault((row.files, mask, labels), len(images)))
            if image[-1] == len(images):
                entries = [entry(file[:2], row) for file in row.files]
                images.append(_Image(row.files, entries, entry(mask, row), entry(labels, row), row.number, row.line))
            if row.cell is not None:
                objects.append(row.cell.number or 0)
            if plate_column is not None:
                plates.append(plate_ids.setdefault(row.cells[plate_column], len(plate_ids)))

        super().__init__(manifest, label, task, group, add_files)
        self.plate_names = list(plate_ids)
        self._image, self.plates = np.asarray(image), None if by is None else np.asarray(plates)
        self._objects: np.ndarray | None = np.asarray(objects) if manifest.has_objects else None
        decoded: list[Decoded] = []
        filling = store.fill(list(requests), manifest.config.workers)
        for first_row in track(requests.values(), "Reading images", len(requests), manifest.config.progress):
            with manifest.blame(*first_row[1:]):
                info, checksum, _ = next(filling)
                decoded.append(Decoded(info._replace(touched=()), checksum, ""))  # The store has the rest.
        next(filling, None)  # lets the store finish
        self._index_planes(manifest, matcher, images, decoded)
        if masks is not None:
            self._index_masks(manifest, masks, images, list(requests))
        self._check_centres(manifest)
        self._index_objects(manifest, images, list(requests))
        self.table_digest = manifest.digest
        self._checksums = np.array([item.checksum for item in decoded], np.uint32)

    def _index_planes(
        self, manifest: Manifest, matcher: ChannelMatcher, images: list[_Image], decoded: list[Decoded]
    ) -> None:
        starts, planes, sizes = array("q", [0]), array("i"), array("i")
        kinds, kind_ids = array("i"), dict[frozenset[str], int]()  # the number types of each image
        for files, entries, _, _, number, line in images:
            infos = [decoded[entry].info for entry in entries]
            with manifest.blame(number, line):
                matched = matcher.match(files, infos)
            for channel, file, plane in matched:
                planes.extend((channel, entries[file], plane))
            kinds.append(kind_ids.setdefault(frozenset(infos[file].dtype for _, file, _ in matched), len(kind_ids)))
            starts.append(len(planes) // 3)
            sizes.extend(infos[0].shape[1:])
        self.channels, self.own_names, met = matcher.channels, matcher.own_names, set(planes[::3])
        for unused in (name for channel, name in enumerate(self.channels) if channel not in met):
            raise InputError(
                f"--channels names the unknown channel {unused!r}; {manifest.path} has "
                f"{', '.join(manifest.channels or matcher.seen)}"
            )
        self._starts, self._planes = np.asarray(starts), np.asarray(planes).reshape(-1, 3)
        self._sizes = np.asarray(sizes).reshape(-1, 2)
        self._nodata = np.array([item.info.nodata for item in decoded], np.float64)
        self._available = np.zeros((len(images), len(self.channels)), bool)
        self._available[np.repeat(np.arange(len(images)), np.diff(self._starts)), self._planes[:, 0]] = True
        self._kinds, self._dtypes = np.asarray(kinds), [sorted(kind) for kind in kind_ids]
        widths = [width for image in images if (width := decoded[image.entries[0]].info.pixel_size)]
        self.pixel_sizes = [min(widths), max(widths)] if widths else None  # in metres

    def _index_masks(
        self, manifest: Manifest, masks: MaskCoding, images: list[_Image], requests: list[Request]
    ) -> None:
        values: set[int] = set()
        for size, (files, _, entry, _, number, line) in zip(self._sizes.tolist(), images, strict=True):
            mask, source = self.store.pixels(entry)[0], requests[entry][0]
            with manifest.blame(number, line):
                check_mask_size(mask.shape, size, source, files[0].source)
                values |= masks.counts(mask).keys()
                if len(values) > MAX_MASK_CLASSES:
                    raise InputError(
                        f"{source} brings the masks past the limit of {MAX_MASK_CLASSES} classes; if its values "
                        "number the objects, pass --binary-masks"
                    )
        self.masks = replace(masks, values=sorted(values))
        self.classes = [str(value) for value in sorted(values)]
        self._mask_entries = np.array([image.mask for image in images])

    def _check_centres(self, manifest: Manifest) -> None:
        if self.centres is None:
            return
        sizes = self.sizes(np.arange(len(self)))
        outside = ((self.centres < -0.5) | (self.centres > sizes[:, ::-1])).any(1)
        for row in manifest if outside.any() else ():
            with manifest.blame(row.number, row.line):
                height, width = sizes[row.place]
                check_centre(row.centre, height, width, row.files[0].source)

    def _index_objects(self, manifest: Manifest, images: list[_Image], requests: list[Request]) -> None:
        blank = manifest.reading.blank_outside
        if self._objects is None or self.centres is None:
            return
        for size, image in zip(self._sizes.tolist(), images, strict=True):
            with manifest.blame(image.number, image.line):
                own = self.store.pixels(image.objects).shape[1:]
                check_mask_size(own, size, requests[image.objects][0], image.files[0].source)
        self._object_entries = np.array([image.objects for image in images])
        for row in manifest if blank and not manifest.added_columns else ():
            if row.cell and row.centre:
                with manifest.blame(row.number, row.line):
                    labels = self.store.pixels(self._object_entries[self._image[row.place]])[0]
                    self._objects[row.place] = number_at(labels, row.centre, row.cell)
        self._objects = self._objects if blank else None

    @property
    def scene(self) -> list[int] | None:
        """The size of the one image that all rows are points or the mask of, if there is one."""
        is_scene = len(self._sizes) == 1 and (self.has_centres or (self.masks and len(self) == 1))
        return self._sizes[0].tolist() if is_scene else None

    def split_scene(self, edges: list[np.ndarray], fraction: float, seed: int) -> None:
        """Each region of a lone mask that has labels becomes a row, if some can be held out."""
        assert self.masks is not None
        spans = itertools.product(*(itertools.pairwise(own.tolist()) for own in edges))
        boxes = np.array([(top, left, bottom - top, right - left) for (top, bottom), (left, right) in spans])
        found = (self.masks.counts(part_of(self.mask(0), box)) for box in boxes.tolist())
        counts = np.array([[own[value] for value in self.masks.values] for own in found])
        labelled = counts.any(1)
        if (held := regions_held_out(counts[labelled], fraction, seed)).any():
            self.cut_into(boxes[labelled], np.where(held, VAL, TRAIN))

    def cut_into(self, boxes: np.ndarray, splits: np.ndarray) -> None:
        self.boxes, self._image, self.splits = boxes, np.zeros(len(boxes), np.int32), splits.astype(np.int8)
        self.fields = np.zeros(len(boxes), np.int32)
        self.plates = None if self.plates is None else self.fields

    @property
    def has_centres(self) -> bool:
        return self.centres is not None

    def sizes(self, rows: np.ndarray) -> np.ndarray:
        """[len(rows), 2]: height and width of each row's image."""
        return self._sizes[self._image[rows]] if self.boxes is None else self.boxes[rows, 2:]

    def available(self, rows: np.ndarray) -> np.ndarray:
        """bool [len(rows), C]: the channels that each row has."""
        return self._available[self._image[rows]]

    def window_sides(self, framing: Framing) -> set[int]:
        if self.centres is not None:
            return {framing.crop}
        sizes = self._sizes if self.boxes is None else self.boxes[:, 2:]
        return {framing.side_for(height, width) for height, width in np.unique(sizes, axis=0).tolist()}

    @property
    def number_types(self) -> set[str]:
        return set[str]().union(*self._dtypes)

    def window(
        self, row: int, framing: Framing, keep: Sequence[bool] | None = None, shift: tuple[float, float] | None = None
    ) -> Window:
        """Views of the row's planes that `keep` marks. The others are not touched."""
        image, box = self._image[row], None if self.boxes is None else self.boxes[row].tolist()
        planes, current, pixels, nodata = [], -1, np.empty(0), None
        for channel, entry, plane in self._planes[self._starts[image] : self._starts[image + 1]].tolist():
            if keep is None or keep[channel]:
                if entry != current:
                    current, pixels, value = entry, self.store.pixels(entry), float(self._nodata[entry])
                    nodata = None if math.isnan(value) else value
                planes.append((channel, pixels[plane], nodata))
        centre = None if self.centres is None else tuple(self.centres[row].tolist())
        window = window_of(planes, framing, centre, box, shift)
        if self._objects is None:
            return window
        return window.blanked(self.store.pixels(self._object_entries[image])[0], self._objects[row])

    def mask(self, row: int) -> np.ndarray:
        """The values of the row's mask file."""
        whole = self.store.pixels(self._mask_entries[self._image[row]])[0]
        return part_of(whole, None if self.boxes is None else self.boxes[row].tolist())

    def class_sizes(self, rows: np.ndarray) -> np.ndarray:
        """For masks: how many pixels of these rows' images have each class."""
        if self.masks is None:
            return super().class_sizes(rows)
        distinct = rows if self.boxes is not None else rows[np.unique(self._image[rows], return_index=True)[1]]
        counts = sum((self.masks.counts(self.mask(row)) for row in distinct), Counter[int]())
        return np.array([counts[value] for value in self.masks.values])

    def kinds(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each set of number types that images come in, and its rows."""
        for kind, types in enumerate(self._dtypes):
            yield " and ".join(types), np.flatnonzero(self._kinds[self._image] == kind)

    def fingerprint(self) -> str:
        """A hash of all that training sees. Where the files lie, and the table's other columns, do not count."""
        state = hashlib.sha256(repr(([fold(name) for name in self.channels], self.classes)).encode())
        parts = self._image, self._planes, self._sizes, self._checksums, self.splits, self.labels, self.centres
        for part in (*parts, self.values, self.boxes, self._objects, self.plates):
            state.update(b"" if part is None else part.tobytes())
        return state.hexdigest()
