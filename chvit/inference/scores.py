"""The scores of `eval`: of classes, of several classes, of numbers and of masks; also by combination of channels."""

import itertools
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chvit.data.images.reading import once
from chvit.data.tables.manifest import Row
from chvit.data.targets import classes_in, number_in
from chvit.data.windows import check_mask_size, part_of, window_ids
from chvit.errors import InputError
from chvit.inference import maps
from chvit.inference.config import EvalConfig
from chvit.inference.runner import Runner
from chvit.segmentation import dice, iou
from chvit.trained.inputs import IGNORE
from chvit.trained.tasks import Multilabel, average_precision

_MOST_CLASSES_IN_A_MATRIX = 1024

Subsets = list[tuple[int, ...]]
Select = Callable[[], Iterator[Row]]


def _target_reader(runner: Runner) -> Callable[[Row], Any]:
    model, manifest = runner.model, runner.manifest
    column = manifest.column(manifest.reading.label or "label", "--label")
    ids = {name: i for i, name in enumerate(model.class_names)}

    def target(row: Row) -> Any:
        with manifest.blame(row.number, row.line):
            if model.task.name == "regress":
                return [number_in(manifest, row, column)]
            names = sorted(classes_in(manifest, row, column, model.task.name))
            for name in (name for name in names if name not in ids):
                raise InputError(
                    f"the label {name!r} of {row.files[0].source} is not among the model's classes "
                    f"({', '.join(model.class_names[:20])}{', ...' if len(ids) > 20 else ''})"
                )
        return [float(name in names) for name in ids] if model.task.name == "multilabel" else ids[names[0]]

    return target


def score_labels(runner: Runner, config: EvalConfig, select: Select, subsets: Subsets) -> dict[str, Any]:
    model, task, target = runner.model, runner.model.task, _target_reader(runner)
    total = sum(1 for _ in map(target, select()))
    members = torch.zeros(len(subsets), len(model.channel_names), dtype=torch.bool)
    for i, subset in enumerate(subsets):
        members[i, list(subset)] = True

    def outputs(images: Tensor, keep: Tensor) -> Tensor:
        """[B, 1 + subsets, K]; NaN for a combination that an image does not have."""
        whole = task.outputs(runner.outputs(images, keep))
        found = torch.cat([whole[:, None], whole.new_full((len(whole), len(subsets), whole.shape[1]), torch.nan)], 1)
        # Any mix of images and combinations is one ragged batch.
        pairs = (~(members[None] & ~keep[:, None]).any(2)).nonzero()
        for part in pairs.split(config.batch_size) if len(pairs) else ():
            image, subset = part.T
            found[image, 1 + subset] = task.outputs(runner.outputs(images[image.to(images.device)], members[subset]))
        return found

    tallies: list[Any] = [0] * (1 + len(subsets))
    seen, confusion, kept = np.zeros(1 + len(subsets), int), Counter[tuple[int, int]](), []
    for rows, found in runner.results(runner.track(select(), "Scoring", total), outputs):
        truth = torch.from_numpy(np.array([target(row) for row in rows]))
        for i, own in enumerate(found.unbind(1)):
            has = ~own[:, 0].isnan() | (i == 0)
            tallies[i], seen[i] = tallies[i] + task.tally(own[has], truth[has]), seen[i] + int(has.sum())
        if model.task.name == "classify":
            confusion.update(zip(truth.tolist(), found[:, 0].argmax(1).tolist(), strict=True))
        elif isinstance(task, Multilabel):
            kept.append((found[:, 0].clone(), truth > 0))
    result: dict[str, Any] = {"images": total, **task.scores(tallies[0])}
    if isinstance(task, Multilabel):
        chances, true = map(torch.cat, zip(*kept, strict=True))
        result |= _by_label(model.class_names, chances, true, task.by_class(tallies[0]))
    else:
        result |= _by_class(model.class_names, confusion) if confusion else {"classes": {}, "confusion": None}
    if subsets:
        scores = [task.scores(own)[task.metric] if n else 0.0 for own, n in zip(tallies[1:], seen[1:], strict=True)]
        result["subsets"] = _by_subset(subsets, scores, seen[1:].tolist(), model.channel_names, task.metric)
    return result


def _by_class(names: list[str], confusion: Counter[tuple[int, int]]) -> dict[str, Any]:
    classes, sizes = range(len(names)), [0] * len(names)
    for (true, _), count in confusion.items():
        sizes[true] += count
    recalls = [confusion[i, i] / size if size else None for i, size in enumerate(sizes)]
    result: dict[str, Any] = {
        "balanced_accuracy": float(np.mean([recall for recall in recalls if recall is not None])),
        "majority": max(sizes) / sum(sizes),
        "classes": {name: {"images": sizes[i], "accuracy": recalls[i]} for i, name in enumerate(names)},
        "confusion": None,
    }
    if len(names) <= _MOST_CLASSES_IN_A_MATRIX:
        result["confusion"] = [[confusion[true, guess] for guess in classes] for true in classes]
    else:
        result["confused"] = [
            [names[true], names[guess], n] for (true, guess), n in confusion.most_common() if true != guess
        ]
    return result


