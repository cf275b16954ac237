"""What a model is to learn of each row: a class, classes joined by |, or a number."""

import logging
import re
import unicodedata
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from chvit.data.fields import Fields, SeenRows
from chvit.data.splits import SPLITS, TRAIN
from chvit.data.tables.manifest import Manifest, Row
from chvit.errors import InputError
from chvit.names import fold
from chvit.trained.inputs import MaskCoding

log = logging.getLogger("chvit")

TASKS = ("classify", "multilabel", "regress")
_MOST_MULTILABEL_VALUES = 2**32  # rows times classes


def _natural_order(text: str) -> tuple[list[Any], str]:
    """A sort key that puts 2 before 10."""
    return [(len(p), p) if i % 2 else p.casefold() for i, p in enumerate(re.split(r"(\d+)", text))], text


def _refuse_odd_labels(classes: Sequence[str], rows: int, task: str | None) -> None:
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(fold(unicodedata.normalize("NFKC", name)).rstrip("."), []).append(name)
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        raise InputError(
            f"some labels differ only in letter case or the like: {'; '.join(alike[:10])}. Spell them alike, or pass "
            f"{'--literal' if task else '--task classify'} if they are separate classes"
        )
    numbers = [name for name in classes if re.fullmatch(r"[+-]?\d*[.,]?\d+(e[+-]?\d+)?", name, re.IGNORECASE)]
    fractions = [name for name in numbers if not re.fullmatch(r"[+-]?\d+([.,]0+)?", name)]
    if task is None and len(numbers) == len(classes) > 10 and (fractions or 2 * len(classes) > rows):
        raise InputError(
            f"the labels look like measurements: {len(classes):,} different numbers in {rows:,} rows, such as "
            f"{(fractions or numbers)[0]}. `train --task regress` predicts a number, and --task classify makes each "
            "a class"
        )
    if joined := [name for name in classes if "|" in name]:
        raise InputError(
            f"the label {joined[0]} looks like several; `train --task multilabel` reads it so, and --task classify "
            "makes it one class"
        )


def classes_in(manifest: Manifest, row: Row, column: int, task: str) -> frozenset[str]:
    """A cell's one class; or those of a multi-label cell, which may be empty."""
    if task == "classify":
        return frozenset([manifest.text(row, column)])
    return frozenset(map(str.strip, manifest.text(row, column).split("|") if row.cells[column] else [])) - {""}


def number_in(manifest: Manifest, row: Row, column: int) -> float:
    manifest.text(row, column)  # refuses an empty cell
    if abs(value := manifest.number(row.cells, column)) > 1e30:
        raise InputError(f"`{manifest.columns[column]}` is {value:g}; if that stands for no value, remove the row")
    return value


