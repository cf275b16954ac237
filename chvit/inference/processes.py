"""The processes that share a job: those of torchrun or srun, or the helpers that `--devices` starts.

They never talk to each other. All that they share is the job's folder.
"""

import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from chvit.errors import InputError

log = logging.getLogger("chvit")

_HELPER = "CHVIT_HELPER"


class Team(NamedTuple):
    """This process is number `rank` of `size`, and number `local` on its machine."""

    rank: int = 0
    size: int = 1
    local: int = 0
    is_launched: bool = False  # by torchrun or srun

    @property
    def is_helper(self) -> bool:
        return self.rank > 0 and not self.is_launched

    @classmethod
    def find(cls, devices: int | None) -> "Team":
        env = os.environ
        if _HELPER in env:
            return cls(int(env[_HELPER]), devices or 1, int(env[_HELPER]))
        if "TORCHELASTIC_RUN_ID" in env and int(env["WORLD_SIZE"]) > 1:
            return cls(int(env["RANK"]), int(env["WORLD_SIZE"]), int(env["LOCAL_RANK"]), True)
        tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS", "1"))
        # A batch script has SLURM_NTASKS too, and may start the one process that --devices is meant for.
        if tasks > 1 and "SLURM_PROCID" in env and ("SLURM_STEP_ID" in env or (devices or 1) == 1):
            return cls(int(env["SLURM_PROCID"]), tasks, int(env.get("SLURM_LOCALID", "0")), True)
        return cls(size=devices or 1)

    def device(self, kind: torch.device) -> torch.device:
        if kind.type != "cuda" or self.size == 1:
            return kind
        if not self.is_launched and self.size > torch.cuda.device_count():
            raise InputError(f"--devices is {self.size}, and this process sees {torch.cuda.device_count()} GPU(s)")
        return torch.device("cuda", self.local % torch.cuda.device_count())  # SLURM may show each task only its own.

    @contextmanager
    def helpers(self, call: tuple[Any, ...]) -> Iterator[None]:
        """While inside, the other processes of `--devices` make the same `call`: a function, and its arguments."""
        if self.is_launched or self.is_helper or self.size == 1:
            yield
            return
        threads = torch.get_num_threads()
        share = max(1, threads // self.size)
        paths = os.pathsep.join(filter(None, sys.path))
        with ExitStack() as stack:
            torch.save(call, file := Path(stack.enter_context(tempfile.TemporaryDirectory()), "call"))
            for rank in range(1, self.size):
                env = os.environ | {_HELPER: str(rank), "OMP_NUM_THREADS": str(share), "PYTHONPATH": paths}
                command = [sys.executable, "-m", "chvit.inference.helper", str(file)]
                stack.callback(_end, subprocess.Popen(command, stdin=subprocess.PIPE, env=env))
            torch.set_num_threads(share)
            stack.callback(torch.set_num_threads, threads)
            yield


def _end(helper: "subprocess.Popen[bytes]") -> None:
    if helper.poll():
        log.warning(f"A process of --devices ended with status {helper.returncode}; the first one took over its rows.")
    with helper:
        helper.terminate()
