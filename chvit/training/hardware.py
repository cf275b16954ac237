"""Devices, processes and loggers, through Lightning Fabric."""

import importlib
import logging
import os
from pathlib import Path
from typing import Any

import torch

from chvit.data.parallel import usable_cores
from chvit.devices import device_type
from chvit.errors import InputError, MissingExtraError, require
from chvit.training.config import RunConfig

_LOGGERS = {
    "tensorboard": "TensorBoardLogger",
    "wandb": "WandbLogger",
    "mlflow": "MLFlowLogger",
    "comet": "CometLogger",
    "csv": "CSVLogger",
}


def topology(config: RunConfig) -> tuple[int, int]:
    """Processes per node, and nodes. Under torchrun or srun the launcher has already decided."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        devices = int(env["LOCAL_WORLD_SIZE"])
        return devices, int(env["WORLD_SIZE"]) // devices
    if int(env.get("SLURM_NTASKS", "1")) > 1 and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        nodes = int(env.get("SLURM_NNODES", "1"))
        return int(env["SLURM_NTASKS"]) // nodes, nodes
    return config.devices or 1, config.nodes or 1


def is_first_process() -> bool:
    """Whether this is rank 0, before the processes have met."""
    return all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "NODE_RANK", "SLURM_PROCID"))


def loader_workers(config: RunConfig, device: torch.device) -> int:
    """On a CPU the model needs the cores, and reading is a small part of a step."""
    if config.workers is not None:
        return config.workers
    return min(8, max(1, usable_cores() // topology(config)[0] - 1)) if device.type == "cuda" else 0


def make_fabric(config: RunConfig) -> Any:
    """A Fabric that has not been launched. It starts the processes; `Step` does the rest."""
    lightning = require("lightning.fabric", "train")
    for package in "fabric", "pytorch":
        logging.getLogger(f"lightning.{package}.utilities.rank_zero").addFilter(_is_not_about_tf32)
    accelerator, (devices, nodes) = device_type(config.accelerator), topology(config)
    for option, given, actual in (("--devices", config.devices, devices), ("--nodes", config.nodes, nodes)):
        if given not in (None, actual):
            raise InputError(f"{option} is {given}, and the launcher started {actual}; pass {option} {actual}")
    if accelerator == "cuda" and devices > torch.cuda.device_count():
        raise InputError(f"--devices is {devices}, and this process sees {torch.cuda.device_count()} GPU(s)")
    if devices * nodes == 1:
        return lightning.Fabric(accelerator=accelerator, devices=1, precision="32-true")
    plugins = []
    if os.environ.get("SLURM_NTASKS") == "1" and "TORCHELASTIC_RUN_ID" not in os.environ:
        plugins = [lightning.plugins.environments.LightningEnvironment()]  # one task that starts the others itself
    strategy = lightning.strategies.DDPStrategy()
    return lightning.Fabric(
        accelerator=accelerator,
        devices=devices,
        num_nodes=nodes,
        strategy=strategy,
        precision="32-true",
        plugins=plugins,
    )


def _is_not_about_tf32(record: logging.LogRecord) -> bool:
    """Lightning advises TF32 on every recent GPU. A run takes bfloat16 there, unless it was asked for float32."""
    return "set_float32_matmul_precision" not in record.getMessage()


def make_logger(config: RunConfig, folder: Path) -> Any:
    """The Lightning logger that `--logger` names, writing under `folder` unless its keywords say otherwise."""
    assert config.logger is not None
    base = require("lightning.fabric.loggers", "train").Logger
    keywords = dict(config.logger_args or {})
    if (short := _LOGGERS.get(config.logger.lower())) is not None:
        module, name = "lightning.pytorch.loggers", short
        keywords.setdefault("offline_directory" if short == "CometLogger" else "save_dir", str(folder))
    else:
        module, _, name = config.logger.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError):
        kind = None
    if not (isinstance(kind, type) and issubclass(kind, base)):
        raise InputError(
            f"--logger is {config.logger!r}; it must be one of {', '.join(_LOGGERS)}, or a Lightning logger's "
            "import path"
        )
    try:
        return kind(**keywords)
    except ImportError as error:
        raise MissingExtraError(f"--logger {config.logger} needs its own package: {error}") from None
    except TypeError as error:
        raise InputError(f"--logger-args do not suit {name}: {error}") from None
