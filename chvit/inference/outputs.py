"""`embed` and `predict`: one row out for each row in, in the form that pycytominer reads."""

import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from chvit.data.images.rasters import write_raster
from chvit.data.tables.manifest import Manifest
from chvit.data.tables.writers import WriteRows, check_table_path, table_writer
from chvit.data.windows import Window
from chvit.errors import InputError, require
from chvit.files import drafting
from chvit.inference.config import EmbedConfig, PredictConfig
from chvit.inference.runner import ModelLike, Runner
from chvit.inference.tiles import segment
from chvit.options import warn_unused
from chvit_kernels import onednn

log = logging.getLogger("chvit")

_MASKS_MARKER = ".chvit-masks"
_OWN_COLUMNS = {"embed": rb"Embedding_\d{4}", "predict": rb"Metadata_Predict(ion|edMask)"}
_NAMES_BYTES = 1 << 22


def embed(model: ModelLike, manifest: str | Path, out: str | Path, **options: Any) -> int:
    """Write each row's features to `out` (.parquet, .csv or .tsv), after its own columns. Returns the row count.

    `model` is a run folder, anything that `chvit.load` takes, or a module. `options` are the flags of `chvit embed`.
    """
    config, out = EmbedConfig.build(options), _checked(out, manifest, "embed")
    runner = Runner(model, manifest, config, config.compile)
    runner.model.check_embeds()
    total = sum(1 for _ in runner.manifest)  # finds a missing file before any work is spent
    if config.precision == "auto" and runner.device.type == "cpu" and onednn.fast_bfloat16():
        log.info("This processor multiplies bfloat16 much faster than float32; --precision bfloat16 uses that.")
    with runner.running():
        names = [f"{config.prefix}Embedding_{i:04d}" for i in range(runner.model.backbone.num_features)]
        with _writer(out, runner.manifest, [], names) as write:
            for rows, images, keep in runner.batches(runner.track(runner.manifest, "Embedding", total)):
                write([row.cells for row in rows], runner.outputs(images, keep, features=True).cpu().numpy())
    return total


def predict(model: ModelLike, manifest: str | Path, out: str | Path, **options: Any) -> int:
    """Write each row's class and probabilities to `out`. Returns the row count.

    A segmentation model writes a mask per row into the folder `<out's stem>_masks`, and each class's share of the
    area. `options` are the flags of `chvit predict`.
    """
    config, out = PredictConfig.build(options), _checked(out, manifest, "predict")
    runner = Runner(model, manifest, config, config.compile)
    runner.need_classes("predict")
    warn_unused(config, not runner.model.segments, "this model gives no masks", "overlap")
    total, classes = sum(1 for _ in runner.manifest), runner.model.class_names
    with runner.running():
        if runner.model.segments:
            _predict_masks(runner, config, out, total)
            return total
        names = [f"{config.prefix}Probability_{name}" for name in classes]
        with _writer(out, runner.manifest, ["Prediction"], names) as write:
            for rows, images, keep in runner.batches(runner.track(runner.manifest, "Predicting", total)):
                scores = runner.outputs(images, keep).softmax(1).cpu().numpy()
                write([[*row.cells, classes[best]] for row, best in zip(rows, scores.argmax(1), strict=True)], scores)
    return total


def _predict_masks(runner: Runner, config: PredictConfig, out: Path, total: int) -> None:
    """The masks are gathered in a hidden folder, and replace the old ones only when all of them are there."""
    tifffile, classes = require("tifffile", "data"), runner.model.class_names
    folder = out.with_name(f"{out.stem}_masks")
    if folder.exists() and not (folder / _MASKS_MARKER).exists():
        raise InputError(f"the masks would replace {folder}, which `chvit predict` did not write; name another --out")
    values = np.array([int(name) for name in classes])
    no_class = next(value for value in (255, 65535, 2**32 - 1) if value > values.max())
    names = [f"{config.prefix}AreaFraction_{name}" for name in classes]
    with (
        drafting(folder) as draft,
        _writer(out, runner.manifest, ["PredictedMask"], names) as write,
    ):
        draft.mkdir()
        for row, window, info in runner.reader.items(
            runner.track(runner.manifest, "Segmenting", total), runner.framing
        ):
            ids = segment(runner.model, runner.outputs, window, row.centre is None, config.overlap, config.batch_size)
            name = f"{row.number:06d}_{Path(row.files[0].source.path).stem}.tif"
            window = window if row.centre else Window(window.planes, 0, 0, max(ids.shape))
            has_data = _has_data(window, ids.shape)
            nodata = None if has_data.all() else no_class
            mask = values.astype(np.min_scalar_type(nodata or values.max()))[ids]
            mask[~has_data] = nodata or 0
            if info.is_raster:
                write_raster(draft / name, mask, row.files[0].source.path, window.top, window.left, nodata)
            else:
                tags = [] if nodata is None else [("GDAL_NODATA", "s", 0, str(nodata))]
                tifffile.imwrite(draft / name, mask, compression="zlib", extratags=tags)
            shares = np.bincount(ids[has_data], minlength=len(classes)) / max(1, has_data.sum())
            write([[*row.cells, f"{folder.name}/{name}"]], shares[None].astype(np.float32))
        folder.mkdir(exist_ok=True)
        (folder / _MASKS_MARKER).touch()
        for old in folder.glob("*.tif"):  # The user's own files stay.
            if re.match(r"\d{6,}_", old.name):
                old.unlink()
        for mask_file in draft.iterdir():
            mask_file.rename(folder / mask_file.name)


def _has_data(window: Window, shape: tuple[int, ...]) -> np.ndarray:
    """bool `shape`: where any of the window's planes has a pixel."""
    found, top, left = np.zeros(shape, bool), max(-window.top, 0), max(-window.left, 0)
    for _, plane, nodata in window.planes:
        pixels = window.inside(plane)
        found[top : top + pixels.shape[0], left : left + pixels.shape[1]] |= ~np.isnan(pixels) & (
            pixels != (np.nan if nodata is None else nodata)
        )
    return found


def _checked(out: str | Path, manifest: str | Path, command: str) -> Path:
    check_table_path(out := Path(out))
    if out.exists() and Path(manifest).exists() and out.samefile(manifest):
        raise InputError(f"--out {out} is the manifest itself; name another file")
    if out.is_file() and out.stat().st_size and not _is_result(out, command):
        raise InputError(f"--out {out} exists, and is no table of `{command}`; name another file, or remove it")
    return out


def _is_result(path: Path, command: str) -> bool:
    """By the names of its columns, which stand at the start of a text table and at the end of a Parquet one."""
    with path.open("rb") as file:
        if path.suffix.lower() == ".parquet":
            file.seek(max(0, path.stat().st_size - _NAMES_BYTES))
        return bool(re.search(_OWN_COLUMNS[command], file.read(_NAMES_BYTES)))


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


def _writer(
    out: Path, manifest: Manifest, added: Sequence[str], features: Sequence[str]
) -> AbstractContextManager[WriteRows]:
    return table_writer(out, metadata_names(manifest.columns, added), features, getattr(manifest.table, "types", ()))
