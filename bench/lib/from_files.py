"""The ladder's row for `chvit train` itself: the command line on TIFF files, whose losses must be those of eager."""

import contextlib
import csv
import json
import math
import runpy
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from lib.harness import NULL_GPU, ON_GPU, Row, Timing
from lib.ladder import DROP_PATH, Bench, Setup
from lib.workloads import Workload

from chvit.data.tables.writers import write_csv
from chvit.errors import require

_MOST_BATCHES = 8  # on disk; a longer epoch draws each file several times
_LOSS_TOLERANCE = 0.02 if ON_GPU else 1e-3
_SUM_OF_RATES = 6e-4  # A run of any length learns about as much, and is still learning at its end.


def _batches(steps: int) -> int:
    return max(count for count in range(1, _MOST_BATCHES + 1) if steps % count == 0)


@contextlib.contextmanager
def files(w: Workload, steps: int) -> Iterator[Path]:
    """The manifest of 16-bit TIFFs for epochs of `steps` steps. Two classes differ in brightness."""
    tifffile, rng = require("tifffile", "data"), np.random.default_rng(0)
    names, rows = "|".join(f"c{channel}" for channel in range(w.channels)), [["path", "channels", "label"]]
    with tempfile.TemporaryDirectory() as folder:
        for row in range(w.batch * _batches(steps)):
            pixels = rng.integers(400, 800, (w.channels, w.side, w.side), np.uint16) + 100 * (row % 2)
            tifffile.imwrite(Path(folder, f"{row}.tif"), pixels, imagej=True, metadata={"axes": "CYX"})
            rows.append([f"{row}.tif", names, "ab"[row % 2]])
        write_csv(Path(folder, "manifest.csv"), rows)
        yield Path(folder, "manifest.csv")


def train(manifest: Path, w: Workload, setup: Setup, steps: int, epochs: int) -> list[dict[str, float]]:
    """Run the command, with its default augmentation, and verify how its step ran. Returns each epoch's metrics."""
    run = manifest.with_name("run")
    flags = {
        "out": run, "cache-dir": manifest.with_name("cache"), "patch-size": w.patch, "img-size": w.side,
        "drop-path": DROP_PATH, "batch-size": w.batch, "epochs": epochs, "repeats": steps // _batches(steps),
        "lr": _SUM_OF_RATES / (steps * epochs), "min-lr": 0, "val-fraction": 0,
    }  # fmt: skip
    words = ["chvit", "train", str(manifest), "--overwrite", *(f"--{flag}={value}" for flag, value in flags.items())]
    words += [f"--model-args={size}" for size in (f"embed_dim={w.dim}", f"depth={w.depth}", f"num_heads={w.heads}")]
    # The defaults are what is under test, so these are given only where the row differs from them.
    words += [] if setup.hcs else ["--hcs=none"]
    for flag, on in ("compile", setup.compiled), ("cuda-graph", setup.captured):
        words += [] if on == ON_GPU else [f"--{flag}" if on else f"--no-{flag}"]
    _run_here(words)
    step = json.loads((run / "run.json").read_text())["step"]
    setup.verify(step["compiled"], step["captured"])
    with (run / "metrics.csv").open(newline="") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def _run_here(words: list[str]) -> None:
    """As `python -m` runs it, but in this process, which waits for its turn when the command has compiled."""
    print(shlex.join(words), file=sys.stderr)
    try:
        with mock.patch.object(sys, "argv", words):
            runpy.run_module(words[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise RuntimeError(f"{' '.join(words[:2])} ended with status {end.code}") from None


def check_losses(compiled: list[float], eager: list[float]) -> None:
    if not eager[0] - eager[-1] > 2 * _LOSS_TOLERANCE:
        raise ArithmeticError(f"eager's losses are {eager}: too flat to tell from those of a step that learns nothing")
    if not all(math.isclose(*pair, abs_tol=_LOSS_TOLERANCE) for pair in zip(compiled, eager, strict=True)):
        raise ArithmeticError(f"the compiled step's losses are {compiled}, and eager's are {eager}")


def measure(w: Workload, setup: Setup, toy: bool) -> Row:
    """The command on the work of rung 5. The first epoch, which compiles, does not count."""
    if not setup.hcs:
        w = replace(w, channels=len(Bench(w).draws[0]))
    # Long epochs on a GPU, so that the batches read ahead during a checkpoint are a small share of one.
    steps, epochs = (4, 3) if toy or NULL_GPU else (200, 3) if ON_GPU else (8, 4)
    with files(w, steps) as manifest:
        history = train(manifest, w, setup, steps, epochs)
        if setup.compiled:
            eager = train(manifest, w, replace(setup, compiled=False, trainer=False), steps, epochs)
            if not NULL_GPU:
                check_losses(*([epoch["train_loss"] for epoch in run] for run in (history, eager)))
    timing = Timing.of([1e3 * w.batch / epoch["images_per_second"] for epoch in history[1:]])
    return timing.per_batch(w.batch) | {"data wait": statistics.mean(epoch["data_wait"] for epoch in history[1:])}
