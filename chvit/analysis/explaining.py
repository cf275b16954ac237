"""`explain`: maps of a few images, and what many say of the channels, as pictures, tables and arrays."""

import itertools
import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from chvit.analysis import channels, figures
from chvit.analysis.config import ExplainConfig
from chvit.analysis.maps import backbone_of, class_ids, cls_attention, relevance
from chvit.data.tables.manifest import Row
from chvit.data.tables.writers import write_csv
from chvit.errors import InputError, require
from chvit.files import drafting
from chvit.inference.evaluation import select_rows
from chvit.inference.runner import ModelLike, Runner
from chvit.runs.folder import RunFolder
from chvit.runs.receipt import Receipt

log = logging.getLogger("chvit")

Arrays = dict[str, np.ndarray]
_OWN_FILES = re.compile(
    r"row_\d{6,}\.png|arrays\.npz|(filters|correlations|relevance_by_label)\.png"
    r"|(relevance_by_label|(input|embedding)_correlation)\.csv"
)


def explain(
    model: ModelLike, manifest: str | Path, out: str | Path, *, overwrite: bool = False, **options: Any
) -> dict[str, np.ndarray]:
    """Write attention and relevance maps, relevance by label and channel, correlations and filters into `out`.

    Returns the content of `arrays.npz`. `options` are the flags of `chvit explain`.
    """
    require("matplotlib", "plot")
    config, out = ExplainConfig.build(options), Path(out)
    _old_files(receipt := Receipt(out / "arrays.npz", "explain"), overwrite)
    runner = Runner(model, manifest, config)
    trained, patch = runner.model, backbone_of(runner.model).patch_embed.patch_size
    if trained.segments:
        raise InputError("a segmentation model shows where it looks by its masks; `chvit predict` gives them")
    if config.target is not None:
        class_ids(trained, config.target, 1)
    groups = _by_label(runner, config, select_rows(runner, config, RunFolder.holding(model))[1]())
    # Without labels, as many rows as there would be with them.
    most = config.per_label * (max(1, len(trained.class_names)) if None in groups else 1)
    sample = {number: label for label, numbers in groups.items() for number in _spread(numbers, most)}
    drawn = _rows_to_draw(runner, config, groups)

    arrays = {"channels": np.array(trained.channel_names), "filters": channels.patch_filters(trained).numpy()}
    if trained.class_names:
        arrays["classes"] = np.array(trained.class_names)
    if trained.backbone.reads == "tokens":
        arrays["embedding_correlation"] = channels.embedding_correlation(trained).numpy()
    with runner.running():
        arrays |= _maps(runner, drawn, config) | _summaries(runner, sample, config)
    with drafting(out / "explanation") as drafts:
        drafts.mkdir()
        _write(drafts, arrays, patch)
        for file in reversed(_old_files(receipt, overwrite)):  # only now, so that a failure leaves them
            file.unlink()
        for file in drafts.iterdir():
            with receipt.writing(out / file.name) as draft:
                file.replace(draft)
    return arrays


def _old_files(receipt: Receipt, overwrite: bool) -> list[Path]:
    if (out := receipt.output.parent).is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    receipt.check(*(found := sorted(file for file in out.glob("*") if _OWN_FILES.fullmatch(file.name))))
    if found and not overwrite:
        raise InputError(f"{out} already holds {found[0].name}; pass --overwrite to replace it, or name another --out")
    return found


def _label_column(runner: Runner, config: ExplainConfig) -> tuple[str, int | None]:
    name = runner.manifest.reading.label or "label"
    return name, runner.manifest.column(name, "--label") if config.label else runner.manifest.locate(name)


def _by_label(runner: Runner, config: ExplainConfig, rows: Iterable[Row]) -> dict[int | None, list[int]]:
    """The rows' numbers by class; all under None where the manifest does not give them the model's classes."""
    manifest, ids = runner.manifest, {name: i for i, name in enumerate(runner.model.class_names)}
    name, column = _label_column(runner, config)
    groups: dict[int | None, list[int]] = defaultdict(list)
    for row in rows:
        labelled = column is not None and row.cells[column]
        groups[ids.get(manifest.text(row, column)) if column is not None and labelled else None].append(row.place + 1)
    if ids and None in groups and runner.model.task.name != "regress":
        if len(groups) > 1:
            log.warning(f"{len(groups.pop(None)):,} row(s) have none of the model's classes, and are left out.")
        else:
            log.warning(f"No row's `{name}` is one of the model's classes, so the table goes by the predicted class.")
    return dict(sorted(groups.items(), key=lambda item: item[0] or 0))


