"""The processes that share a job: those of torchrun or srun, or the helpers that `--devices` starts.

They never talk to each other. All that they share is the job's folder.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from chvit.devices import check_gpus, launch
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
        if _HELPER in os.environ:
            return cls(int(os.environ[_HELPER]), devices or 1, int(os.environ[_HELPER]))
        found = launch()
        # A batch script has several tasks too, and may start the one process that --devices is meant for.
        if found.size > 1 and (found.by in ("torchrun", "srun") or (found.by == "sbatch" and (devices or 1) == 1)):
            return cls(found.rank, found.size, found.local, True)
        return cls(size=devices or 1)

    def device(self, kind: torch.device) -> torch.device:
        if kind.type != "cuda" or self.size == 1:
            return kind
        if not self.is_launched:
            check_gpus(self.size)
        return torch.device("cuda", self.local % torch.cuda.device_count())  # SLURM may show each task only its own.

    @contextmanager
    def helpers(self, call: tuple[Any, ...]) -> Iterator[None]:
        """While inside, the other processes of `--devices` make the same `call`: a function, and its arguments.

        They are no children of `multiprocessing`, which would run the caller's script again in each of them.
        """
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
                command = [sys.executable, "-c", f"from {__name__} import _help; _help()", str(file)]
                stack.callback(_end, subprocess.Popen(command, stdin=subprocess.PIPE, env=env))
            torch.set_num_threads(share)
            stack.callback(torch.set_num_threads, threads)
            yield


def _end(helper: "subprocess.Popen[bytes]") -> None:
    if helper.poll():
        log.warning(f"A process of --devices ended with status {helper.returncode}; the first one took over its rows.")
    with helper:
        helper.terminate()


def _help() -> None:
    """A helper's main function. It does its share of the rows, and ends with the process that started it."""

    def end_with_the_first() -> None:
        os.read(sys.stdin.fileno(), 1)  # The pipe closes when that process dies, however it does.
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    threading.Thread(target=end_with_the_first, daemon=True).start()
    log.setLevel(logging.ERROR)
    function, arguments, options = torch.load(sys.argv[1], weights_only=False)  # written by the first process
    with suppress(InputError):  # That one meets the same row, and reports it.
        function(*arguments, **options | {"progress": False})
