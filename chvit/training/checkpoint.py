"""What `--resume` needs, in one safetensors file: nothing is pickled."""

import json
from collections import defaultdict
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.files import atomic_write
from chvit.migrations import FORMAT_VERSION, check_version


@dataclass
class LoopState:
    """No generator's state is here: every draw is seeded by the step."""

    step: int = 0
    seconds: float = 0.0  # spent in the current epoch
    waited: float = 0.0  # of those seconds, for data
    sums: dict[str, float] = field(default_factory=dict)  # of the metrics of the current epoch's steps
    history: list[dict[str, float]] = field(default_factory=list)  # a row per finished epoch
    best: dict[str, Any] | None = None  # the metric, score, epoch and baseline of the best validation so far


def save_checkpoint(path: Path, module: nn.Module, optimizer: torch.optim.Optimizer, state: LoopState) -> None:
    tensors = {f"module.{name}": value for name, value in module.state_dict().items()}
    for index, slots in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer.{index}.{name}": value for name, value in slots.items() if value is not None}
    tensors = {name: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()}
    with atomic_write(path) as draft:
        draft.write_bytes(save(tensors, {"format_version": str(FORMAT_VERSION), "loop": json.dumps(asdict(state))}))


def load_checkpoint(path: Path, module: nn.Module, optimizer: torch.optim.Optimizer) -> LoopState:
    weights: dict[str, Tensor] = {}
    slots: dict[int, dict[str, Tensor]] = defaultdict(dict)
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_version(int(metadata["format_version"]), path)
            for key in file.keys():  # noqa: SIM118
                owner, name = key.split(".", 1)
                if owner == "module":
                    weights[name] = file.get_tensor(key)
                else:
                    index, name = name.split(".", 1)
                    slots[int(index)][name] = file.get_tensor(key).clone()
        module.load_state_dict(weights)
        optimizer.load_state_dict({"state": dict(slots), "param_groups": optimizer.state_dict()["param_groups"]})
        return LoopState(**json.loads(metadata["loop"]))
    except InputError:
        raise
    except (SafetensorError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged or belongs to another model ({' '.join(str(error).split())[:200]}); start a new run "
            "from this one's weights with --init"
        ) from None
