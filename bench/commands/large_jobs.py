"""`embed` from files beside the bare model, and the peak memory of a million cells and of a scene of 20,000 px.

Times are processor time, with that of the threads that read. The memory jobs have models of one block, since a deeper
one holds no more activations and only takes longer.
"""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import tifffile
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.harness import Report
from lib.small_sets import clock

import chvit
from chvit.devices import autocast
from chvit.inference import embed, predict
from chvit.trained.model import TrainedModel

STAINS, FIELD = ["AGP", "DNA", "ER", "Mito", "RNA"], 1080
BANDS = {"B02": 10, "B03": 10, "B05": 20, "B01": 60}


def untrained(backbone: Any, names: list[str], **head: Any) -> TrainedModel:
    pixels = {"mean": [500.0] * len(names), "std": [200.0] * len(names)}
    return TrainedModel(
        backbone,
        names,
        pixels,
        {"img_size": backbone.img_size, "fit": "crop"},
        reading={},
        **head,
    )


def write_screen(folder: Path, fields: int, across: int) -> Path:
    """Each field has compressed 16-bit stains and a label image of `across` squared cells. All link to the first."""
    rng, labels, step = np.random.default_rng(0), np.zeros((FIELD, FIELD), np.uint16), FIELD // across
    for cell in range(across**2):
        top, left = (step * place + step // 4 for place in divmod(cell, across))
        labels[top : top + step // 2, left : left + step // 2] = cell + 1
    for name in [*STAINS, "objects"]:
        pixels = labels if name == "objects" else rng.poisson(500, labels.shape).astype(np.uint16)
        tifffile.imwrite(folder / f"0_{name}.tif", pixels, compression="lzw")
        for field in range(1, fields):
            os.link(folder / f"0_{name}.tif", folder / f"{field}_{name}.tif")
    lines = [",".join(f"{field}_{name}.tif" for name in [*STAINS, "objects"]) for field in range(fields)]
    (folder / "fields.csv").write_text("\n".join([",".join([*(f"FileName_{s}" for s in STAINS), "objects"]), *lines]))
    return folder / "fields.csv"


def write_scene(folder: Path, side: int) -> Path:
    rng = np.random.default_rng(0)
    for band, metres in BANDS.items():
        size = side * 10 // metres
        place = {"crs": "EPSG:32633", "transform": rasterio.Affine(metres, 0, 300_000, 0, -metres, 5_000_000)}
        lines = rng.integers(1, 1000, (1, 256, size), np.uint16)
        with rasterio.open(
            folder / f"{band}.tif", "w", "GTiff", size, size, 1, dtype="uint16", nodata=0, tiled=True, **place
        ) as file:
            for top in range(0, size, 256):
                file.write(lines[:, : size - top], window=((top, min(size, top + 256)), (0, size)))
    (folder / "scene.csv").write_text(
        f"{','.join(f'FileName_{b}' for b in BANDS)}\n{','.join(f'{b}.tif' for b in BANDS)}"
    )
    return folder / "scene.csv"


def rate(report: Report, folder: Path, toy: bool) -> None:
    """The two take turns. The bare model gets one batch that is ready in memory, again and again."""
    fields, across = (1, 2) if toy else (2, 8)
    manifest, cells = write_screen(folder, fields, across), fields * across**2
    backbone = chvit.channelvit_small(16, len(STAINS), img_size=96, **{"depth": 1} if toy else {})
    model, x = (
        untrained(backbone, STAINS).to(harness.DEVICE).eval(),
        torch.randn(across**2, 5, 96, 96).to(harness.DEVICE),
    )

    def bare() -> None:
        with torch.no_grad(), autocast("auto", harness.DEVICE):
            for _ in range(fields):
                backbone(x).cpu()

    def from_files() -> None:
        embed(model, manifest, folder / "out.parquet", compile=False, progress=False)

    seconds: dict[Callable[[], None], list[float]] = {bare: [], from_files: []}
    for run in [*seconds] * 3:
        started = clock()
        run()
        seconds[run].append(clock() - started)
    rates = [cells / statistics.median(own) for own in seconds.values()]
    for name, own in zip(("bare model", "embed from files"), rates, strict=True):
        report.add({"job": f"ChannelViT-S/16, 5 x 96 x 96: {name}", "cells_per_second": own})
    report.target("embed's share of the bare model's rate", rates[1] / rates[0], 0.9)


def _timed(command: Callable[..., int], *arguments: Path, **options: Any) -> tuple[int, float, float]:
    count = command(*arguments, accelerator="cpu", progress=False, **options)
    return count, time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def peak(report: Report, job: str, command: Any, model: TrainedModel, manifest: Path, out: str, **options: Any) -> None:
    """The resident memory of a fresh process."""
    model.save(file := manifest.with_name("model.safetensors"))
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as fresh:
        rows, seconds, gb = fresh.submit(_timed, command, file, manifest, manifest.with_name(out), **options).result()
    report.add({"job": job, "rows": rows, "seconds": seconds, "peak_gb": gb})
    report.target(f"GB of {job}", gb, 2, at_most=True)


def cells(report: Report, folder: Path, toy: bool) -> None:
    fields, across = (2, 2) if toy else (2500, 20)
    model = untrained(chvit.channelvit_small(32, len(STAINS), img_size=32, depth=1), STAINS)
    peak(report, f"{fields * across**2:,} cells", embed, model, write_screen(folder, fields, across), "out.parquet")


def scene(report: Report, folder: Path, toy: bool) -> None:
    side, sizes = 300 if toy else 20_000, {"embed_dim": 32, "depth": 1, "num_heads": 1}
    manifest, classes = write_scene(folder, side), [str(i) for i in range(8)]
    for kind, size, masks in ("classifier", 32, None), ("segmenter", 128, {"values": list(range(8))}):
        backbone = chvit.channelvit_tiny(16, len(BANDS), img_size=size, **sizes)
        model = untrained(backbone, list(BANDS), class_names=classes, masks=masks)
        peak(report, f"a {kind}'s map of {side:,} px", predict, model, manifest, "map.tif")


def main() -> None:
    parts = {"rate": rate, "cells": cells, "scene": scene}
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        report = Report(f"large_jobs_{name}", options.out)
        with tempfile.TemporaryDirectory() as folder:
            parts[name](report, Path(folder), options.toy)
        report.finish()


if __name__ == "__main__":
    main()
