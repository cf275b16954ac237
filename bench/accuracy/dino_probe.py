"""Do DINO's features beat those of random weights? Both get the same probe, on the demo's crops of Indian Pines.

DINO starts from the demo's untrained model, and sees the training crops without their labels. The probes are fitted on
those crops and scored on the test crops.
"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import h5py
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib.harness import Report, parser

import chvit
from chvit.analysis import probe
from chvit.cli.demo import experiment, scene
from chvit.data.tables.writers import write_csv
from chvit.training import pretrain

# Chosen on a part of the training regions. A crop is one patch, so two views differ in place and brightness, not size.
RECIPE: dict[str, Any] = {
    "channel_axis": "first",
    "img_size": scene.CROP,
    "drop_path": 0.0,
    "local_crops": 0,
    "min_area": 0.2,
    "intensity": 0,
    "blur": 0,
    "prototypes": 512,
    "head_width": 128,
    "bottleneck": 32,
    "teacher_temperature": 0.04,
    "teacher_momentum": 0.996,
    "epochs": 8,
    "batch_size": 48,
    "lr": 1e-3,
}


def write_manifest(folder: Path, every: int) -> Path:
    """Every `every`-th crop in one HDF5 file, and a table of their labels and splits."""
    parts = dict(zip(("train", "test"), scene.load(), strict=True))
    with h5py.File(folder / "crops.h5", "w") as file:
        file["crops"] = torch.cat([crops.images[::every] for crops in parts.values()]).numpy()
    rows = [(label, split) for split, crops in parts.items() for label in crops.labels[::every].tolist()]
    known = {label for label, split in rows if split == "train"}
    table = [("crops.h5", index, *row) for index, row in enumerate(rows) if row[0] in known]
    write_csv(folder / "crops.csv", [("path", "index", "label", "split"), *table])
    return folder / "crops.csv"


def main() -> None:
    options = parser(__doc__).parse_args()
    report = Report("dino_probe", options.out, f"Test accuracy. {scene.CREDIT}.")
    recipe = RECIPE | {"epochs": 1} if options.toy else RECIPE
    probing: dict[str, Any] = {"epochs": 2} if options.toy else {}
    with tempfile.TemporaryDirectory() as scratch:
        manifest = write_manifest(Path(scratch), 40 if options.toy else 1)
        for seed in range(1 if options.toy else 3):
            start, run = Path(scratch) / "start.safetensors", Path(scratch) / f"dino{seed}"
            torch.manual_seed(seed)
            experiment.build(None).save(start)
            pretrain(manifest, run, init=start, **recipe, seed=seed, cache_dir=Path(scratch) / "cache")
            # The run's model with the weights that it began with, so that nothing else differs.
            untrained = chvit.load(run)
            untrained.backbone = chvit.load(start)
            for weights, model in (("random", untrained), ("DINO", run)):
                scores = probe(model, manifest, Path(scratch) / f"probe-{weights}{seed}", seed=seed, **probing)["test"]
                report.add({"weights": weights, "seed": seed, **scores})
    for score in ("linear", "knn"):
        random, dino = (statistics.mean(row[score] for row in report.rows[start::2]) for start in (0, 1))
        report.target(f"{score}: DINO less random, mean over seeds", dino - random, 0.0)
    report.finish()
    report.plot("seed", ["linear", "knn"], "weights", bars=True)


if __name__ == "__main__":
    main()
