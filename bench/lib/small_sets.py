"""Small labelled sets as manifests, and a `chvit train` on one of them with its scores and its time."""

import logging
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lib import harness

from chvit.cli.demo import scene
from chvit.data.tables.writers import write_csv
from chvit.errors import require
from chvit.inference import evaluate
from chvit.training import train

SMALL = {"embed_dim": 64, "depth": 4, "num_heads": 2}
CELLS = {"crop_size": 40, "img_size": 40}
WITHOUT_DNA = ["brightfield", "darkfield"]
DATES = 29
HELP = "the cells' manifest, from configs/manifests/cell_cycle.py"


def strip(folder: Path, images: np.ndarray, labels: Any, splits: Any, names: Any = None) -> Path:
    """The manifest of images [N, C, S, S], which lie one below the other in one file."""
    folder.mkdir(parents=True, exist_ok=True)
    count, channels, side, _ = images.shape
    metadata = {"axes": "CYX", "Channel": {"Name": names or [str(i) for i in range(channels)]}}
    planes = images.transpose(1, 0, 2, 3).reshape(channels, -1, side)
    require("tifffile", "data").imwrite(
        folder / "all.ome.tif", planes, photometric="minisblack", ome=True, metadata=metadata
    )
    rows = [("all.ome.tif", side // 2, i * side + side // 2, labels[i], splits[i]) for i in range(count)]
    write_csv(folder / "manifest.csv", [("path", "x", "y", "label", "split"), *rows])
    return folder / "manifest.csv"


def pines(folder: Path) -> Path:
    """The demo's crops of 3 x 3 pixels in 12 bands. Held-out ones validate, if training has their class."""
    known, held = scene.load()
    has_class = torch.isin(held.labels, known.labels)
    images, labels = (
        np.concatenate([known.images, held.images[has_class]]),
        np.concatenate([known.labels, held.labels[has_class]]),
    )
    return strip(folder, images, labels, ["train"] * len(known.labels) + ["val"] * int(has_class.sum()))


def digits(folder: Path) -> Path:
    """scikit-learn's digits of 8 x 8 pixels. Every fifth validates."""
    data = require("sklearn.datasets", "examples").load_digits()
    splits = ["train" if i % 5 else "val" for i in range(len(data.target))]
    return strip(folder, data.images[:, None].astype(np.uint8), data.target, splits)


def slovenia(folder: Path, source: Path) -> Path:
    """Windows of 3 x 3 pixels on 29 dates, up to 500 a class, from `ndvi.tif` and `lulc.tif` in `source`.

    A third of the scene's blocks of 20 pixels test, and no window crosses the edge of a block.
    """
    imread, rng = require("tifffile", "data").imread, np.random.default_rng(0)
    cover, series = imread(source / "lulc.tif")[:100, :100], imread(source / "ndvi.tif").transpose(2, 0, 1)
    inner = np.isin(np.arange(100) % 20, range(1, 19))
    places = [rng.permutation(np.argwhere((cover == kind) & inner & inner[:, None]))[:500] for kind in (2, 3, 4, 8)]
    y, x = np.concatenate(places).T
    splits = np.where(rng.permutation(25)[y // 20 * 5 + x // 20] < 8, "test", "train")
    windows = np.stack(
        [series[:, row - 1 : row + 2, column - 1 : column + 2] for row, column in zip(y, x, strict=True)]
    )
    return strip(folder, windows, cover[y, x], splits)


def toy_cells(folder: Path) -> Path:
    """Noise in the layout of the cells, for a rehearsal."""
    images = np.random.default_rng(0).integers(0, 1000, (24, 3, 40, 40), np.uint16)
    splits = ["train"] * 16 + ["val", "test"] * 4
    return strip(folder, images, ["G1", "G1", "S", "S"] * 6, splits, ["brightfield", "DNA", "darkfield"])


def clock() -> float:
    """On a CPU the process's own time, which other work on the machine changes little."""
    return time.perf_counter() if harness.ON_GPU else time.process_time()


class EpochEnds(list[float]):
    def on_train_epoch_end(self, objective: Any, metrics: Any) -> None:
        self.append(clock())


@contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@_quiet()
def trained(manifest: Path, split: str, subsets: dict[str, Any], **options: Any) -> dict[str, float]:
    """The last model's accuracy on `split` for each of the named `subsets` of channels, and the run's seconds."""
    ends, started = EpochEnds(), clock()
    with tempfile.TemporaryDirectory() as run:
        model = train(manifest, run, progress=False, workers=0, callbacks=[ends], **options)
    times = {"seconds": clock() - started, "seconds_per_epoch": (ends[-1] - ends[0]) / max(1, len(ends) - 1)}
    return times | {
        name: evaluate(model, manifest, split=split, channels=channels, progress=False, compile=False)["accuracy"]
        for name, channels in subsets.items()
    }
