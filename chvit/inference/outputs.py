"""`embed` and `predict`: one row out for each row in, in the form that pycytominer reads."""

import logging
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from chvit.data.tables.manifest import Manifest, Row, Skip
from chvit.data.tables.writers import WRITERS, check_table_path
from chvit.errors import InputError
from chvit.inference import maps
from chvit.inference.config import EmbedConfig, PredictConfig
from chvit.inference.job import Finish, Job, Work
from chvit.inference.pieces import Results
from chvit.inference.processes import Team
from chvit.inference.runner import ModelLike, Runner
from chvit.options import refuse_unused
from chvit.trained.probed import PER_CHANNEL
from chvit_kernels import onednn

log = logging.getLogger("chvit")

MAP_SUFFIXES = (".tif", ".tiff")
_MASKS_MARKER = ".chvit-masks"


def embed(model: ModelLike, manifest: str | Path, out: str | Path, **options: Any) -> int:
    """Write each row's features to `out` (.parquet, .csv, .tsv or .h5ad), after its own columns. Returns the row count.

    `model` is a run folder, anything that `chvit.load` takes, or a module. `options` are the flags of `chvit embed`.
    """
    config, out = EmbedConfig.build(options), _checked(out, manifest)
    job = Job(out, config, (embed, (model, manifest, out), options))
    runner = Runner(model, manifest, config)
    readout = runner.readout(config.readout)
    job.open(runner)
    if config.precision == "auto" and runner.device.type == "cpu" and onednn.fast_bfloat16():
        log.info("This processor multiplies bfloat16 much faster than float32; --precision bfloat16 uses that.")
    channels, per_channel = runner.model.channel_names, readout in PER_CHANNEL
    used = runner.reader.used
    starts = [f"{config.prefix}{channels[i]}_" for i in used] if per_channel else [config.prefix]
    names = [f"{start}Embedding_{i:04d}" for start in starts for i in range(runner.model.backbone.num_features)]

    def features(images: Tensor, keep: Tensor) -> Tensor:
        found = runner.outputs(images, keep, readout)
        return found[:, used].flatten(1) if per_channel else found

    return job.run("Embedding", _row_by_row(runner, features), _table(runner.manifest, [], names))


def predict(model: ModelLike, manifest: str | Path, out: str | Path, **options: Any) -> int:
    """Write each row's classes and probabilities, or its number, to `out`. Returns the row count.

    A segmentation model, or any with `stride`, writes a map per row into the folder `<out's stem>_masks`, and each
    class's share of the area. If `out` ends in .tif, it becomes the map of the manifest's one image. `options` are the
    flags of `chvit predict`.
    """
    config, is_scene = PredictConfig.build(options), Path(out).suffix.lower() in MAP_SUFFIXES
    out = _checked(out, manifest, not is_scene)
    job = Job(out, config, (predict, (model, manifest, out), options))
    runner = Runner(model, manifest, config, maps=is_scene or config.stride is not None)
    runner.need_classes("predict")
    trained, classes = runner.model, runner.model.class_names
    refuse_unused(config, not trained.segments, "this model gives no masks", "overlap")
    refuse_unused(config, trained.segments, "this model gives a class for each pixel", "stride")
    if is_scene:
        return _predict_scene(job, runner, config)
    if trained.segments or config.stride is not None:
        return _predict_maps(job, runner, config)
    job.open(runner)

    def named(values: np.ndarray) -> list[str]:
        chosen = [values.argmax()] if trained.task.name == "classify" else np.flatnonzero(values >= 0.5)
        return [] if trained.task.name == "regress" else ["|".join(classes[i] for i in chosen)]

    work = _row_by_row(runner, lambda images, keep: trained.task.outputs(runner.outputs(images, keep)), named)
    added, kind = ([], "Predicted") if trained.task.name == "regress" else (["Prediction"], "Probability")
    names = [f"{config.prefix}{kind}_{name}" for name in classes]
    return job.run("Predicting", work, _table(runner.manifest, added, names))


def _row_by_row(
    runner: Runner, compute: Callable[[Tensor, Tensor], Tensor], texts: Callable[[np.ndarray], list[str]] | None = None
) -> Work:
    def work(rows: Iterable[Row], skip: Skip | None) -> Iterator[Results]:
        for some, found in runner.results(rows, compute, skip):
            values = found.numpy()
            cells = [row.cells + texts(own) if texts else row.cells for row, own in zip(some, values, strict=True)]
            yield Results([row.number for row in some], cells, values)

    return work


