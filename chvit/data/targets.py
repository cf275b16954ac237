"""What a manifest's label column says: a class, several classes joined by |, or a number."""

import logging
import re
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chvit.data.tables.manifest import Manifest, Row
from chvit.errors import InputError
from chvit.names import fold

log = logging.getLogger("chvit")

TASKS = ("classify", "multilabel", "regress")
_MOST_MULTILABEL_VALUES = 2**32  # rows times classes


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
            f"{(fractions or numbers)[0]}. Each becomes a class of its own; `train --task regress` predicts a number."
        )
    if joined := [name for name in classes if "|" in name]:
        log.warning(f"The label {joined[0]} is one class; `train --task multilabel` reads it as several.")


def classes_in(manifest: Manifest, row: Row, column: int) -> list[str]:
    """Those of a multi-label cell. An empty one has none."""
    names = manifest.text(row, column).split("|") if row.cells[column] else []
    return [name for name in map(str.strip, names) if name]


def number_in(manifest: Manifest, row: Row, column: int) -> float:
    manifest.text(row, column)  # refuses an empty cell
    if abs(value := manifest.number(row.cells, column)) > 1e30:
        raise InputError(f"`{manifest.columns[column]}` is {value:g}; if that stands for no value, remove the row")
    return value


class Targets(NamedTuple):
    """`labels` [n] are class ids, and for several classes the rarest of each row, which a split goes by.

    `values` are uint8 [n, K] of a row's classes, or float32 [n, 1] of its number, whose one "class" is the column.
    """

    classes: list[str]
    labels: np.ndarray | None = None
    values: np.ndarray | None = None


class TargetReader:
    """`add` each row, then `finish`."""

    def __init__(self, manifest: Manifest, label: str, task: str) -> None:
        self._manifest, self._column, self._task = manifest, manifest.column(label, "--label"), task
        self._codes: dict[Any, int] = {}
        self._rows: Any = array("f" if task == "regress" else "i")

    def add(self, row: Row) -> None:
        cell = self._manifest, row, self._column
        if self._task == "regress":
            self._rows.append(number_in(*cell))
        else:
            key = self._manifest.text(*cell[1:]) if self._task == "classify" else frozenset(classes_in(*cell))
            self._rows.append(self._codes.setdefault(key, len(self._codes)))

    def finish(self) -> Targets:
        rows = np.asarray(self._rows)
        if self._task == "regress":
            return Targets([self._manifest.columns[self._column]], values=rows[:, None])
        names = self._codes if self._task == "classify" else set().union(*self._codes)
        classes = sorted(names, key=natural_order)
        warn_of_odd_labels(classes, len(rows))
        rank = {name: i for i, name in enumerate(classes)}
        if self._task == "classify":
            return Targets(classes, np.array([rank[name] for name in self._codes], np.int32)[rows])
        if len(rows) * len(classes) > _MOST_MULTILABEL_VALUES:
            raise InputError(
                f"{len(rows):,} rows of {len(classes):,} classes pass the limit of {_MOST_MULTILABEL_VALUES:,} "
                "multi-label values; check --label, or drop the rare classes"
            )
        if all(len(own) <= 1 for own in self._codes) and (odd := [name for name in classes if re.search("[;,]", name)]):
            log.warning(f"The label {odd[0]!r} is read as one class; several are joined by |.")
        table = np.zeros((len(self._codes), len(classes) + 1), np.uint8)
        for code, own in enumerate(self._codes):
            table[code, [rank[name] for name in own] or -1] = 1
        sizes = np.bincount(rows) @ table
        rarest = np.where(table, sizes, np.inf).argmin(1).astype(np.int32)
        return Targets(classes, rarest[rows], table[:, :-1][rows])
