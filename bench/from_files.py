"""`chvit train` on files of `jump16`'s size: 30 steps, compiled and captured, whose losses must be those of eager."""

import contextlib
import csv
import json
import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
import numpy as np
from harness import DEVICE, ON_GPU, Report, Row
from ladder import DROP_PATH, verify
from workloads import WORKLOADS, Workload

from chvit import training
from chvit.data.tables.writers import write_csv
from chvit.errors import require

_MOST_BATCHES = 8  # on disk; a longer epoch draws each file several times
_LOSS_TOLERANCE = 0.02 if ON_GPU else 1e-3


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


def train(
    manifest: Path, w: Workload, steps: int, epochs: int, compiled: bool, captured: bool, balanced: bool = True
) -> list[dict[str, float]]:
    """Run the command's function, with its default augmentation, and verify how its step ran. Returns each epoch's
    metrics."""
    run = manifest.with_name("run")
    # A GPU's defaults are what is under test, so an option is given only where it differs from them.
    switches: Row = {name: on for name, on in (("compile", compiled), ("cuda_graph", captured)) if on != ON_GPU}
    training.train(
        manifest, run, overwrite=True, model="hcs_channelvit_small", patch_size=w.patch, img_size=w.side,
        model_args={"embed_dim": w.dim, "depth": w.depth, "num_heads": w.heads}, drop_path=DROP_PATH, lr=2e-5,
        hcs="balanced" if balanced else "none", batch_size=w.batch, epochs=epochs, repeats=steps // _batches(steps),
        val_fraction=0, cache_dir=str(manifest.with_name("cache")), accelerator=DEVICE.type, **switches,
    )  # fmt: skip
    verify(json.loads((run / "run.json").read_text())["step"], compiled=compiled, captured=captured)
    with (run / "metrics.csv").open(newline="") as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def check_losses(compiled: list[float], eager: list[float]) -> None:
    if not eager[0] - eager[-1] > 2 * _LOSS_TOLERANCE:
        raise ArithmeticError(f"eager's losses are {eager}: too flat to tell from those of a step that learns nothing")
    if not all(math.isclose(*pair, abs_tol=_LOSS_TOLERANCE) for pair in zip(compiled, eager, strict=True)):
        raise ArithmeticError(f"the compiled step's losses are {compiled}, and eager's are {eager}")


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.choose_compiler(options.toy)
    logging.basicConfig(format="%(message)s")
    logging.getLogger("chvit").setLevel(logging.INFO)  # for the line that names the backends
    workload = WORKLOADS["jump16"].sized(options.toy or not ON_GPU)
    note = "Three epochs of ten steps." + ("" if ON_GPU else " No GPU: a toy model, compiled and not captured.")
    report, losses = Report("from_files", options.out, note), []
    with files(workload, 10) as manifest:
        for name, fast in ("compiled", True), ("eager", False):
            epochs = train(manifest, workload, 10, 3, compiled=fast, captured=fast and ON_GPU)
            losses.append([epoch["train_loss"] for epoch in epochs])
            report.add({"step": name} | {f"loss {index}": loss for index, loss in enumerate(losses[-1], 1)})
    report.finish()
    check_losses(*losses)


if __name__ == "__main__":
    main()