def _mapping(job: Job, runner: Runner, config: PredictConfig, drafts: Path, folder: str | None) -> Work:
    """Maps go into `drafts`. The table names them as they will lie in `folder`, which is None for a lone scene."""

    def work(rows: Iterable[Row], skip: Skip | None) -> Iterator[Results]:
        whole = folder is None or not runner.model.segments
        for item in runner.reader.items(
            (row._replace(centre=None) for row in rows) if whole else rows, runner.framing, skip
        ):
            row = item.row
            cell = f"_{row.cell.number}" if row.cell and row.cell.number else ""
            name = f"{row.number:06d}_{Path(row.files[0].source.path).stem}{cell}.tif"
            waiting = drafts / f"{name}.{job.digest(item)}.strips"
            try:
                shares = maps.write_map(runner, item, drafts / name, waiting, config, folder is None)
            except InputError as error:
                runner.reader.reject(row, error, skip)
                continue
            yield Results([row.number], [[*row.cells, f"{folder}/{name}" if folder else name]], shares[None])

    return work


def _predict_scene(job: Job, runner: Runner, config: PredictConfig) -> int:
    rows = runner.manifest.rows(expand=False)
    if (first := next(rows, None)) and (other := next((row for row in rows if row.files != first.files), None)):
        raise InputError(
            f"--out {job.out} is one map, and {runner.manifest.path} lists {first.files[0].source} and "
            f"{other.files[0].source}; for a map of each row, name a .csv"
            + ("" if runner.model.segments else " and pass --stride")
        )
    if first and job.out.exists():
        sources = [file.source for file in first.files]
        with suppress(InputError):  # It need not have a mask.
            sources.append(runner.manifest.mask(first)[0])
        if any(job.out.samefile(source.path) for source in sources):
            raise InputError(f"--out {job.out} is a file that {runner.manifest.path} lists; name another")
    if config.shard is not None:
        raise InputError("--shard divides the rows of a table, and this is one map; leave it out")
    refuse_unused(config, config.devices != 1, "one process makes a map", "devices")
    job.team = job.team if job.team.is_launched else Team()
    drafts = job.open(runner, range(1, 2))

    def finish(path: Path, results: Iterator[Results]) -> None:
        (found,) = results
        shutil.copyfile(drafts / found.texts[0][-1], path)  # A copy, so that a kill before the job's end loses nothing.
        maps.remove_sidecars(job.out)

    return job.run("Mapping", _mapping(job, runner, config, drafts, None), finish, expand=False)


def _predict_maps(job: Job, runner: Runner, config: PredictConfig) -> int:
    """The maps replace those of an earlier run only when all of them are there."""
    folder, drafts = job.out.with_name(f"{job.out.stem}_masks"), job.open(runner)
    if folder.exists() and not (folder / _MASKS_MARKER).exists() and any(folder.iterdir()):
        raise InputError(f"the masks would replace {folder}, which `chvit predict` did not write; name another --out")
    if runner.manifest.has_centres and not runner.model.segments:
        raise InputError(
            f"--stride maps whole images, and the rows of {runner.manifest.path} are crops; list each image once, "
            "without centres"
        )
    kind = "AreaFraction" if runner.model.task.name in ("classify", "segment") else "Mean"
    names = [f"{config.prefix}{kind}_{name}" for name in runner.model.class_names]

    def then_move(results: Iterator[Results]) -> Iterator[Results]:
        made = set()
        for own in results:
            made |= {Path(cells[-1]).name for cells in own.texts}
            yield own
        folder.mkdir(exist_ok=True)
        (folder / _MASKS_MARKER).touch()
        for old in folder.glob("*.tif"):  # The user's own files stay.
            if re.match(r"\d{6,}_", old.name) and old.name not in made:
                old.unlink()
        for name in made:
            if (drafts / name).exists():  # else a command that was stopped has moved it
                (drafts / name).replace(folder / name)
            maps.remove_sidecars(folder / name)

    write, work = _table(runner.manifest, ["PredictedMask"], names), _mapping(job, runner, config, drafts, folder.name)
    return job.run("Mapping", work, lambda path, results: write(path, then_move(results)))


def _checked(out: str | Path, manifest: str | Path, is_table: bool = True) -> Path:
    out = Path(out)
    if is_table:
        check_table_path(out)
    if out.exists() and Path(manifest).exists() and out.samefile(manifest):
        raise InputError(f"--out {out} is the manifest itself; name another file")
    return out


def metadata_names(columns: Sequence[str], added: Sequence[str]) -> list[str]:
    """Each name with `Metadata_` in front, once. A name that is already taken gets a number."""
    taken = {name for name in columns if name.startswith("Metadata_")}
    names: list[str] = []
    for column in [*columns, *added]:
        name = base = "Metadata_" + (column[9:] if column.lower().startswith("metadata_") else column)
        number = 1
        while name in names or (name in taken and name != column):
            number += 1
            name = f"{base}_{number}"
        names.append(name)
    return names


def _table(manifest: Manifest, added: Sequence[str], features: Sequence[str]) -> Finish:
    texts = metadata_names(manifest.columns, [*manifest.added_columns, *added])
    types = list(manifest.table.types or ["string"] * len(manifest.columns))
    types += ["int64", "float64", "float64"][: len(manifest.added_columns)]

    def finish(path: Path, results: Iterator[Results]) -> None:
        with WRITERS[path.suffix.lower()](path, texts, features, types) as write:
            for own in results:
                write(own.texts, own.values, own.numbers)

    return finish