class LabelledRows:
    """All that a manifest says of its rows but their files, as arrays. `visit` is shown each row of the one pass.

    `labels` [n] are class ids, and for several classes the rarest of each row, which a split goes by.
    `values` are uint8 [n, K] of a row's classes, or float32 [n, 1] of its number, whose one "class" is the column.
    Without a `split` column, `groups` [n] number the rows that belong on one side of a split.
    """

    masks: MaskCoding | None = None
    boxes: np.ndarray | None = None  # [n, 4]: top, left, height and width, where rows are parts of one scene

    def __init__(
        self,
        manifest: Manifest,
        label: str | None = None,
        task: str = "classify",
        group: Sequence[str] | None = None,
        visit: Callable[[Row], None] = lambda row: None,
    ) -> None:
        column = None if label is None else manifest.column(label, "--label")
        group_columns = [manifest.column(name, "--group") for name in group or () if not manifest.has_splits]
        codes: dict[Any, int] = {}
        group_ids: dict[tuple[str, ...], int] = {}
        targets: Any = array("f" if task == "regress" else "i")
        groups, splits, centres = array("i"), array("b"), array("f")
        fields = Fields(manifest)
        for row in manifest:
            try:
                visit(row)
                if column is not None and task == "regress":
                    targets.append(number_in(manifest, row, column))
                elif column is not None:
                    targets.append(codes.setdefault(classes_in(manifest, row, column, task), len(codes)))
                if group_columns:
                    key = tuple(manifest.text(row, place) for place in group_columns)
                    groups.append(group_ids.setdefault(key, len(group_ids)))
            except InputError as error:
                manifest.reject(row.number, row.line, row.cells, error, None)
            splits.append(SPLITS.index(row.split or "train"))
            centres.extend(row.centre or ())
            fields.add(row)
        self.fields, self.contents = fields.of_rows(), fields.contents()
        if not manifest.has_splits:
            self.groups, self.grouped_by = (np.asarray(groups), ",".join(group)) if group else fields.groups()
        self.splits = np.asarray(splits)  # all TRAIN without a `split` column, until `choose_splits`
        self.centres = np.asarray(centres).reshape(-1, 2) if manifest.has_centres else None
        self.classes: list[str] = []
        self.labels: np.ndarray | None = None
        self.values: np.ndarray | None = None
        if column is not None and task == "regress":
            self.classes, self.values = [manifest.columns[column]], np.asarray(targets)[:, None]
        elif column is not None:
            self._number_classes(list(codes), np.asarray(targets), task)

    def _number_classes(self, distinct: list[frozenset[str]], rows: np.ndarray, task: str) -> None:
        """Row i has the classes `distinct[rows[i]]`."""
        self.classes = classes = sorted(set[str]().union(*distinct), key=_natural_order)
        rank = {name: i for i, name in enumerate(classes)}
        if task == "classify":
            self.labels = np.array([rank[name] for (name,) in distinct], np.int32)[rows]
            return
        if len(rows) * len(classes) > _MOST_MULTILABEL_VALUES:
            raise InputError(
                f"{len(rows):,} rows of {len(classes):,} classes pass the limit of {_MOST_MULTILABEL_VALUES:,} "
                "multi-label values; check --label, or drop the rare classes"
            )
        table = np.zeros((len(distinct), len(classes) + 1), np.uint8)
        for code, own in enumerate(distinct):
            table[code, [rank[name] for name in own] or -1] = 1
        rarest = np.where(table, np.bincount(rows) @ table, np.inf).argmin(1).astype(np.int32)
        self.labels, self.values = rarest[rows], table[:, :-1][rows]

    def __len__(self) -> int:
        return len(self.splits)

    def rows_of(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.splits == split)

    def class_sizes(self, rows: np.ndarray) -> np.ndarray:
        """[K]: how many of these rows have each class."""
        if self.values is not None:
            return np.count_nonzero(self.values[rows], axis=0)
        assert self.labels is not None
        return np.bincount(self.labels[rows], minlength=len(self.classes))

    def seen(self) -> SeenRows:
        pixels = np.zeros((len(self), 2)) if self.centres is None else np.floor(self.centres + 0.5)
        return SeenRows(self.contents, self.fields, pixels.astype(np.int32), self.splits)

    def check_labels(self, manifest: Manifest, task: str | None) -> None:
        """Refuse labels that do not look like classes, unless the `task` that was given says that they are."""
        if self.labels is None or task == "classify" or manifest.reading.is_literal:
            return
        _refuse_odd_labels(self.classes, len(self), task)
        odd = [name for name in self.classes if re.search("[;,]", name)]
        if odd and self.values is not None and self.values.sum(1).max() <= 1:
            raise InputError(f"the label {odd[0]!r} would be one class; join several by |, or pass --literal")

    def check_training_rows(self, manifest: Manifest, label: str | None, task: str) -> None:
        """Refuse rows that a model could not learn its classes from."""
        if not len(rows := self.rows_of(TRAIN)):
            raise InputError(f"{manifest.path} has no row whose `split` is train")
        for missing in np.flatnonzero(self.class_sizes(rows) == 0) if self.labels is not None else ():
            has_it = self.labels == missing if self.values is None else self.values[:, missing]
            fault = (
                f"{manifest.path}, row {manifest.number_of(int(np.argmax(has_it)))}: its label "
                f"{self.classes[missing]!r} is in no training row; correct it, or add such rows to training"
            )
            if task == "classify":
                raise InputError(fault)
            log.warning(f"{fault}.")
        if (label or self.masks) and len(self.classes) < (2 if task == "classify" else 1):
            where = "the masks hold" if self.masks else f"the column `{label}` holds"
            held = "".join(self.classes) or "nothing"
            raise InputError(f"{manifest.path}: {where} only {held}; training needs two classes")
