"""The demo from start to end: two runs, their table and plot, and the check of the kernels."""

import json
import statistics
import time
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console
from rich.progress import Progress, TimeElapsedColumn
from rich.table import Table

from chvit.cli.demo import experiment, parity, scene
from chvit.errors import require
from chvit.files import atomic_write
from chvit.runs.report import picture
from chvit_kernels import use_backend
from chvit_kernels.runtime import triton_declines

_RUNS = {"hcs": ("with HCS", "batch"), "no_hcs": ("without HCS", None)}


def demo_command(
    out: Annotated[Path, typer.Option(help="Folder for the results, the plot and the models.")] = Path("chvit-demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seed of the weights, batches and draws.")] = 0,
    steps: Annotated[
        int, typer.Option(min=1, help="Steps without HCS. With it, as many as see the same tokens.")
    ] = experiment.STEPS,
) -> None:
    """Train a small ChannelViT with and without channel sampling on a real scene, and compare the two."""
    console, started = Console(highlight=False, soft_wrap=True, markup=False), time.perf_counter()
    require("matplotlib", "demo")  # Now, not after the training.
    train, test = scene.load()
    out.mkdir(parents=True, exist_ok=True)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backend = "triton" if device.type == "cuda" and triton_declines(device, torch.float32) is None else "torch"
    console.print(scene.CREDIT)
    console.print(
        f"{len(train.labels):,} training and {len(test.labels):,} test crops of {scene.CHANNELS} channels, "
        f"{scene.CLASSES} classes. Training on {device.type}, on the {backend} backend, with seed {seed}."
    )
    console.print(
        f"Both runs see as many tokens: {experiment.steps_for('batch', steps):,} steps with HCS, {steps:,} without."
    )

    results: dict[str, Any] = {}
    with Progress(*Progress.get_default_columns(), TimeElapsedColumn(), console=console) as bar, use_backend(backend):
        for key, (title, hcs) in _RUNS.items():
            torch.manual_seed(seed)
            model = experiment.build(hcs).to(device)
            total = experiment.steps_for(hcs, steps)
            experiment.train(model, train, total, seed, partial(bar.advance, bar.add_task(title, total=total)))
            results[key] = experiment.accuracy_by_channels(model, test)
            model.save(out / f"{key}.safetensors")
    results["majority"] = test.labels.bincount().max().item() / len(test.labels)
    with atomic_write(out / "results.json") as draft:
        draft.write_text(json.dumps(results, indent=1) + "\n")
    _plot(results, out / "accuracy.png")
    _show(results, console)

    checkpoint = out / "hcs.safetensors"
    gaps = parity.compare(checkpoint, device) if device.type == "cuda" else parity.compare_interpreted(checkpoint)
    if "skipped" in gaps:
        console.print(f"The Triton kernels were not checked: {gaps['skipped']}")
    else:
        where = "on the GPU" if device.type == "cuda" else "under the interpreter"
        console.print(
            f"Triton kernels {where} against the torch backend, on test crops with {gaps['channels']} channels: "
            f"features differ by {gaps['features']:.1e} and gradients by {gaps['gradients']:.1e} (relative)."
        )
    console.print(f"Done in {time.perf_counter() - started:.0f} s. Results, plot and both models are in {out}")


def _show(results: dict[str, Any], console: Console) -> None:
    gain = {kept: 100 * (accuracy - results["no_hcs"][kept]) for kept, accuracy in results["hcs"].items()}
    table = Table(title="Test accuracy, %")
    for heading in "channels kept", "with HCS", "without HCS", "gain":
        table.add_column(heading, justify="right")
    for kept in gain:
        table.add_row(
            kept, f"{100 * results['hcs'][kept]:.1f}", f"{100 * results['no_hcs'][kept]:.1f}", f"{gain[kept]:+.1f}"
        )
    console.print(table)
    third = scene.CHANNELS // 3
    few = statistics.mean(gain[str(kept)] for kept in range(1, third + 1))
    console.print(
        f"HCS gains {few:+.1f} points on average with 1 to {third} channels, and {gain[str(scene.CHANNELS)]:+.1f} "
        f"with all {scene.CHANNELS}. The commonest class is {results['majority']:.1%} of the test crops."
    )


def _plot(results: dict[str, Any], path: Path) -> None:
    with picture(path, 6, 4) as figure:
        axes = figure.subplots()
        for key, (title, _) in _RUNS.items():
            axes.plot([int(kept) for kept in results[key]], [100 * a for a in results[key].values()], "o-", label=title)
        axes.axhline(100 * results["majority"], color="grey", linestyle=":", label="commonest class")
        axes.set(title="ChannelViT on Indian Pines", xlabel="channels kept at test time", ylabel="accuracy, %")
        axes.set(xticks=range(1, scene.CHANNELS + 1), ylim=(0, 100))
        axes.legend()
