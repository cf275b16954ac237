"""Facts about the process that ops ask for: Triton's state, autocast, capture and the debug switch."""

import functools
import importlib.util
import os
import shutil
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def debugging() -> bool:
    """CHVIT_DEBUG=1 turns on the checks that make the host wait for the device."""
    return os.environ.get("CHVIT_DEBUG", "0") not in ("", "0")


_STARTS_AS_NAN = debugging()  # Read once: a step makes hundreds of tensors.


def capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_traced() -> bool:
    """Whether tensors may be stand-ins that NumPy cannot read: under compilation, export or `torch.func`."""
    return torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()


def remembered(make: Callable[..., _R]) -> Callable[..., _R]:
    """Make each of a function's constant tensors once, fit for training too. Traced and fake ones are never kept.

    The latest are kept, and for good those that a CUDA graph reads.
    """
    latest, captured = functools.lru_cache(maxsize=64)(torch.inference_mode(False)(make)), dict[int, _R]()

    def constant(*key: Any) -> _R:
        if is_traced() or type(torch.empty(0)) is not Tensor:
            return make(*key)
        made = latest(*key)
        return captured.setdefault(id(made), made) if capturing() else made

    return constant


def readable(x: Tensor) -> bool:
    """Whether to check the values of `x`: they exist, and reading them does not wait or the debug switch is on."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor or x.is_meta:
        return False
    return x.is_cpu or (debugging() and not capturing())


def run_while_tracing(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Let Dynamo call `function` as it traces, and keep the result as a constant.

    It sets the mark of `torch.compiler.assume_constant_result`, which would import Dynamo and Triton right now.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which PyTorch would multiply `x` here."""
    kind = "cpu" if x.is_cpu else "cuda" if x.is_cuda else x.device.type  # The device is slow to give its type.
    if x.dtype != torch.float64 and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return x.dtype


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which is slow to find that it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype=dtype)


def wide(dtype: torch.dtype) -> torch.dtype:
    """float32 at least: the dtype of sums and statistics."""
    return dtype if dtype == torch.float64 else torch.float32


def without_autocast(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Autocast reaches inside a custom op; this keeps it from a function whose first argument is a tensor."""

    @functools.wraps(function)
    def exact(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        lead: Any = args[0]
        with torch.autocast(lead.device.type, enabled=False):
            return function(*args, **kwargs)

    return exact


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Copy from the host without waiting for the device, which a copy from pageable memory would do."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and x.numel() else x.to(device)


class _Recycling(threading.local):
    recycler: "Recycler | None" = None


_recycling = _Recycling()


class Recycler:
    """For the turns of a loop that make the same calls. In each, `workspace` gives the tensors of an earlier turn
    again. With `outputs`, so does `fresh`, in the same order: no result may then outlive the same call's next turn."""

    def __init__(self, outputs: bool = False) -> None:
        self.outputs: list[Tensor] | None = [] if outputs else None
        self.workspaces: dict[tuple[object, ...], Tensor] = {}

    def __enter__(self) -> None:
        _recycling.recycler, self.spare = self, (self.outputs or [])[::-1]

    def __exit__(self, *exception: object) -> None:
        _recycling.recycler = None


def fresh(shape: tuple[int, ...] | torch.Size, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An output for a kernel to fill. Under the debug switch it starts as NaN, so that gaps show."""
    if (recycler := _recycling.recycler) is not None and recycler.spare:
        out = recycler.spare.pop()
    else:
        out = like.new_empty(*shape) if dtype is None or dtype == like.dtype else like.new_empty(*shape, dtype=dtype)
        if recycler is not None and recycler.outputs is not None:
            recycler.outputs.append(out)
    return out.fill_(torch.nan) if _STARTS_AS_NAN and out.is_floating_point() else out


def workspace(name: str, shape: tuple[int, ...] | torch.Size, like: Tensor) -> Tensor:
    """As `fresh`, for float32 partial results that the caller does not hand on."""
    known = {} if _recycling.recycler is None else _recycling.recycler.workspaces
    if (out := known.get((name, shape))) is None:
        out = known[name, shape] = like.new_empty(*shape, dtype=torch.float32)
    return out.fill_(torch.nan) if _STARTS_AS_NAN else out


def bucket(count: int) -> int:
    """The power of four nearest to `count`, for shape classes: sizes that close share a choice of backend."""
    return 4 ** (count.bit_length() // 2)


@functools.cache
def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU. That is settled when it is first imported."""
    import triton.language as tl

    return type(tl.sum).__name__ == "InterpretedFunction"


@functools.cache
def _triton_version() -> tuple[int, ...] | None:
    if importlib.util.find_spec("triton") is None:
        return None
    import triton

    return _major_minor(triton.__version__)


def _major_minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def triton_declines(device: torch.device, *dtypes: torch.dtype) -> str | None:
    """Why no Triton kernel can compute in these dtypes on this device, or None."""
    version = _triton_version()
    if version is None:
        return "Triton is not installed (it is built for Linux only)"
    for dtype in dtypes:
        if dtype not in KERNEL_DTYPES:
            return f"it takes float32, float16 or bfloat16, not {dtype}"
    if interpreting():
        if version < (3, 7) and _major_minor(np.__version__) >= (2, 4):
            return "Triton 3.6's interpreter fails under NumPy 2.4 and newer; run pip install 'numpy<2.4'"
        if torch.bfloat16 in dtypes and not importlib.import_module("chvit_kernels.interpreter").computes_bfloat16():
            return "Triton's interpreter computes bfloat16 wrongly; use float32 or float16 under TRITON_INTERPRET=1"
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}; use a GPU, or set TRITON_INTERPRET=1 before Python starts"
    return gpu_declines(device) or _compiler_missing()


@functools.cache
def _compiler_missing() -> str | None:
    if os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"):
        return None
    return "Triton needs a C compiler; install gcc or clang, or name one in CC"


def gpu_declines(device: torch.device) -> str | None:
    """Why this is not an NVIDIA GPU of sm_80 or newer, or None."""
    if device.type != "cuda":
        return f"the tensors are on {device}, and it needs a GPU"
    if torch.version.hip is not None:
        return "it needs an NVIDIA GPU"
    major, minor = capability(device)
    return f"the GPU is sm_{major}{minor}, and it needs sm_80 or newer" if major < 8 else None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
