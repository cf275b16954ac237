"""ViT, ChannelViT, channel sampling, masked training and axial attention on real cells, at equal time.

A short run of each model measures its epoch, and it then trains for as many as fit the time. Each finished run is kept
under --out, so the command carries on where it stopped.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness, small_sets
from lib.harness import Report, Row
from lib.small_sets import CELLS, SMALL

from chvit.errors import require

SUBSETS = {"all channels": None, "without DNA": small_sets.WITHOUT_DNA, "brightfield alone": ["brightfield"]}
VARIANTS: dict[str, dict[str, Any]] = {
    "ViT": {"model": "vit_tiny"},
    "ViT, HCS": {"model": "hcs_vit_tiny"},
    "ChannelViT": {"model": "channelvit_tiny"},
    "ChannelViT, HCS": {},
    "ChannelViT, HCS, masked": {"reconstruct": 0.5, "model_args": SMALL | {"memory_tokens": 4, "gated_pool": True}},
    "ChannelViT, HCS, axial": {"model_args": SMALL | {"attention": "axial"}},
}


def run(manifest: Path, name: str, epochs: int, seed: int, subsets: dict[str, Any]) -> dict[str, float]:
    options = CELLS | {"model": "hcs_channelvit_tiny", "model_args": SMALL} | VARIANTS[name]
    return small_sets.trained(manifest, "test", subsets, epochs=epochs, seed=seed, **options)


def compare(report: Report, manifest: Path, seconds: float, seeds: int) -> None:
    for seed in range(seeds):
        for name in VARIANTS:
            earlier = [row for row in report.rows if row["model"] == name]
            if any(row["seed"] == seed for row in earlier):
                continue
            pace = (earlier[-1] if earlier else run(manifest, name, 2, seed, {}))["seconds_per_epoch"]
            epochs = max(2, round(seconds / pace))
            row = report.add(
                {"model": name, "seed": seed, "epochs": epochs} | run(manifest, name, epochs, seed, SUBSETS)
            )
            print(f"{name}, seed {seed}: {row['all channels']:.1%} with all channels", flush=True)


def column(rows: list[Row], name: str, key: str) -> list[float]:
    return [row[key] for row in rows if row["model"] == name]


def summary(rows: list[Row]) -> list[Row]:
    def spread(values: list[float]) -> str:
        return f"{100 * statistics.mean(values):.1f} ± {100 * statistics.stdev(values):.1f}"

    return [
        {"model": name}
        | {key: round(statistics.mean(column(rows, name, key))) for key in ("seconds", "epochs")}
        | {key: spread(column(rows, name, key)) for key in SUBSETS}
        for name in VARIANTS
    ]


def plot(rows: list[Row], path: Path) -> None:
    figure = require("matplotlib.figure", "plot").Figure(figsize=(11, 3), layout="constrained")
    panels = figure.subplots(1, len(SUBSETS), sharey=True)
    for axes, key in zip(panels, SUBSETS, strict=True):
        for place, name in enumerate(VARIANTS):
            scores = [100 * score for score in column(rows, name, key)]
            axes.barh(name, statistics.mean(scores), color=f"C{place}", alpha=0.6)
            axes.plot(scores, [place] * len(scores), "k.")
        axes.set(title=key, xlim=(0, 100), xlabel="test accuracy, % (a dot per seed)")
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("manifest", type=Path, nargs="?", help=small_sets.HELP)
    parser.add_argument("--seconds", type=float, default=100, help="of each run")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    if options.seeds < 2 or not (options.manifest or options.toy):
        parser.error("it needs a manifest, and --seeds of 2 or more")
    seconds, seeds = (0, 2) if options.toy else (options.seconds, options.seeds)
    report = Report("comparison", options.out, f"{seconds:g} s of training for each of {SMALL} and {VARIANTS}.")
    if (saved := options.out / "comparison.json").exists():
        earlier = json.loads(saved.read_text())
        if (earlier["note"], earlier["device"]) == (report.note, harness.machine()["device"]):
            report.rows = earlier["rows"]
    with tempfile.TemporaryDirectory() as folder:
        compare(report, small_sets.toy_cells(Path(folder)) if options.toy else options.manifest, seconds, seeds)
    plot(report.rows, options.out / "comparison.png")
    print(f"{harness.markdown(summary(report.rows))}\n\nsaved in {options.out / 'comparison'}.json and .png")


if __name__ == "__main__":
    main()