def _spread(numbers: Sequence[int], most: int) -> list[int]:
    """Up to `most` of them, evenly apart: neighbouring rows tend to come from one field."""
    count = min(most, len(numbers))
    return [numbers[i * len(numbers) // count] for i in range(count)]


def _rows_to_draw(runner: Runner, config: ExplainConfig, groups: dict[int | None, list[int]]) -> set[int]:
    if config.rows is None:
        turns = itertools.zip_longest(*(_spread(numbers, config.images) for numbers in groups.values()))
        return set(itertools.islice(filter(None, itertools.chain.from_iterable(turns)), config.images))
    total = sum(1 for _ in runner.manifest)
    for text in config.rows:
        if not (text.isdecimal() and 1 <= int(text) <= total):
            raise InputError(f"--rows has {text}; the rows of {runner.manifest.path} are numbered from 1 to {total}")
    return set(map(int, config.rows))


def _maps(runner: Runner, numbers: set[int], config: ExplainConfig) -> Arrays:
    model, target, parts = runner.model, config.target, defaultdict(list)
    chosen = (row for row in runner.manifest if row.place + 1 in numbers)
    for rows, images, keep in runner.batches(runner.track(chosen, "Drawing", len(numbers))):
        found = {"rows": torch.tensor([row.place + 1 for row in rows]), "images": images, "mask": keep}
        found["attention"] = cls_attention(model, images, keep)
        if model.class_names:
            found["predicted"] = model(images, keep).argmax(1)
            found["target"] = found["predicted"] if target is None else class_ids(model, target, len(rows))
            found["relevance"] = relevance(model, images, found["target"], keep, plain_gradient=config.plain_gradient)
        for name, values in found.items():
            parts[name].append(values.cpu().numpy())
        if (column := _label_column(runner, config)[1]) is not None:
            parts["label"].append(np.array([row.cells[column] for row in rows]))
    return {name: np.concatenate(values) for name, values in parts.items()}


def _summaries(runner: Runner, labels: dict[int, int | None], config: ExplainConfig) -> Arrays:
    model, pairs, peaks = runner.model, torch.zeros(()), torch.zeros(())
    chosen = (row for row in runner.manifest if row.place + 1 in labels)
    for rows, images, keep in runner.batches(runner.track(chosen, "Measuring", len(labels))):
        pairs = pairs + channels.pair_sums(images, keep)
        if model.class_names:
            given = [labels[row.place + 1] for row in rows]
            ids = model(images, keep).argmax(1).cpu() if None in given else torch.tensor(given)
            maps = relevance(model, images, ids, keep, plain_gradient=config.plain_gradient)
            peaks = peaks + channels.peak_sums(maps, ids, keep, len(model.class_names))
    arrays = {"input_correlation": channels.correlation_of(pairs)}
    if model.class_names:
        arrays |= {"relevance_by_label": (peaks[0] / peaks[1]).float(), "images_by_label": peaks[1].long()}
    return {name: values.numpy() for name, values in arrays.items()}


def _write(out: Path, arrays: Arrays, patch: int) -> None:
    names, classes = arrays["channels"].tolist(), arrays.get("classes", np.array([])).tolist()
    np.savez_compressed(out / "arrays.npz", **arrays)  # type: ignore[arg-type]
    figures.draw_filters(out / "filters.png", arrays["filters"], names)
    titles = {"input_correlation": "input channels", "embedding_correlation": "channel embeddings"}
    titles = {name: title for name, title in titles.items() if name in arrays}
    figures.draw_correlations(out / "correlations.png", {title: arrays[name] for name, title in titles.items()}, names)
    for name in titles:
        _write_matrix(out / f"{name}.csv", "channel", arrays[name], names, names)
    if classes:
        table = arrays["relevance_by_label"]
        columns = names if "embedding_correlation" in arrays else ["all channels"]
        _write_matrix(out / "relevance_by_label.csv", "label", table, classes, columns)
        figures.draw_table(out / "relevance_by_label.png", table, classes, columns)
    for i, number in enumerate(arrays.get("rows", ())):
        title, kept, maps = f"row {number}", arrays["mask"][i], {"attention": arrays["attention"][i].mean(0)}
        if "label" in arrays and arrays["label"][i]:
            title += f", labelled {arrays['label'][i]}"
        if classes:
            title += f": predicted {classes[arrays['predicted'][i]]}, relevance for {classes[arrays['target'][i]]}"
            maps["relevance"] = arrays["relevance"][i]
        maps = {name: values[kept] if len(values) > 1 else values for name, values in maps.items()}
        present = list(itertools.compress(names, kept))
        figures.draw_maps(out / f"row_{number:06d}.png", title, arrays["images"][i][kept], present, maps, patch)


def _write_matrix(path: Path, corner: str, values: np.ndarray, rows: list[str], columns: list[str]) -> None:
    lines = (["" if np.isnan(value) else f"{value:.6g}" for value in line] for line in values)
    write_csv(path, [[corner, *columns], *([name, *line] for name, line in zip(rows, lines, strict=True))])
