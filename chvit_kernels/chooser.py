"""On first use, check each backend against float64, time those that pass and remember the fastest."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import math
import os
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from chvit_kernels import graphs
from chvit_kernels.runtime import capturing, tf32_allowed
from chvit_kernels.trial import Trial

PACKAGES = ("triton", "flash-attn", "flash-attn-3", "flash-attn-4")
_RUNS, _CALLS_ON_GPU = 7, 5

# A backend's seconds per forward and backward, or why it was dropped. Under "<name> forward", that pass's share.
Verdicts = dict[str, float | str]
_known: dict[tuple[str, str, torch.device, bool, bool], Verdicts] = {}
_measuring = threading.Lock()  # The threads of nn.DataParallel would slow each other's launches.
_warned: set[tuple[str, str]] = set()


def choose(
    op: str,
    shape_class: str,
    device: torch.device,
    backends: Mapping[str, Any],
    trial: Callable[[], Trial],
    for_graph: bool = False,
    direction: str = "",
) -> str | None:
    """The fastest of `backends` that is right, or None if none is. They come in order of preference.

    With `for_graph`, they are timed as a CUDA graph runs them. Those verdicts are kept apart, since a launch can cost
    more than its kernel. With a `direction`, only that pass counts, if the trial times the passes apart.
    """
    if len(backends) <= 1 and "torch" in backends:
        return "torch"
    key = (op, shape_class, device, tf32_allowed(), for_graph)
    with _measuring:
        if key not in _known:
            _known[key] = _read(_cache_file(*key))
        verdicts = _known[key]
        if any(name not in verdicts for name in backends) and not capturing() and not torch.compiler.is_compiling():
            measured, crashed = _measure(backends, device, trial, for_graph)
            verdicts.update(measured)
            if not crashed:  # A crash may be a passing lack of memory, so the next process tries again.
                verdicts.update(_publish(_cache_file(*key), verdicts))
    if for_graph and not verdicts:  # A capture can measure nothing, and this one had an ordinary warm-up or none.
        return choose(op, shape_class, device, backends, trial, direction=direction)
    seconds: dict[str, float] = {}
    for name in backends:
        verdict = verdicts.get(name, math.inf)
        if not isinstance(verdict, str):
            first = verdicts.get(f"{name} forward")
            apart = {"forward": first, "backward": verdict - first} if isinstance(first, float) else {}
            seconds[name] = apart.get(direction, verdict)
        elif (op, name) not in _warned:
            _warned.add((op, name))
            warnings.warn(f"chvit dropped the {name} backend of {op} for {shape_class}: {verdict}", stacklevel=2)
    if torch.are_deterministic_algorithms_enabled():  # Timings differ between runs; the order does not.
        return next(iter(seconds), None)
    return min(seconds, key=seconds.__getitem__, default=None)


def _measure(
    backends: Mapping[str, Any], device: torch.device, make: Callable[[], Trial], for_graph: bool
) -> tuple[Verdicts, bool]:
    verdicts: Verdicts = {}
    crashed = False
    devices = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.no_grad(), torch.autocast(device.type, enabled=False):
        trial = functools.cache(make)
        for name, backend in backends.items():
            try:
                error = trial().error(backend)
                if error <= trial().tolerance:
                    verdicts[name] = _seconds(functools.partial(trial().run, backend), device, for_graph)
                    if forward := trial().forward:
                        verdicts[f"{name} forward"] = _seconds(functools.partial(forward, backend), device, for_graph)
                else:
                    verdicts[name] = f"its relative error is {error:.1e}, over the limit of {trial().tolerance:.0e}"
            except Exception as failure:
                verdicts[name], crashed = f"it raised {type(failure).__name__}: {str(failure)[:300]}", True
                if name == "torch" and isinstance(failure, torch.OutOfMemoryError):
                    verdicts[name] = math.inf  # No room for the check is no reason to stop: PyTorch's own stays.
    if for_graph:  # Later work could not use the memory of the graphs that were timed.
        trial.cache_clear()
        torch.cuda.empty_cache()
    return verdicts, crashed


def _seconds(run: Callable[[], Any], device: torch.device, for_graph: bool = False) -> float:
    """The wall time of a call among others that follow it without a wait, as in a step.

    Called from Python, a backend pays for its launches wherever the device has to wait for them. Replayed, it does not.
    """
    calls = _CALLS_ON_GPU if device.type == "cuda" else 1

    def several() -> None:
        for _ in range(calls):
            run()

    run()  # It makes the trial's inputs, and the backend's plans for them.
    timed = graphs.replay_of(several, device) if for_graph and device.type == "cuda" else several
    times = []
    for _ in range(_RUNS):
        _wait(device)
        start = time.perf_counter()
        timed()
        _wait(device)
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times)


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def cache_folder() -> Path:
    if folder := os.environ.get("CHVIT_CACHE_DIR"):
        return Path(folder) / "backends"
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "chvit" / "backends"


@functools.cache
def _software() -> list[str]:
    """What a verdict depends on: the versions, and this package's own code and tile tables."""
    found = [torch.__version__, str(torch.backends.cudnn.version())]
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{package} {importlib.metadata.version(package)}")
    sources = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".json", ".so"))
    return [*found, hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()]


def _cache_file(op: str, shape_class: str, device: torch.device, tf32: bool, for_graph: bool) -> Path:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    digest = hashlib.sha256(json.dumps([shape_class, hardware, tf32, for_graph, _software()]).encode()).hexdigest()
    return cache_folder() / f"{op}-{digest[:24]}.json"


def _read(path: Path) -> Verdicts:
    """A missing or corrupt file is an empty one."""
    try:
        stored = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    if not isinstance(stored, dict):
        return {}
    return {name: v for name, v in stored.items() if isinstance(v, str) or (isinstance(v, float) and 0 < v < math.inf)}


def _publish(path: Path, verdicts: Verdicts) -> Verdicts:
    """Store the verdicts and return those that stand: of ranks that measure at once, the first to finish wins."""
    with contextlib.suppress(OSError):  # On a read-only cache the choice lasts for this process.
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_text(json.dumps(verdicts))
            try:
                os.link(draft, path)
            except OSError:
                if (standing := _read(path)).keys() >= verdicts.keys():
                    return standing
                os.replace(draft, path)
    return verdicts
