"""`eval`: a model's scores, overall, by class and by combination of channels."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chvit.data.splits import NEAR, NEW, SPLITS, STORED_SPLITS
from chvit.data.tables.manifest import Row
from chvit.errors import InputError
from chvit.inference.config import EvalConfig, RowsConfig
from chvit.inference.runner import ModelLike, Runner
from chvit.inference.scores import choose_subsets, score_labels, score_masks
from chvit.options import refuse_unused
from chvit.runs import report
from chvit.runs.earlier import check_split_column, splits_in
from chvit.runs.folder import RunFolder
from chvit.runs.receipt import Receipt

log = logging.getLogger("chvit")

_NAMES = dict(enumerate(STORED_SPLITS)) | {NEW: "test", NEAR: "train"}


def evaluate(model: ModelLike, manifest: str | Path, out: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Score a model on a manifest's held-out rows. `options` are the flags of `chvit eval`.

    `eval.json` and `confusion.png` go into the folder `out`, which defaults to the run folder if `model` is one.
    """
    config = EvalConfig.build(options)
    runner = Runner(model, manifest, config)
    runner.need_classes("eval")
    path = None if isinstance(model, torch.nn.Module) else Path(model)
    split, select = select_rows(runner, config, RunFolder.holding(model))
    if runner.manifest.has_splits and config.split is None and split != "all":
        check_split_column(model, runner.manifest, held=[SPLITS.index(split)])
    names, used = runner.model.channel_names, runner.reader.used
    subsets = choose_subsets(used, config.max_subsets) if config.subsets else []
    if 0 < len(subsets) < 2 ** len(used) - 1:
        log.warning(
            f"{len(used)} channels have {2 ** len(used) - 1:,} combinations; a sample of {len(subsets)} is scored. "
            "--max-subsets sets how many."
        )
    refuse_unused(config, not config.subsets, "--subsets is not given", "max_subsets")
    refuse_unused(config, True, "of the kind of model that this is", "label" if runner.model.segments else "overlap")
    if out is None and path is not None and path.is_dir() and os.access(path, os.W_OK):
        out = path
    receipt, picture = Receipt(Path(out or ".", "eval.json"), "eval"), Path(out or ".", "confusion.png")
    if out is not None:
        receipt.check(receipt.output, picture)
    with runner.running():
        scores = (score_masks if runner.model.segments else score_labels)(runner, config, select, subsets)
    result = {"split": split, "channels": [names[i] for i in used], **scores}
    if out is not None:
        picture.unlink(missing_ok=True)
        receipt.write_json(result)
        if result["confusion"] is not None:
            with receipt.writing(picture) as draft:
                report.plot_confusion(draft, np.array(result["confusion"]), runner.model.class_names)
        log.info(f"Wrote eval.json{' and confusion.png' if result['confusion'] else ''} in {out}.")
    return result


def select_rows(runner: Runner, config: RowsConfig, run: RunFolder | None) -> tuple[str, Callable[[], Iterator[Row]]]:
    """By the `split` column; without one, by the split that each row had in the run. Rows new to it are "test"."""
    manifest, run = runner.manifest, run if run is not None and not runner.manifest.has_splits else None
    earlier = None if run is None else splits_in(run, manifest, runner.framing.crop)
    known = earlier if earlier and np.any(earlier.splits != NEW) else None

    def with_splits() -> Iterator[tuple[Row, str | None]]:
        for row in manifest:
            name = _NAMES[known.splits[row.place]] if known else row.split
            if known and known.regions and name != "test" and config.split != "all":
                yield from ((row._replace(box=tuple(box)), split) for *box, split in known.regions)
            else:
                yield row, name

    counts = Counter(split for _, split in with_splits())
    preferred = ("val", "test") if known else ("test", "val")
    split = config.split or next((name for name in preferred if counts[name]), "all")
    if config.split is None and split == "val" and counts["test"]:
        log.info(f"{counts['test']:,} row(s) are new to the run; --split test takes those.")
    if split != "all" and not counts[split]:
        cause = "has no `split` column" if counts[None] else f"has no row whose split is {split}"
        raise InputError(f"{manifest.path} {cause}; pass --split all to score every row")
    if config.split is None and counts["train"] and split == "all":
        if isinstance(config, EvalConfig):
            raise InputError(f"no row of {manifest.path} was held out; pass --split all to score the training rows")
        log.info("No row was held out, so the training rows are taken.")
    is_unknown = bool(counts[None]) and run is not None and run.record.exists() and earlier is None
    if config.split is None and is_unknown and isinstance(config, EvalConfig):
        raise InputError(
            f"{manifest.path} is not the very table of the run's training, and the run has no splits.npz to tell its "
            "training rows by; add a `split` column, or pass --split all if none of these rows was trained on"
        )
    return split, lambda: (row for row, own in with_splits() if split in ("all", own))
