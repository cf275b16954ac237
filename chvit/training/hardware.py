"""How a run uses its machines: processes, workers, compiling and capturing, and what to say when they give out."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from chvit.data.parallel import usable_cores
from chvit.devices import check_gpus, device_type, launch
from chvit.errors import InputError, require
from chvit.runs.folder import RunFolder
from chvit.training.config import RunConfig

log = logging.getLogger("chvit")


def topology(config: RunConfig) -> tuple[int, int]:
    """Processes per node, and nodes. Under torchrun or srun the launcher has already decided."""
    found = launch()
    if found.by == "torchrun" or (found.size > 1 and not found.is_interactive):
        return found.size // found.nodes, found.nodes
    return config.devices or 1, config.nodes or 1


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
    if accelerator == "cuda":
        check_gpus(devices)
    several: dict[str, Any] = {}
    if devices * nodes > 1:
        several = {"num_nodes": nodes, "strategy": lightning.strategies.DDPStrategy()}
        if launch().by not in (None, "torchrun") and launch().size == 1:  # one SLURM task that starts the others
            several["plugins"] = [lightning.plugins.environments.LightningEnvironment()]
    return lightning.Fabric(accelerator=accelerator, devices=devices, precision="32-true", **several)


def _is_not_about_tf32(record: logging.LogRecord) -> bool:
    """Lightning advises TF32 on every recent GPU. A run takes bfloat16 there, unless it was asked for float32."""
    return "set_float32_matmul_precision" not in record.getMessage()


class Speed(NamedTuple):
    """`static` says that batches are padded to one shape."""

    compile: bool
    cuda_graph: bool
    static: bool

    @classmethod
    def choose(cls, config: RunConfig, run: RunFolder, untraceable: str | None, on_gpu: bool) -> "Speed":
        """What is asked for and cannot be had is refused. A run that is resumed or repeated goes on without it."""
        steady = config.hcs in ("balanced", "none")
        compile = on_gpu if config.compile is None else config.compile
        cuda_graph = on_gpu and steady if config.cuda_graph is None else config.cuda_graph
        if untraceable and (compile or cuda_graph):
            run.refuse_unused(config, bool(config.compile), untraceable, "compile")
            run.refuse_unused(config, bool(config.cuda_graph), untraceable, "cuda_graph")
            log.warning(f"The step cannot be compiled or captured, and runs without: {untraceable}.")
            compile = cuda_graph = False
        elif cuda_graph and not (on_gpu and steady):
            reason = f"shapes vary with --hcs {config.hcs}, unlike with --hcs balanced" if on_gpu else "there is no GPU"
            run.refuse_unused(config, True, reason, "cuda_graph")
            log.warning(f"The step cannot be captured as a CUDA graph, and runs without: {reason}.")
            cuda_graph = False
        return cls(compile, cuda_graph, steady and (compile or cuda_graph))


@contextmanager
def asked_to_stop() -> Iterator[threading.Event]:
    """Inside, SIGTERM only sets the event, so that the loop can stop between two steps."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)


@contextmanager
def advising(config: RunConfig) -> Iterator[None]:
    """Inside, the failures that other options would avoid become errors that name those options."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise InputError(
            f"the GPU is out of memory; pass --resume --accumulate {2 * config.accumulate}, which runs each batch in "
            "smaller parts"
        ) from None
    except (RuntimeError, ValueError) as error:
        if "DataLoader worker" in str(error) and isinstance(error, RuntimeError):
            raise InputError(
                "a process that reads the images has died, most often for lack of memory or of shared memory "
                "(/dev/shm); pass --resume with fewer --workers"
            ) from None
        if "more than 1 value per channel" in str(error):
            raise InputError(
                "this model has batch norm, which needs two images at a time; raise --batch-size, or lower --devices "
                "or --accumulate"
            ) from None
        raise
