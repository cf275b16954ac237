"""Argument checks that the ops share. They read shapes alone, so they never wait for the device."""

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_tensor(op: str, name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} is a {type(x).__name__}; it needs to be a tensor")


def check_float(op: str, name: str, x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dtype not in _FLOATS:
        check_tensor(op, name, x)
        raise TypeError(f"{op}: {name} is {x.dtype}; it needs float32, float16, bfloat16 or float64")


def check_shape(op: str, name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    check_float(op, name, x)
    if x.shape != shape:
        raise ValueError(f"{op}: {name} has shape {list(x.shape)}; it needs {list(shape)}")


def check_devices(op: str, **tensors: Tensor | None) -> None:
    """All must be on the device of the first."""
    device = None
    for name, x in tensors.items():
        if device is None:
            device, first = x.device, name  # type: ignore[union-attr]
        elif x is not None and x.device != device:
            raise ValueError(f"{op}: {name} is on {x.device}; it needs to be on {device}, with {first}")
