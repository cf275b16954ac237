"""Validation scores of the default recipe on three small sets, and with each of its parts undone."""

import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness, small_sets

from chvit.data.tables.manifest import Manifest
from chvit.runs.schedules import default_batch_size, default_learning_rate
from chvit.training.recipe import PAPER_STD

SETS = ["digits", "pines", "cells"]
PINES = {"crop_size": 3, "img_size": 3, "patch_size": 3, "epochs": 10}
DIGITS = {"crop_size": 8, "img_size": 8, "patch_size": 4, "flips": "none", "rotations": "none", "epochs": 30}


def recipes(rows: int) -> dict[str, dict[str, Any]]:
    batch_size = default_batch_size(rows)
    parts: dict[str, dict[str, Any]] = {
        "scaling and gain": {"min_area": 0.7, "intensity": 0.1},
        "the paper's rate": {"batch_size": batch_size, "lr": default_learning_rate(batch_size)},
        "the paper's deviations": {"embedding_std": PAPER_STD, "weight_std": PAPER_STD},
    }
    return {"default": {}, **parts, "all three": {name: value for own in parts.values() for name, value in own.items()}}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("manifest", type=Path, nargs="?", help=small_sets.HELP)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    options = parser.parse_args()
    if not (options.manifest or options.toy):
        parser.error("it needs a manifest")
    report = harness.Report("recipe", options.out, f"Validation accuracy of {small_sets.SMALL}, one seed.")
    with tempfile.TemporaryDirectory() as name:
        folder, sets = Path(name), dict[str, tuple[Path, dict[str, Any]]]()
        if options.toy:
            sets["noise"] = small_sets.toy_cells(folder), small_sets.CELLS | {"epochs": 1}
        else:
            sets["digits"] = small_sets.digits(folder / "digits"), DIGITS
            sets["pines"] = small_sets.pines(folder / "pines"), PINES
            sets["cells"] = options.manifest, small_sets.CELLS | {"epochs": 30}
            sets = {data: sets[data] for data in options.sets}
        for data, (manifest, sizes) in sets.items():
            for recipe, changes in recipes(sum(row.split == "train" for row in Manifest(manifest))).items():
                scores = small_sets.trained(
                    manifest, "val", {"accuracy": None}, model_args=small_sets.SMALL, **sizes | changes
                )
                report.add(
                    {"set": data, "recipe": recipe, "accuracy": scores["accuracy"], "seconds": scores["seconds"]}
                )
    report.finish()


if __name__ == "__main__":
    main()
