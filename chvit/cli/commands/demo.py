from pathlib import Path
from typing import Annotated

import typer

from chvit.cli.demo import experiment


def command(
    out: Annotated[Path, typer.Option(help="Folder for the results, the plot and the models.")] = Path("chvit-demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32, help="Seed of the weights, batches and draws.")] = 0,
    steps: Annotated[
        int, typer.Option(min=1, help="Steps without HCS. With it, as many as see the same tokens.")
    ] = experiment.STEPS,
) -> None:
    """Train a small ChannelViT with and without channel sampling on a real scene, and compare the two."""
    from chvit.cli.demo.run import run

    run(out, seed, steps)
