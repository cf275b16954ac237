"""The extension behind the `cpu` backend, which `setup.py` builds from csrc/cpu."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


@functools.cache
def instruction_set() -> str:
    """The one that PyTorch's own kernels use, so ATEN_CPU_CAPABILITY steers both. On ARM the baseline is NEON."""
    return {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "baseline")


def team() -> tuple[str, int]:
    """The first argument of every kernel."""
    return instruction_set(), torch.get_num_threads()


@functools.cache
def extension() -> ModuleType:
    return importlib.import_module("chvit_kernels._cpu")


@functools.cache
def _missing() -> str | None:
    try:
        extension()
    except ModuleNotFoundError:
        return "the CPU extension was not built; install g++ or clang++, and then chvit again"
    except ImportError as error:
        return f"the CPU extension does not load ({error}); install chvit again"
    return None


def declines(lead: Tensor, *rest: Any) -> str | None:
    """For a backend's arguments, of which the tensors and the dtypes must be float32."""
    if not lead.is_cpu:
        return f"the tensors are on {lead.device}, and it runs on the CPU"
    for each in lead, *rest:
        dtype = each.dtype if isinstance(each, Tensor) else each
        if isinstance(dtype, torch.dtype) and dtype != torch.float32:
            return f"it takes float32, not {dtype}"
    return _missing()


def expected_to_win(*args: Any) -> bool:
    """Whether "auto" takes it: on the instruction sets where it has been measured against PyTorch."""
    return instruction_set() != "baseline" and declines(*args) is None
