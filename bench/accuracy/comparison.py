"""The ViT and the ways to train a ChannelViT, at equal time, on real cells or on a satellite time series.

A short run of each model measures its epoch, and it then trains for as many as fit the time. Each finished run is kept
under --out, so the command carries on where it stopped.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness, small_sets
from lib.harness import Report, Row
from lib.small_sets import CELLS, DATES, SMALL

from chvit.errors import require


class Study(NamedTuple):
    """A column's score is the mean over its subsets of channels, of which None is all."""

    seconds: float
    options: dict[str, Any]
    variants: dict[str, dict[str, Any]]
    columns: dict[str, list[Any]]


NARROW = {"embed_dim": 32, "depth": 2, "num_heads": 2}
SIX_DATES = [sorted(map(str, np.random.default_rng(draw).permutation(DATES)[:6])) for draw in range(5)]
STUDIES = {
    "cells": Study(
        60,
        CELLS | {"model_args": SMALL},
        {
            "ViT": {"model": "vit_tiny"},
            "ViT, HCS": {"model": "hcs_vit_tiny"},
            "ChannelViT": {"model": "channelvit_tiny"},
            "ChannelViT, HCS": {},
            "the same, half the patches": {"keep_patches": 0.5},
            "the same, isolated": {"model_args": SMALL | {"attention": "isolated"}},
            "the same, axial": {"model_args": SMALL | {"attention": "axial"}},
            "the same, masked": {"reconstruct": 0.5, "model_args": SMALL | {"memory_tokens": 4, "gated_pool": True}},
        },
        {"all channels": [None], "without DNA": [small_sets.WITHOUT_DNA], "brightfield alone": [["brightfield"]]},
    ),
    "slovenia": Study(
        20,
        {"crop_size": 3, "img_size": 3, "patch_size": 3, "model_args": NARROW},
        {
            "ViT, HCS": {"model": "hcs_vit_tiny"},
            "ChannelViT, HCS": {},
            "the same, isolated": {"model_args": NARROW | {"attention": "isolated"}},
            "the same, patches of 1 px": {"patch_size": 1},
            "the same, half of those": {"patch_size": 1, "keep_patches": 0.5},
        },
        {"all 29 dates": [None], "6 dates": SIX_DATES},
    ),
}


def run(manifest: Path, study: Study, name: str, epochs: int, seed: int, scored: bool = True) -> dict[str, float]:
    options = {"model": "hcs_channelvit_tiny"} | study.options | study.variants[name]
    columns = study.columns if scored else {}
    subsets = {f"{key} {at}": subset for key, each in columns.items() for at, subset in enumerate(each)}
    found = small_sets.trained(manifest, "test", subsets, epochs=epochs, seed=seed, **options)
    scores = {
        key: statistics.mean(found.pop(f"{key} {at}") for at in range(len(each))) for key, each in columns.items()
    }
    return found | scores


def compare(report: Report, manifest: Path, study: Study, seeds: int) -> None:
    for seed in range(seeds):
        for name in study.variants:
            earlier = [row for row in report.rows if row["model"] == name]
            if any(row["seed"] == seed for row in earlier):
                continue
            pace = (earlier[-1] if earlier else run(manifest, study, name, 2, seed, False))["seconds_per_epoch"]
            epochs = max(2, round(study.seconds / pace))
            row = report.add({"model": name, "seed": seed, "epochs": epochs} | run(manifest, study, name, epochs, seed))
            print(f"{name}, seed {seed}: {row[next(iter(study.columns))]:.1%}", flush=True)


def column(rows: list[Row], name: str, key: str) -> list[float]:
    return [row[key] for row in rows if row["model"] == name]


def summary(rows: list[Row], study: Study) -> list[Row]:
    def spread(values: list[float]) -> str:
        return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"

    return [
        {"model": name}
        | {key: round(statistics.mean(column(rows, name, key))) for key in ("seconds", "epochs")}
        | {key: spread(column(rows, name, key)) for key in study.columns}
        for name in study.variants
    ]


def plot(rows: list[Row], study: Study, path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(study.columns), sharey=True)
    for axes, key in zip(panels, study.columns, strict=True):
        for place, name in enumerate(study.variants):
            scores = [100 * score for score in column(rows, name, key)]
            axes.barh(name, statistics.mean(scores), color=f"C{place}", alpha=0.6)
            axes.plot(scores, [place] * len(scores), "k.")
        axes.set(title=key, xlim=(0, 100), xlabel="test accuracy, % (a dot per seed)")
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("manifest", type=Path, nargs="?", help=f"{small_sets.HELP}; or the folder of ndvi.tif")
    parser.add_argument("--seconds", type=float, help="of each run; by default 60 for the cells, and 20 for the series")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.seeds < 2 or not (options.manifest or options.toy):
        parser.error("it needs a manifest, and --seeds of 2 or more")
    is_series = not options.toy and options.manifest.is_dir()
    name, study = ("comparison_slovenia", STUDIES["slovenia"]) if is_series else ("comparison", STUDIES["cells"])
    study = study._replace(seconds=0 if options.toy else options.seconds or study.seconds)
    report = Report(name, options.out, f"{study.seconds:g} s of training for {study.options} and {study.variants}.")
    if (saved := options.out / f"{name}.json").exists():
        earlier = json.loads(saved.read_text())
        if (earlier["note"], earlier["device"]) == (report.note, harness.machine()["device"]):
            report.rows = earlier["rows"]
    with tempfile.TemporaryDirectory() as folder:
        manifest = small_sets.slovenia(Path(folder), options.manifest) if is_series else options.manifest
        manifest = small_sets.toy_cells(Path(folder)) if options.toy else manifest
        compare(report, manifest, study, 2 if options.toy else options.seeds)
    plot(report.rows, study, options.out / f"{name}.png")
    print(f"{harness.markdown(summary(report.rows, study))}\n\nsaved in {options.out / name}.json and .png")


if __name__ == "__main__":
    main()
