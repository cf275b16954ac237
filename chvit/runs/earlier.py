"""The splits that rows had in an earlier run, so that no row whose label a model has learnt is held out later."""

import csv
from collections.abc import Collection
from itertools import takewhile

import numpy as np

from chvit.data.config import SplitConfig
from chvit.data.fields import SeenRows
from chvit.data.holding_out import Earlier
from chvit.data.splits import NEW, STORED_SPLITS, TEST, TRAIN, VAL
from chvit.data.tables.manifest import Manifest
from chvit.data.targets import LabelledRows
from chvit.errors import InputError
from chvit.runs.folder import RunFolder
from chvit.trained.loading import load


def splits_in(run: RunFolder, manifest: Manifest, side: int, rows: LabelledRows | None = None) -> Earlier | None:
    """The splits that the manifest's `rows`, with crops of this `side`, had in the run.

    Without `splits.npz`, a run knows only its very table.
    """
    if not run.record.exists():
        return None
    record = run.read_record()
    regions, is_same = record.get("regions", ()), record["table"] == manifest.digest
    if regions and is_same:
        return Earlier(np.array([TRAIN], np.int8), regions)
    by_place = is_same and run.splits.exists()
    # The cells of `objects` images can change while the table stays as it is.
    if run.seen.exists() and (manifest.added_columns or not by_place):
        known = SeenRows.load(run.seen).splits_of((rows or LabelledRows(manifest)).seen(), side)
        if not by_place or (known != NEW).any():
            return Earlier(known, regions)
    return Earlier(_stored_splits(run, manifest)) if by_place else None


def labels_learnt_by(
    model: object, manifest: Manifest, rows: LabelledRows, config: SplitConfig, side: int
) -> Earlier | None:
    """`splits_in` the run of a model, if it has one that learnt labels and `config` keeps its split."""
    if config.split_by_row or not config.val_fraction or (run := _run_with_labels(model)) is None:
        return None
    earlier = splits_in(run, manifest, side, rows)
    if earlier is None and _shares_a_class(model, rows):
        raise InputError(
            f"{run.path} learnt these labels from another table, and has no splits.npz to tell its training rows "
            "by; add a `split` column, or name a copy of its model.safetensors outside that folder if none of "
            "these rows was trained on"
        )
    return earlier


def check_split_column(
    model: object, manifest: Manifest, rows: LabelledRows | None = None, held: Collection[int] = (VAL, TEST)
) -> None:
    """Refuse a `split` column that puts rows whose labels the model has learnt into the splits `held`."""
    run = _run_with_labels(model)
    if run is None or not run.seen.exists() or run.read_record()["table"] == manifest.digest:
        return
    rows = rows or LabelledRows(manifest)
    learnt = (SeenRows.load(run.seen).splits_of(rows.seen(), 1) == TRAIN) & np.isin(rows.splits, list(held))
    if learnt.any() and (not rows.classes or _shares_a_class(model, rows)):
        raise InputError(
            f"`split` holds out {learnt.sum():,} row(s) of {manifest.path}, such as row "
            f"{manifest.number_of(int(learnt.argmax()))}, whose images {run.path} was trained on; correct that "
            "column or remove it. To score them all the same, give `eval` a --split, or name a copy of the run's "
            "model.safetensors outside its folder"
        )


def _run_with_labels(model: object) -> RunFolder | None:
    run = RunFolder.holding(model)
    return run if run and run.record.exists() and run.read_record()["options"] != "PretrainConfig" else None


def _shares_a_class(model: object, rows: LabelledRows) -> bool:
    return not set(rows.classes).isdisjoint(load(str(model)).class_names)


def _stored_splits(run: RunFolder, manifest: Manifest) -> np.ndarray:
    with run.splits.open(newline="", errors="replace") as file:
        names = takewhile(STORED_SPLITS.__contains__, (row.get("split") for row in csv.DictReader(file)))
        splits = np.fromiter(map(STORED_SPLITS.index, names), np.int8)
    if len(splits) != (count := sum(1 for _ in manifest) if manifest.added_columns else manifest.count()):
        raise InputError(
            f"{run.splits} is damaged, or the cells have changed: it has {len(splits):,} rows, and "
            f"{manifest.path} gives {count:,}. Restore it, or delete it and pass --split all"
        )
    return splits
