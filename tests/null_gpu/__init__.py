"""A null GPU: the CUDA build of torch, Inductor and Triton's launcher run on a driver whose kernels do nothing.

    python -m tests.null_gpu [--arch 90] [--gpus 1] SCRIPT ARGS...
    python -m tests.null_gpu [--arch 90] [--gpus 1] -m MODULE ARGS...

It shows exceptions, hangs, broken rules of CUDA, peak memory and what the host does. Values read as zero (but see
startup/sitecustomize.py), and the device's clock counts launches. So nothing that it shows is a GPU's result.
"""

import ctypes
import os
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock


def is_active():
    return hasattr(ctypes.CDLL(None), "null_gpu_take_counts")


def counts():
    """What this process has asked of the driver since the last call.

    The totals are "launches", "waits", "captures", "replays", "replayed launches", "tensor maps", "broken rules",
    "modules loaded", "pinned allocations" and "cuDNN plans". Four of them are also given in parts: "launch: KERNEL",
    "replayed: KERNEL", "wait: stream" (or device, event, copy) and "broken: RULE". Copies count as launches.
    """
    take = ctypes.CDLL(None).null_gpu_take_counts
    take.restype = ctypes.c_char_p
    lines = (line.split(" ", 1) for line in take().decode().splitlines())
    return Counter({name: int(times) for times, name in lines})


def broken_rules():
    """The rules that any process has broken since the launcher started, outside `breaking_rules`."""
    return Path(os.environ["NULL_GPU_BROKEN_RULES"]).read_text().splitlines()


@contextmanager
def breaking_rules():
    """Rules that are broken inside are counted, but do not make the launcher fail."""
    with mock.patch.dict(os.environ):
        del os.environ["NULL_GPU_BROKEN_RULES"]
        yield
