"""A GeoTIFF of a model's answer for each pixel of a row's image."""

import math
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chvit.data.images import grids
from chvit.data.progress import progress_bar
from chvit.data.tables.manifest import Row
from chvit.data.windows import Window, has_data
from chvit.files import atomic_write
from chvit.inference import tiles
from chvit.inference.config import PredictConfig
from chvit.inference.reader import Item
from chvit.inference.runner import Runner
from chvit.inference.tiles import NONE_DONE, Done, Strip


def strips(
    runner: Runner, row: Row, window: Window, overlap: float, stride: int | None = None, done: Done = NONE_DONE
) -> Iterator[Strip]:
    """Class ids, or each band's values. A segmenter does only the window of a row that has a centre."""
    model, batch_size = runner.model, runner.config.batch_size

    def run(windows: list[Window]) -> Tensor:
        outputs = model.task.outputs(runner.outputs(*runner.images([row] * len(windows), windows)))
        return outputs.argmax(1, keepdim=True) if model.task.name == "classify" else outputs

    if not model.segments:
        side = runner.framing.crop
        stride = stride or (max(1, side // 4) if model.reading.cells else side)
        bands = 1 if model.task.name == "classify" else len(model.class_names)
        yield from tiles.classified(run, window.planes, side, bands, stride, batch_size, done)
    elif row.centre is None:
        yield from tiles.segmented(run, window.planes, window.side, len(model.class_names), overlap, batch_size, done)
    else:
        seen = window.padded(has_data(window.detached().planes), False)
        yield Strip(0, 0, run([window]).argmax(1).to("cpu", torch.uint8).numpy(), seen)


def class_values(names: list[str]) -> np.ndarray:
    """What stands for each class in a map: its name if all are whole numbers, else its place from 0."""
    numbers = [int(name) for name in names if re.fullmatch("[0-9]{1,9}", name)]
    return np.array(numbers if len(set(numbers)) == len(names) else range(len(names)))


def write_map(
    runner: Runner, item: Item, path: Path, folder: Path, config: PredictConfig, is_alone: bool
) -> np.ndarray:
    """Returns each class's share of the pixels with data, or each band's mean over them.

    Strips wait in `folder` until the map has been read back, so a later call goes on where this one stopped. A map
    that `is_alone`, with no table, has a progress bar and always declares a no-data value.
    """
    (row, window, info), model = item, runner.model
    is_crop = model.segments and row.centre is not None
    height, width = (window.side, window.side) if is_crop else window.planes[0][1].shape
    files = {(int(top), int(left)): file for file in folder.glob("[0-9]*.npz") for top, left in [file.stem.split("-")]}
    shapes = {corner: _load(file)[1].shape for corner, file in files.items()}
    done = {corner: shape[0] for corner, shape in shapes.items()}
    with progress_bar(config.progress and is_alone) as bar:
        task = bar.add_task("Mapping", total=height * width, completed=sum(map(math.prod, shapes.values())))
        for top, left, values, seen in strips(runner, row, window, config.overlap, config.stride, done):
            with atomic_write(folder / f"{top}-{left}.npz") as draft:
                np.savez_compressed(draft, values, seen)
            files[top, left] = folder / f"{top}-{left}.npz"
            bar.advance(task, seen.size)

    names, has_classes = model.class_names, model.task.name in ("classify", "segment")
    codes = class_values(names)
    profile: dict[str, Any] = {"count": len(names), "dtype": "float32", "nodata": np.nan}
    if has_classes:
        has_gaps = is_alone or not all(_load(file)[1].all() for file in files.values())
        nodata = next(value for value in (255, 65535, 2**32 - 1) if value > codes.max()) if has_gaps else None
        profile = {"count": 1, "dtype": np.min_scalar_type(nodata or codes.max()), "nodata": nodata}
    if info.is_raster:
        corner = (window.top, window.left) if is_crop else (0, 0)
        profile |= grids.georeference(row.files[0].source.path, row.files[0].options.grid, *corner)
    totals, pixels = np.zeros(len(names)), 0
    with atomic_write(path) as draft, grids.new_geotiff(draft, height=height, width=width, **profile) as (out, write):
        out.update_tags(TIFFTAG_SOFTWARE="chvit predict")
        if has_classes:
            out.update_tags(1, **{f"CLASS_{code}": name for code, name in zip(codes.tolist(), names, strict=True)})
        else:
            out.descriptions = names
        for top, left in sorted(files):
            values, seen = _load(files[top, left])
            if has_classes:
                ids = values.astype(np.int32)
                totals += np.bincount(ids[0][seen], minlength=len(names))
                values = codes.astype(profile["dtype"])[ids]
            else:
                totals += values[:, seen].sum(1, dtype=np.float64)
            pixels += int(seen.sum())
            values[:, ~seen] = profile["nodata"] or 0
            write(values, top, left)
    shutil.rmtree(folder)
    return (totals / max(1, pixels)).astype(np.float32)


def remove_sidecars(path: Path) -> None:
    """A GIS would show the overviews and statistics of the map that was there before."""
    for ending in ".ovr", ".aux.xml":
        path.with_name(path.name + ending).unlink(missing_ok=True)


def _load(file: Path) -> tuple[np.ndarray, np.ndarray]:
    with np.load(file) as content:
        return content["arr_0"], content["arr_1"]
