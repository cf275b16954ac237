"""What is installed, which backend each op takes, why the others decline, and whether those that run are right."""

import importlib
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from typing import Any

import torch
import typer
from rich.console import Console
from rich.table import Table

import chvit
from chvit.cli.options import AsJson
from chvit_kernels import chooser, tiles
from chvit_kernels.backends import BackendError, asked_for
from chvit_kernels.dispatch import Dispatcher, dispatchers


def examine() -> dict[str, Any]:
    """The report of `chvit doctor --json`. `ok` is false if a backend that accepts an example gets it wrong."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    on_gpu = device.type == "cuda"
    dtype = torch.bfloat16 if on_gpu and tiles.arch_of(device) >= 80 else torch.float32
    ops = {dispatcher.name: _examine_op(dispatcher, device, dtype) for dispatcher in dispatchers}
    return {
        "versions": _versions(),
        "device": f"{torch.cuda.get_device_name(device)} (sm_{tiles.arch_of(device)})" if on_gpu else "CPU",
        "dtype": str(dtype).removeprefix("torch."),
        "tiles_tuned_on": tiles.table(tiles.arch_of(device))["tuned_on"] if on_gpu else None,
        "cache": str(chooser.cache_folder()),
        "ops": ops,
        "ok": all(op["takes"] and all(b["status"] != "failed" for b in op["backends"].values()) for op in ops.values()),
    }


def _versions() -> dict[str, str | None]:
    found = {"chvit": chvit.__version__, "python": platform.python_version(), "torch": torch.__version__}
    for package in "numpy", "safetensors", *chooser.PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return {**found, "cuda": torch.version.cuda}


def _examine_op(dispatcher: Dispatcher, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    """Every kind of input that the op takes is checked, and must find a backend. The first one's is reported."""
    examples = dispatcher.examples(device, dtype)
    backends = {name: _examine_backend(dispatcher, name, examples) for name in dispatcher.backends}
    try:
        (asked,) = asked_for((dispatcher.name,), "auto")
        takes = [asked if asked == "reference" else dispatcher.resolve(asked, *example) for example in examples]
    except (BackendError, ValueError) as failure:
        return {"takes": None, "reason": str(failure), "backends": backends}
    return {"takes": takes[0], "backends": backends}


def _examine_backend(dispatcher: Dispatcher, name: str, examples: Sequence[Sequence[Any]]) -> dict[str, Any]:
    if not (accepted := [example for example in examples if dispatcher.reasons(*example)[name] is None]):
        return {"status": "declines", "reason": dispatcher.reasons(*examples[0])[name]}
    try:
        trials = [dispatcher.trial(*example) for example in accepted]
        results = [(trial.error(dispatcher.backends[name]), trial.tolerance) for trial in trials]
    except Exception as failure:
        return {"status": "failed", "reason": f"{type(failure).__name__}: {failure}"}
    error, limit = max(results, key=lambda result: result[0] / result[1])
    if error <= limit:
        return {"status": "ok", "error": error, "limit": limit}
    return {"status": "failed", "reason": f"relative error {error:.1e}, over {limit:.0e}"}


def doctor_command(as_json: AsJson = False) -> None:
    """Show the versions, the device and each op's backends, and check those that can run against float64."""
    report = examine()
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        _show(report)
    raise typer.Exit(0 if report["ok"] else 1)


def _show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
    console.print(f"Device: {report['device']}. Checked in {report['dtype']}, forward and backward, on small inputs.")
    if report["device"] != "CPU":
        tuned = report["tiles_tuned_on"]
        console.print(f"Tiles: {f'tuned on {tuned}' if tuned else 'not tuned'}. Choices are kept in {report['cache']}")
    table = Table("op", "backend", "status", "detail")
    for op, found in report["ops"].items():
        for index, (name, entry) in enumerate(found["backends"].items()):
            status = entry["status"] + (", taken" if name == found["takes"] else "")
            table.add_row(
                "" if index else op, name, status, entry.get("reason") or f"relative error {entry['error']:.1e}"
            )
        if found["takes"] is None:
            table.add_row("", "auto", "failed", found["reason"])
        table.add_section()
    console.print(table)
    console.print("Every backend that can run is right." if report["ok"] else "Something failed: see the table.")
