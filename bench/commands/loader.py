"""Images per second from one core: chvit's loader beside a plain tifffile Dataset, on the same files.

The images are 8 channels of 224 x 224 in 16 bits, as in the jump16 workload. The files and the cache are both in
the page cache, so this times the host's work and not the disk. A row times what one loader worker does, up to a
batch that is ready to be sent on. The "received" rows run that worker as a process, on a second core, and time the
trainer's side: the batch on the device, and then converted and augmented there.
"""

import csv
import importlib.util
import itertools
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness

from chvit.data.augment import Augmentation
from chvit.data.cache import PixelCache
from chvit.data.channels import matcher_for
from chvit.data.config import ReadConfig
from chvit.data.dataset import ImageSet
from chvit.data.loader import SharedRing, TrainingBatches, load, make_batch
from chvit.data.pipeline import Pipeline
from chvit.data.tables.manifest import Manifest
from chvit.trained.inputs import Framing, PixelStatistics
from chvit.training import measuring

CHANNELS = 8
# name: compression, a file per channel, cells per field
LAYOUTS = {
    "a file per channel, LZW": ("lzw", True, 1),
    "a file per channel, uncompressed": (None, True, 1),
    "one file per image, uncompressed": (None, False, 1),
    "cells of 1080 px fields, LZW": ("lzw", True, 64),
}


class PlainDataset(Dataset[Tensor]):
    """What one writes first: read the files, crop, convert, normalise. It does not even augment."""

    def __init__(self, manifest: Manifest, size: int, statistics: PixelStatistics) -> None:
        self.rows, self.size = list(manifest), size
        self.mean, self.std = statistics.table().T[:2, :, None, None]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        row = self.rows[index]
        planes = [tifffile.imread(file.source.path, maxworkers=1) for file in row.files]
        pixels = planes[0] if len(planes) == 1 else np.stack(planes)
        if row.centre is not None:
            left, top = (int(at) - self.size // 2 for at in row.centre)
            pixels = pixels[:, top : top + self.size, left : left + self.size]
        return (torch.from_numpy(pixels.astype(np.float32)) - self.mean) / self.std


def write_set(folder: Path, layout: str, count: int, size: int) -> Path:
    compression, per_channel, cells = LAYOUTS[layout]
    rng, side, rows = np.random.default_rng(0), size if cells == 1 else size * 1080 // 224, []
    for field in range(max(1, count // cells)):
        pixels = rng.integers(400, 464, (CHANNELS, side, side), np.uint16)
        pixels += (1000 * np.sin(np.arange(side) / 9 + field) ** 8).astype(np.uint16)
        files: dict[str, Any] = {}
        if per_channel:
            for channel, plane in enumerate(pixels):
                files[f"FileName_c{channel}"] = f"{field}_{channel}.tif"
                tifffile.imwrite(folder / f"{field}_{channel}.tif", plane, compression=compression)
        else:
            files["path"] = f"{field}.tif"
            tifffile.imwrite(folder / f"{field}.tif", pixels, imagej=True, metadata={"axes": "CYX"})
        centres = rng.integers(size // 2, side - size // 2, (cells, 2)).tolist() if cells > 1 else []
        rows += [files | {"x": x, "y": y} for x, y in centres] or [files]
    with (folder / "manifest.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return folder / "manifest.csv"


def time_layout(report: harness.Report, layout: str, folder: Path, toy: bool) -> None:
    count, size, batch_size, seconds = (16, 32, 8, 0.01) if toy else (128, 224, 64, 0.7)
    manifest, framing = Manifest(write_set(folder, layout, count, size), ReadConfig(workers=0)), Framing(size)
    start = time.perf_counter()
    images = ImageSet(manifest, PixelCache(folder / "cache"), matcher_for(manifest))
    build = time.perf_counter() - start
    statistics = measuring.of_training(images, framing, None)
    pipeline, rows = Pipeline(statistics.table(), size, augment=Augmentation()), np.arange(len(images))
    plain = PlainDataset(manifest, size, statistics)
    harness.check_close(
        pipeline.images(make_batch(images, rows[:1], framing).to(harness.DEVICE))[0].cpu(), plain[0], 1e-5
    )

    plain_size = 2 if LAYOUTS[layout][2] > 1 else 16  # small batches suit it best: they stay in the processor's cache
    plain_batches = itertools.chain.from_iterable(itertools.repeat(DataLoader(plain, plain_size, shuffle=True)))
    steps = itertools.count()
    every, sampled = (
        TrainingBatches(images, rows, framing, batch_size, hcs, allocate=SharedRing()) for hcs in (None, "balanced")
    )

    received = load(sampled, range(10**6), 1, harness.DEVICE)

    def through_the_device() -> None:
        pipeline(pipeline.prepare(next(received), training=True))

    loaders: dict[str, tuple[Callable[[], Any], int]] = {
        "tifffile Dataset": (lambda: next(plain_batches), plain_size),
        "chvit, all channels": (lambda: every[next(steps)], batch_size),
        "chvit, HCS": (lambda: sampled[next(steps)], batch_size),
    }
    if not report.rows:
        loaders["chvit, HCS, received from one worker"] = (lambda: next(received), batch_size)
        loaders[f"chvit, HCS, received and augmented on {harness.DEVICE.type}"] = (through_the_device, batch_size)
    rates: dict[str, float] = {}
    for name, (run, images_per_call) in loaders.items():
        timing = harness.measure(run, seconds, warmup=1 if run is through_the_device else 8)
        rates[name] = 1e3 * images_per_call / timing.ms
        row = {"files": layout, "loader": name, "images/s": rates[name], "spread": timing.spread}
        row["x Dataset"] = rates[name] / rates["tifffile Dataset"]
        report.add(row | ({"cache build s": build} if name == "chvit, all channels" else {}))
    received.close()
    report.target(f"{layout}: x Dataset, all channels", rates["chvit, all channels"] / rates["tifffile Dataset"], 5)
    report.target(f"{layout}: images/s, all channels", rates["chvit, all channels"], 2000)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    torch.set_num_threads(1)
    report = harness.Report("loader", options.out, "One core; files and cache in the page cache.")
    for layout, (compression, _, _) in LAYOUTS.items():
        if compression and not importlib.util.find_spec("imagecodecs"):
            report.skip(layout, "it needs imagecodecs")
            continue
        with tempfile.TemporaryDirectory() as folder:
            time_layout(report, layout, Path(folder), options.toy)
    report.finish()


if __name__ == "__main__":
    main()
