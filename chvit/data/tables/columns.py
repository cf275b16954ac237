"""Which columns of a manifest name files: images, flat fields and label images, as CellProfiler 4 and 5 write them."""

import logging
import re
from collections.abc import Iterable

from chvit.data.config import ReadConfig
from chvit.data.tables.sheet import Sheet
from chvit.errors import InputError
from chvit.names import fold
from chvit.options import flag
from chvit.trained.reading import Reading

log = logging.getLogger("chvit")

Places = dict[str, int]  # of one image's columns, by their kind

_KINDS = "file ?name|path ?name|url|frame|channel|series ?name|series|width|md5digest|c|z|t|zplane|timepoint"
_COLUMN = re.compile(rf"(?:image[_ -])?(objects[_ -]?)?({_KINDS})[_ -](.+)", re.IGNORECASE)
_VERSION_5 = {"c": "channel", "z": "z", "zplane": "z", "t": "time", "timepoint": "time"}
_NO_STAIN = re.compile(r"masks?|labels?|objects|segmentation|.*(outlines?|overlay)")  # CellMask is a dye.
_ALL_PLANES = ("-2", "-2.0")  # in `Channel_`
_PREFERRED_OBJECTS = ("", "nuclei", "nucleus", "cells", "cell")


def is_image_column(name: str) -> bool:
    match = _COLUMN.fullmatch(name)
    return name.lower() == "path" or bool(match and not match[1] and match[2].lower().startswith(("file", "url")))


def preferred_object(names: Iterable[str]) -> str | None:
    """The only one of these kinds of objects, or the nuclei, or the cells."""
    found = {fold(name): name for name in names}
    return next((found[name] for name in (_PREFERRED_OBJECTS if len(found) > 1 else found) if name in found), None)


class FileColumns:
    """Either `whole` names one file with all channels, or `stains` a file for each, some of them with `flats`."""

    def __init__(self, sheet: Sheet, config: ReadConfig, reading: Reading) -> None:
        self._sheet, self._literal = sheet, reading.is_literal
        images, labels = self._by_name(objects=False), self._by_name(objects=True)
        self.objects = self._chosen(config, reading, "objects_column", images | labels) or self._objects(labels)
        self.whole = self._chosen(config, reading, "path_column", images)
        self.stains = {} if self.whole else {name: own for name, own in images.items() if own is not self.objects}
        self._drop_what_is_no_stain()
        self.flats = {} if reading.as_stored else self._take_flat_fields()
        self.whole = self.whole or self._whole()
        if self.whole is None and not self.stains:
            raise InputError(
                f"{sheet.path} names no images: it needs a `path` column, or one per channel such as `FileName_DNA` or "
                f"`URL_DNA`. Its columns are {sheet.listed_columns()}"
            )

    def _by_name(self, objects: bool) -> dict[str, Places]:
        matches = ((place, _COLUMN.fullmatch(column)) for place, column in enumerate(self._sheet.columns))
        found = [
            (place, match[2].lower().replace(" ", ""), match[3])
            for place, match in matches
            if match and bool(match[1]) == objects
        ]
        with_files = {fold(name) for _, kind, name in found if kind in ("filename", "url")}
        # Only beside its SeriesName_ is Z_DNA a slice, and not a score.
        of_version_5 = set() if self._literal else {fold(name) for _, kind, name in found if kind == "seriesname"}
        spellings: dict[str, str] = {}
        images: dict[str, Places] = {}
        for place, kind, name in sorted(found, key=lambda own: own[1] in _VERSION_5):
            if fold(name) in (of_version_5 if kind in _VERSION_5 else with_files):
                own = images.setdefault(spellings.setdefault(fold(name), name), {})
                if own.setdefault(_VERSION_5.get(kind, kind), place) != place and kind not in _VERSION_5:
                    raise InputError(
                        f"{self._sheet.path} has two columns like `{self._sheet.columns[place]}`; rename or remove one"
                    )
        return {name: own for name, own in images.items() if fold(name) in with_files}

    def _chosen(self, config: ReadConfig, reading: Reading, option: str, among: dict[str, Places]) -> Places | None:
        """The column that an option names, with its partners. That of a model's training need not be there."""
        name = getattr(reading, option)
        if name is None or (getattr(config, option) is None and self._sheet.locate(name) is None):
            return None
        place = self._sheet.column(name, flag(option))
        return next((own for own in among.values() if place in own.values()), {"filename": place})

    def _objects(self, labels: dict[str, Places]) -> Places | None:
        if (place := self._sheet.find("objects")) is not None:
            first = next((cells[place] for _, cells in self._sheet.table.rows() if cells[place]), "")
            # A column of that name which holds counts or words names no file.
            if re.search(r"\.[^./]*[a-z][^./]*" + ("/*$" if self._literal else r"([/\\]|$)"), first, re.IGNORECASE):
                return {"filename": place}
        if not labels or self._literal:
            return None
        if (name := preferred_object(labels)) is None:
            raise InputError(
                f"{self._sheet.path} has label images of {', '.join(labels)}; choose one with --objects-column, as "
                f"{self._name(next(iter(labels.values())))}"
            )
        if len(labels) > 1:
            log.info(f"The rows are the objects of {self._name(labels[name])}; --objects-column names others.")
        return labels[name]

    def _name(self, places: Places) -> str:
        return self._sheet.columns[places["filename" if "filename" in places else "url"]]

    def _drop_what_is_no_stain(self) -> None:
        """CellProfiler gives the width and the digest of each image that it loaded, and not of those that it saved."""
        loaded = {name for name, own in self.stains.items() if "width" in own and "md5digest" in own}
        kept = {name for name in loaded or self.stains if not _NO_STAIN.fullmatch(fold(name))}
        for name in [name for name in self.stains if name not in kept] if kept and not self._literal else ():
            log.info(
                f"{self._name(self.stains.pop(name))} is no stain, and is not read. --objects-column takes it as "
                "numbered cells, and --literal as a channel."
            )

    def _take_flat_fields(self) -> dict[str, Places]:
        """The columns of `IllumDNA` belong to `DNA` or `OrigDNA`, and are no channel."""
        names, flats = {fold(name): name for name in self.stains}, {}
        for folded, name in names.items():
            if folded.startswith("illum") or folded.endswith("illum"):
                stain = folded.removeprefix("illum").removesuffix("illum")
                owners = [names[own] for own in (stain, f"orig{stain}", stain.strip("_ -")) if own in names]
                if owners:
                    flats[owners[0]] = self.stains.pop(name)
                elif not self._literal:
                    raise InputError(
                        f"{self._sheet.path} has the flat field {name}, and no stain whose name fits it; call it Illum "
                        "and the stain's name, or pass --literal if it is a channel"
                    )
        return flats

    def _whole(self) -> Places | None:
        sheet, picking = self._sheet, [own for own in self.stains.values() if "channel" in own]
        if (place := sheet.find("path")) is not None:
            if self.stains:
                raise InputError(f"{sheet.path} has both a `path` column and a column per channel; rename one kind")
            return {"filename": place}
        first = next((cells for _, cells in sheet.table.rows()), None) if picking else None
        stacks = [own for own in picking if first and first[own["channel"]] in _ALL_PLANES]
        if stacks and (len(self.stains) > 1 or self.flats):
            raise InputError(
                f"{sheet.path} has `{self._name(stacks[0])}` with all its planes, beside other images; that is "
                f"unsupported, so pass --path-column {self._name(stacks[0])} to read it alone"
            )
        return self.stains.popitem()[1] if stacks else None
