"""The device and the precision that the options `accelerator` and `precision` stand for."""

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
