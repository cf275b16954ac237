"""`eval`: accuracy or Dice, overall, by class and by combination of channels."""

import json
import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chvit.data.batch import IGNORE
from chvit.data.images.axes import ReadOptions
from chvit.data.masks import check_mask_size
from chvit.data.tables.manifest import Row
from chvit.errors import InputError, require
from chvit.files import atomic_write
from chvit.inference.config import EvalConfig
from chvit.inference.runner import ModelLike, Runner
from chvit.inference.subsets import choose_subsets, summarise
from chvit.inference.tiles import segment
from chvit.options import warn_unused
from chvit.runs.folder import RunFolder, begins_with
from chvit.segmentation import dice, iou

log = logging.getLogger("chvit")

_MOST_CLASSES_IN_A_MATRIX = 1024

Subsets = list[tuple[int, ...]]


def evaluate(model: ModelLike, manifest: str | Path, out: str | Path | None = None, **options: Any) -> dict[str, Any]:
    """Score a model on a manifest's held-out rows. `options` are the flags of `chvit eval`.

    `eval.json` and `confusion.png` go into the folder `out`, which defaults to the run folder if `model` is one.
    """
    config = EvalConfig.build(options)
    runner = Runner(model, manifest, config, config.compile)
    runner.need_classes("eval")
    path = None if isinstance(model, torch.nn.Module) else Path(model)
    folder = path if path is None or path.is_dir() else path.parent if path.name == "model.safetensors" else None
    split, select = select_rows(runner, config, folder)
    names = runner.model.channel_names
    used = [i for i, name in enumerate(names) if name in (runner.reader.wanted or names)]
    subsets = choose_subsets(used, config.max_subsets) if config.subsets else []
    if 0 < len(subsets) < 2 ** len(used) - 1:
        log.warning(
            f"{len(used)} channels have {2 ** len(used) - 1:,} combinations; a sample of {len(subsets)} is scored. "
            "--max-subsets sets how many."
        )
    warn_unused(config, not config.subsets, "--subsets is not given", "max_subsets")
    warn_unused(config, True, "of the kind of model that this is", "label" if runner.model.segments else "overlap")
    if out is None and path is not None and path.is_dir() and os.access(path, os.W_OK):
        out = path
    found = (
        [] if out is None else [file for name in ("eval.json", "confusion.png") if (file := Path(out, name)).exists()]
    )
    if found and not begins_with(found[0], '{\n  "split"'):
        raise InputError(f"{found[0]} was not written by chvit, and would be replaced; name another --out")
    with runner.running():
        scores = (_score_masks if runner.model.segments else _score_labels)(runner, config, select, subsets)
    result = {"split": split, "channels": [names[i] for i in used], **scores}
    if out is not None:
        with atomic_write(Path(out) / "eval.json") as draft:
            draft.write_text(json.dumps(result, indent=2) + "\n")
        Path(out, "confusion.png").unlink(missing_ok=True)
        if result["confusion"] is not None:
            _plot_confusion(Path(out) / "confusion.png", np.array(result["confusion"]), runner.model.class_names)
        log.info(f"Wrote eval.json{' and confusion.png' if result['confusion'] else ''} in {out}.")
    return result


def select_rows(runner: Runner, config: EvalConfig, folder: Path | None) -> tuple[str, Callable[[], Iterator[Row]]]:
    """By the `split` column; without one, by the split that the run made, if it was made of this manifest."""
    manifest = runner.manifest
    digest = manifest.digest() if folder is not None and not manifest.has_splits else ""

    def with_splits() -> Iterable[tuple[Row, str | None]]:
        made = RunFolder(folder).splits_of(digest) if folder is not None and digest else None
        return ((row, row.split) for row in manifest) if made is None else zip(manifest, made, strict=False)

    counts = Counter(split for _, split in with_splits())
    split = config.split or next((name for name in ("test", "val") if counts[name]), "all")
    if split != "all" and not counts[split]:
        cause = "has no `split` column" if counts[None] else f"has no row whose split is {split}"
        raise InputError(f"{manifest.path} {cause}; pass --split all to score every row")
    if config.split is None and counts["train"] and split == "all":
        log.warning("No row was held out, so the training rows are taken.")
    if config.split is None and counts[None] and folder is not None:
        log.warning(
            f"{manifest.path} has no `split` column and is not the very table that the run was trained on, so every "
            "row is taken, any training rows among them too. --split all says that this is meant."
        )
    return split, lambda: (row for row, own in with_splits() if split in ("all", own))