def _by_label(names: list[str], scores: Tensor, truth: Tensor, f1: Tensor) -> dict[str, Any]:
    precisions = [average_precision(own, true) for own, true in zip(scores.T, truth.T, strict=True)]
    present = [precision for precision in precisions if precision is not None]
    return {
        "mean_average_precision": float(np.mean(present)) if present else None,
        "classes": {
            name: {"images": int(truth[:, i].sum()), "f1": _number(f1[i]), "average_precision": precisions[i]}
            for i, name in enumerate(names)
        },
        "confusion": None,
    }


def score_masks(runner: Runner, config: EvalConfig, select: Select, subsets: Subsets) -> dict[str, Any]:
    model, manifest, coding = runner.model, runner.manifest, runner.model.mask_coding
    assert coding is not None
    classes, total = len(model.class_names), 0
    for row in select():
        with manifest.blame(row.number, row.line):
            manifest.mask(row)
        total += 1
    counts = torch.zeros(1 + len(subsets), classes, classes, dtype=torch.int64)
    seen, request, mask = [0] * (1 + len(subsets)), None, np.empty(0)
    for row, window, info in runner.reader.items(runner.track(select(), "Scoring", total), runner.framing):
        with manifest.blame(row.number, row.line):
            if request != (request := manifest.mask(row)):
                mask = runner.reader.read(once(request))[1][0]
            check_mask_size(mask.shape, info.shape[1:], request[0], row.files[0].source)
            for i, subset in enumerate([None, *subsets]):
                planes = [plane for plane in window.planes if subset is None or plane[0] in subset]
                if subset is not None and len(planes) < len(subset):
                    continue
                seen[i] += 1
                for top, left, ids, _ in maps.strips(runner, row, window._replace(planes=planes), config.overlap):
                    if row.centre is None:
                        truth = coding.class_ids(
                            part_of(mask, row.box)[top : top + ids.shape[1], left : left + ids.shape[2]]
                        )
                    else:
                        truth = window_ids(coding, mask, window)
                    cells = truth[truth != IGNORE].astype(np.int64) * classes + ids[0][truth != IGNORE]
                    counts[i] += torch.from_numpy(np.bincount(cells, minlength=classes**2)).view(classes, classes)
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
        result["subsets"] = _by_subset(subsets, means, seen[1:], model.channel_names, "dice")
    return result


def _number(value: Tensor) -> float | None:
    return None if math.isnan(value) else float(value)


def choose_subsets(channels: Sequence[int], limit: int) -> Subsets:
    """Every non-empty combination; past `limit`, a fixed sample of that many, spread evenly over the counts."""
    rng = random.Random(0)
    subsets: Subsets = []
    counts = {round(count) for count in np.linspace(len(channels), 1, min(limit, len(channels)))}
    sizes = sorted(sorted(counts), key=lambda size: math.comb(len(channels), size))
    for done, size in enumerate(sizes):
        quota = max(1, (limit - len(subsets)) // (len(sizes) - done))
        if math.comb(len(channels), size) <= 2 * quota:
            every = list(itertools.combinations(channels, size))
            subsets += rng.sample(every, min(quota, len(every)))
        else:
            drawn: set[tuple[int, ...]] = set()
            while len(drawn) < quota:
                drawn.add(tuple(sorted(rng.sample(channels, size))))
            subsets += drawn
    return sorted(subsets, key=lambda subset: (-len(subset), subset))


def _by_subset(
    subsets: Subsets, scores: Sequence[float], images: Sequence[int], names: Sequence[str], metric: str
) -> dict[str, Any]:
    """Mean and std per channel count, over the combinations that at least one image has."""
    count = max(map(len, subsets))
    scored = [(subset, score, n) for subset, score, n in zip(subsets, scores, images, strict=True) if n]
    by_count = []
    for size in range(count, 0, -1):
        if values := [score for subset, score, _ in scored if len(subset) == size]:
            spread = {"mean": float(np.mean(values)), "std": float(np.std(values))}
            by_count.append({"channels": size, **spread, "scored": len(values), "of": math.comb(count, size)})
    return {
        "metric": metric,
        "sampled": len(subsets) < 2**count - 1,
        "by_count": by_count,
        "combinations": [
            {"channels": [names[i] for i in subset], metric: float(score), "images": int(n)}
            for subset, score, n in scored
        ],
    }
