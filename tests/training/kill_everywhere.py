"""Run as a script: kill -9 a run just before each file that it writes takes its name, then resume it.

One process imports everything and forks for each run, which saves the imports' time. The runs land in the folder
of the first argument: `whole`, and `killed-N` for the N-th write.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import lightning.fabric  # noqa: F401
import matplotlib.backends.backend_agg  # noqa: F401
import torch

from chvit.training.supervised import train
from tests.data.plates import TINY, make_plate

AUGMENTED = {"min_area": 0.7, "intensity": 0.1}


def run(folder: Path, name: str, fatal_write: int = 0) -> int:
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    writes, replace = itertools.count(1), os.replace

    def replace_or_die(source, target):
        if next(writes) == fatal_write:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)

    os.replace = replace_or_die
    options = {"checkpoint_seconds": 0, "cache_dir": folder / f"cache-{name}", "resume": True, "lr": 0.01}
    train(folder / "plate.csv", folder / name, **TINY, **AUGMENTED, **options)
    os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    root = Path(sys.argv[1])
    make_plate(root)
    train(root / "plate.csv", root / "whole", **TINY, **AUGMENTED, lr=0.01)
    for write in itertools.count(1):
        if (status := run(root, f"killed-{write}", write)) == 0:
            break
        assert status == -signal.SIGKILL and run(root, f"killed-{write}") == 0
