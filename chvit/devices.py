"""Where a command runs: its device, its precision, and its place among the processes of a launcher."""

import os
from typing import NamedTuple

import torch

from chvit.errors import InputError


def device_type(accelerator: str) -> str:
    if accelerator == "cuda" and not torch.cuda.is_available():
        raise InputError("--accelerator is cuda, and torch sees no CUDA device; `chvit doctor` says more")
    return "cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu"


def autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    native = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8
    return torch.bfloat16 if precision in ("bf16", "bfloat16") or (precision == "auto" and native) else None


def autocast(precision: str, device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=autocast_dtype(precision, device) is not None)


def check_gpus(devices: int) -> None:
    if devices > torch.cuda.device_count():
        raise InputError(f"--devices is {devices}, and this process sees {torch.cuda.device_count()} GPU(s)")


class Launch(NamedTuple):
    """This process is number `rank` of `size` on `nodes` machines, and number `local` on its own."""

    by: str | None = None  # "torchrun", "srun"; or, in a SLURM job outside any srun, "sbatch" or "salloc"
    rank: int = 0
    local: int = 0
    size: int = 1
    nodes: int = 1
    is_interactive: bool = False  # a SLURM job that is a shell, in which Lightning starts its processes itself


def launch() -> Launch:
    """What the variables of torchrun, of SLURM or of Lightning's own launcher say."""

    def number(*names: str, default: int = 0) -> int:
        return int(next(filter(None, map(os.environ.get, names)), default))

    local = number("LOCAL_RANK", "SLURM_LOCALID")
    if "TORCHELASTIC_RUN_ID" in os.environ:
        size = number("WORLD_SIZE")
        return Launch("torchrun", number("RANK"), local, size, size // number("LOCAL_WORLD_SIZE", default=size))
    if "SLURM_NTASKS" not in os.environ and "SLURM_STEP_NUM_TASKS" not in os.environ:
        return Launch(None, number("RANK", "NODE_RANK"), local)
    return Launch(
        "srun" if "SLURM_STEP_ID" in os.environ else "sbatch" if "SLURM_PROCID" in os.environ else "salloc",
        number("SLURM_PROCID") or number("NODE_RANK"),
        local,
        number("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
        number("SLURM_NNODES", default=1),
        os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive"),
    )


def is_first_process() -> bool:
    """Known before the processes have met."""
    return launch().rank == launch().local == 0