def _score_labels(
    runner: Runner, config: EvalConfig, select: Callable[[], Iterator[Row]], subsets: Subsets
) -> dict[str, Any]:
    model, manifest = runner.model, runner.manifest
    column = manifest.column(config.label or model.reading.get("label", "label"), "--label")
    ids = {name: i for i, name in enumerate(model.class_names)}

    def class_of(row: Row) -> int:
        with manifest.blame(row.number, row.line):
            if (label := manifest.text(row, column)) not in ids:
                raise InputError(
                    f"the label {label!r} of {row.files[0].source} is not among the model's classes "
                    f"({', '.join(model.class_names[:20])}{', ...' if len(ids) > 20 else ''})"
                )
        return ids[label]

    total = sum(1 for _ in map(class_of, select()))
    members = torch.zeros(len(subsets), len(model.channel_names), dtype=torch.bool)
    for i, subset in enumerate(subsets):
        members[i, list(subset)] = True
    confusion: Counter[tuple[int, int]] = Counter()
    hits, seen = np.zeros((2, len(subsets)), np.int64)
    for rows, images, keep in runner.batches(runner.track(select(), "Scoring", total)):
        truth = np.array([class_of(row) for row in rows])
        confusion.update(zip(truth.tolist(), runner.outputs(images, keep).argmax(1).tolist(), strict=True))
        # Each image with each combination that it has; any mix of them is one ragged batch.
        pairs = (~(members[None] & ~keep[:, None]).any(2)).nonzero()
        for part in pairs.split(config.batch_size) if len(pairs) else ():
            image, subset = part.T
            guesses = runner.outputs(images[image.to(images.device)], members[subset]).argmax(1).cpu().numpy()
            np.add.at(hits, subset.numpy(), guesses == truth[image.numpy()])
            np.add.at(seen, subset.numpy(), 1)
    classes, sizes = range(len(ids)), [0] * len(ids)
    for (true, _), count in confusion.items():
        sizes[true] += count
    recalls = [confusion[i, i] / size if size else None for i, size in enumerate(sizes)]
    result: dict[str, Any] = {
        "images": total,
        "accuracy": sum(confusion[i, i] for i in classes) / total,
        "balanced_accuracy": float(np.mean([recall for recall in recalls if recall is not None])),
        "classes": {name: {"images": sizes[i], "accuracy": recalls[i]} for name, i in ids.items()},
        "confusion": None,
    }
    if len(ids) <= _MOST_CLASSES_IN_A_MATRIX:
        result["confusion"] = [[confusion[true, guess] for guess in classes] for true in classes]
    else:
        names = model.class_names
        result["confused"] = [
            [names[true], names[guess], n] for (true, guess), n in confusion.most_common() if true != guess
        ]
    if subsets:
        accuracies = (hits / np.maximum(seen, 1)).tolist()
        result["subsets"] = summarise(subsets, accuracies, seen.tolist(), model.channel_names, "accuracy")
    return result


def _score_masks(
    runner: Runner, config: EvalConfig, select: Callable[[], Iterator[Row]], subsets: Subsets
) -> dict[str, Any]:
    model, manifest, coding = runner.model, runner.manifest, runner.model.mask_coding
    assert coding is not None
    classes, total = len(model.class_names), 0
    for row in select():
        with manifest.blame(row.number, row.line):
            manifest.mask(row)
        total += 1
    counts = torch.zeros(1 + len(subsets), classes, classes, dtype=torch.int64)
    seen = [0] * (1 + len(subsets))
    for row, window, _ in runner.reader.items(runner.track(select(), "Scoring", total), runner.framing):
        with manifest.blame(row.number, row.line):
            mask = runner.reader.read((manifest.mask(row), ReadOptions(legacy=runner.reader.options.legacy)))[1][0]
            check_mask_size(mask, window.planes[0][1].shape, manifest.mask(row), row.files[0].source)
            truth = coding.class_ids(mask) if row.centre is None else coding.window_ids(mask, window)
        counted = truth != IGNORE
        for i, subset in enumerate([None, *subsets]):
            planes = [plane for plane in window.planes if subset is None or plane[0] in subset]
            if subset is None or len(planes) == len(subset):
                ids = segment(
                    model,
                    runner.outputs,
                    window._replace(planes=planes),
                    row.centre is None,
                    config.overlap,
                    config.batch_size,
                )
                cells = truth[counted].astype(np.int64) * classes + ids[counted]
                counts[i] += torch.from_numpy(np.bincount(cells, minlength=classes**2)).view(classes, classes)
                seen[i] += 1
    dices, ious = dice(counts[0].double()), iou(counts[0].double())
    result = {
        "images": total,
        "dice": _number(dices.nanmean()),
        "iou": _number(ious.nanmean()),
        "classes": {
            name: {"pixels": int(counts[0, i].sum()), "dice": _number(dices[i]), "iou": _number(ious[i])}
            for i, name in enumerate(model.class_names)
        },
        "confusion": counts[0].tolist(),
    }
    if subsets:
        means = [float(dice(part.double()).nanmean()) for part in counts[1:]]
        result["subsets"] = summarise(subsets, means, seen[1:], model.channel_names, "dice")
    return result


def _number(value: torch.Tensor) -> float | None:
    return None if math.isnan(value) else float(value)


def _plot_confusion(path: Path, counts: np.ndarray, names: list[str]) -> None:
    side = min(14.0, 3.5 + 0.35 * len(names))
    figure = require("matplotlib.figure", "plot").Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class")
    axes.set(xlabel="predicted", ylabel="true")
    if len(names) <= 60:
        shown = [name[:30] for name in names]
        axes.set_xticks(range(len(names)), shown, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(names)), shown, parse_math=False)
    for (i, j), count in np.ndenumerate(counts) if len(names) <= 20 else ():
        axes.text(
            j, i, f"{count:,}", ha="center", va="center", size=8, color="white" if shares[i, j] > 0.5 else "black"
        )
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=110)
