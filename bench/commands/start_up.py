"""CPU time and memory from the call of `train` to its first step, on a screen of 1,000 plates: a start, and a resume.

Each field has five stains and 200 cells. The table holds another computer's paths, so `--image-root` finds the files.
They are links to a few tiny TIFFs: this times the table and the index, not the decoding of real fields.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness

from chvit.training import train

STAINS, CELLS_PER_FIELD, SIDE = ("AGP", "DNA", "ER", "Mito", "RNA"), 200, 16


class FirstStepError(Exception):
    """Ends a run once a step has been taken and saved."""

    def on_train_batch_end(self, objective: Any, progress: Any) -> None:
        if self.args:
            raise self
        self.args = (time.process_time(),)


def write_screen(folder: Path, cells: int, plates: int) -> Path:
    rng, fields = np.random.default_rng(0), max(plates, cells // CELLS_PER_FIELD)
    centres = [f"{x:.4f},{y:.4f}" for x, y in rng.uniform(0, SIDE - 1, (cells // fields, 2))]
    with (folder / "cells.csv").open("w") as table:
        table.write(",".join(f"FileName_{stain}" for stain in STAINS) + ",label,x,y\n")
        for plate in range(plates):
            (images := folder / f"root/P{plate:04d}/Images").mkdir(parents=True)
            tifffile.imwrite(source := folder / f"{plate}.tif", rng.integers(0, 4000, (SIDE, SIDE), np.uint16))
            for field in range(fields // plates):
                names = [f"f{field}_{stain}.tif" for stain in STAINS]
                for name in names:
                    os.link(source, images / name)
                start = "".join(f"/elsewhere/P{plate:04d}/Images/{name}," for name in names)
                table.writelines(f"{start}compound{(plate + field) % 100},{centre}\n" for centre in centres)
    return folder / "cells.csv"


def first_step(manifest: Path) -> tuple[float, float]:
    """Seconds of processor time, and the process's peak of resident GB."""
    import lightning.fabric  # noqa: F401  (so that importing it is not timed)

    folder, started, stop = manifest.parent, time.process_time(), FirstStepError()
    places = {"image_root": folder / "root", "cache_dir": folder / "cache"}
    model = {"model_args": {"embed_dim": 16, "depth": 1, "num_heads": 1}, "img_size": 8, "accelerator": "cpu"}
    try:
        train(manifest, folder / "run", resume=True, checkpoint_seconds=0, callbacks=[stop], **places, **model)  # type: ignore
    except FirstStepError:
        return stop.args[0] - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    raise RuntimeError("the run ended before its second step")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--cells", type=float, nargs="+", default=[1e5, 1e6, 1e7])
    options = parser.parse_args()
    report = harness.Report("start_up", options.out)
    for cells in [400] if options.toy else map(int, options.cells):
        with tempfile.TemporaryDirectory() as folder:
            manifest, row = write_screen(Path(folder), cells, 4 if options.toy else 1000), {"cells": float(cells)}
            for name in "start", "resume":
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    row[f"{name}_s"], row[f"{name}_gb"] = fresh.submit(first_step, manifest).result()
        print(", ".join(f"{name} {value:,.2f}" for name, value in row.items()), flush=True)
        report.rows.append(row)
        report.save()


if __name__ == "__main__":
    main()
