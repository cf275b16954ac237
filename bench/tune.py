"""Search the tile sizes of the Triton kernels on this GPU, and write the table for its architecture.

Each entry is tuned on the workload that it serves, the headline ones first. Its candidates are the neighbours of the
best so far, one setting at a time. They compile in parallel, are checked against float64, and are timed as CUDA graphs.
A candidate that spills registers or would not fit the smallest GPU that uses the table is passed over.
"""

import json
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from lib import harness
from lib.harness import DEVICE, ON_GPU, Report
from lib.workloads import WORKLOADS

from chvit_kernels import graphs, plan_planes, tiles
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.axial_attention.layout import Axes
from chvit_kernels.dispatch import Dispatcher, dispatchers
from chvit_kernels.tiles import Tiles

CHOICES = {
    "OWN": (16, 32, 64, 128, 256), "STEP": (16, 32, 64, 128), "TAIL": (0, 16), "DESCRIPTORS": (0, 1),
    "BLOCK_M": (16, 32, 64, 128), "BLOCK_N": (16, 32, 64, 128, 256),
    "BLOCK_D": (32, 64, 128, 256), "BLOCK_K": (16, 32, 64, 128),
    "ELEMENTS": (512, 1024, 2048, 4096, 8192, 16384), "PER_THREAD": (4, 8, 16, 32),
    "num_warps": (4, 8), "num_stages": (1, 2, 3, 4), "maxnreg": (128, 255),
}  # fmt: skip
# The op of each kernel, by the start of its name, in the order of their shares of a step.
OPS = {
    "attention": "varlen_attention", "mlp": "mlp", "linear_norm": "linear_add_layer_norm", "layer": "add_layer_norm",
    "linear_dweight": "linear", "patch": "patch_embed", "cls": "cls_attention", "axial": "axial_attention",
}  # fmt: skip
_GAIN = 0.99  # A smaller gain than 1% is noise.


class Case(NamedTuple):
    dispatcher: Dispatcher
    args: tuple[Any, ...]


def family(key: str) -> str:
    return next(start for start in OPS if key.startswith(start))


def case_of(key: str, small: bool) -> Case:
    """The op that the entry serves, with the arguments of `jump16` with HCS, or of `so2sat` for short sequences.

    Axial attention gets the tokens of `jump16` in images of 40 channels.
    """
    kernel, *rest = key.split("/")
    dtype = torch.float32 if "float" in rest else torch.bfloat16 if ON_GPU else torch.float16
    size = int(rest[1]) if len(rest) > 1 else 64
    w = WORKLOADS["so2sat" if "short" in rest else "jump16"]
    w = (replace(w, channels=40, batch=14) if family(kernel) == "axial" else w).sized(toy=not ON_GPU)
    keep = w.draw("balanced", torch.Generator().manual_seed(0))
    keep = keep[keep.sum(1).argsort(descending=True)][:: 1 if ON_GPU and not small else len(keep) // 2]
    planes = plan_planes(keep, device=DEVICE)
    edges = planes.cu_seqlens(w.patches)
    rows = int(edges[-1])

    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=DEVICE)

    op = OPS[family(kernel)]
    lengths = Lengths(op, edges, None, rows, tiles.SHORT if "short" in rest else max(rows, tiles.SHORT + 1))
    args: tuple[Any, ...]
    if op == "varlen_attention":
        args = zeros(rows, 3, w.heads, size, dtype=dtype), lengths, 0.125
    elif op == "axial_attention":
        axes = Axes(lengths, edges.new_full((len(keep),), w.patches), None, 1)
        args = zeros(rows, 3, w.heads, size, dtype=dtype), axes, 0.125
    elif op == "cls_attention":
        args = (
            zeros(rows, 2, w.heads, size, dtype=dtype),
            zeros(len(keep), w.heads, size, dtype=dtype),
            lengths,
            0.125,
        )
    elif op == "add_layer_norm":
        args = zeros(rows, w.dim, dtype=dtype), zeros(rows, w.dim), zeros(w.dim), zeros(w.dim), zeros(rows), 1e-6, dtype
    elif op in ("mlp", "linear"):
        units = (4 if op == "mlp" else 3) * w.dim
        args = zeros(rows, w.dim, dtype=dtype), zeros(units, w.dim, dtype=dtype), zeros(units), *[True] * (op == "mlp")
    elif op == "linear_add_layer_norm":
        norm = zeros(rows, w.dim), zeros(w.dim), zeros(w.dim), zeros(rows), 1e-6
        args = zeros(rows, 4 * w.dim, dtype=dtype), zeros(w.dim, 4 * w.dim, dtype=dtype), zeros(w.dim), *norm
    else:
        images, weight = zeros(len(keep), w.channels, w.side, w.side), zeros(w.dim, w.patch, w.patch, dtype=dtype)
        embeddings = zeros(w.dim), zeros(w.channels, w.dim), zeros(2, w.patches, w.dim), zeros(w.dim)
        args = images, weight, *embeddings, planes.table, None, None, len(keep)
    return Case(next(dispatcher for dispatcher in dispatchers if dispatcher.name == op), args)


def neighbours(tile: Tiles) -> Iterator[Tiles]:
    if "TAIL" in tile and "DESCRIPTORS" not in tile and tiles.arch_of(DEVICE) >= 90:
        yield tile | {"DESCRIPTORS": 1}
    for name, value in tile.items():
        options = (value // 2, 2 * value) if name == "PROGRAMS" else CHOICES[name]
        yield from (tile | {name: option} for option in options if option != value)
    for rows in {"OWN", "BLOCK_M"} & tile.keys():  # Rows and warps pay only together.
        double = tile["num_warps"] == 4
        yield tile | {rows: 2 * tile[rows] if double else max(16, tile[rows] // 2), "num_warps": 8 if double else 4}


def fault_of(key: str, table: dict[str, Tiles]) -> str | None:
    """Compile a table's kernel `key` into Triton's cache by running it on small input; why it will not do, or None."""
    from triton.runtime.jit import JITFunction

    built, run = [], JITFunction.run

    def recording(*args: Any, **keywords: Any) -> Any:
        built.append(run(*args, **keywords))
        return built[-1]

    dispatcher, args = case_of(key, small=True)
    try:
        with tiles.override(table), mock.patch.object(JITFunction, "run", recording):
            trial = dispatcher.trial(*args)
            error = trial.error(dispatcher.backends["triton"])
    except Exception as failure:
        return harness.reason(failure)
    own = [kernel for kernel in built if kernel.name.endswith(key.split("/")[0])]
    if tiles.arch_of(DEVICE) in (80, 86) and any(kernel.metadata.shared > 99 * 1024 for kernel in own):
        return "it needs more shared memory than smaller GPUs have"
    if "float" not in key and any(kernel.n_spills for kernel in own):
        return "it spills registers"
    return None if error <= trial.tolerance else f"relative error {error:.1e}"


def milliseconds(run: Callable[[], Any]) -> float:
    if not ON_GPU:
        return harness.time_calls(run, 1)[0]
    return harness.measure(graphs.replay_of(run, DEVICE), 0.04).ms


def tune(key: str, table: dict[str, Tiles], check: Callable[..., Iterator[str | None]], deadline: float) -> harness.Row:
    """Improve `table[key]` in place. The time is that of the whole op, forward and backward."""
    dispatcher, args = case_of(key, small=False)
    trial, backend = dispatcher.trial(*args, timed_bytes=math.inf), dispatcher.backends["triton"]

    def time_of(tile: Tiles) -> float:
        with tiles.override(table | {key: tile}):
            return milliseconds(lambda: trial.run(backend))

    before = best = time_of(table[key])
    tried = [table[key]]
    while time.monotonic() < deadline and (fresh := [tile for tile in neighbours(table[key]) if tile not in tried]):
        fresh = fresh if ON_GPU else fresh[:1]
        tried += fresh
        faults = list(check(fault_of, [key] * len(fresh), [table | {key: tile} for tile in fresh]))
        timed = [(time_of(tile), index) for index, tile in enumerate(fresh) if faults[index] is None]
        if not timed or min(timed)[0] > _GAIN * best:
            break
        best, table[key] = min(timed)[0], fresh[min(timed)[1]]
        if not ON_GPU:
            break
    return {"entry": key, "tried": len(tried), "ms before": before, "ms after": best, "tiles": json.dumps(table[key])}


def write(table: dict[str, Tiles], path: Path) -> None:
    entries = ",\n".join(f'  "{key}": {json.dumps(tile)}' for key, tile in sorted(table.items()))
    draft = path.with_suffix(".partial")
    draft.write_text(f'{{\n "tuned_on": {json.dumps(harness.machine()["device"])},\n "tiles": {{\n{entries}\n }}\n}}\n')
    draft.replace(path)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=420, help="start no new search after this long")
    parser.add_argument("--only", default="", help="tune the entries whose key holds this text")
    options = parser.parse_args()
    if not ON_GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    arch, deadline = tiles.arch_of(DEVICE), time.monotonic() + options.seconds
    table = dict(tiles.table(arch)["tiles"])
    # The gradient of the pixels is no part of training, so the trials do not time it.
    keys = [key for key in table if options.only in key and "dimages" not in key]
    keys.sort(key=lambda key: list(OPS).index(family(key)))
    keys.sort(key=lambda key: ("float" in key, key[-1].isdigit() and not key.endswith("/64"), "short" in key))
    if not ON_GPU:
        keys = list({family(key): key for key in reversed(keys)}.values())
    note = "" if ON_GPU else "No GPU: a rehearsal under the interpreter. Its times mean nothing, and no table is kept."
    report = Report("tune", options.out, note)
    report.save()
    with ProcessPoolExecutor(min(12, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        for key in keys:
            if time.monotonic() > deadline:
                report.skip(key, "out of time; run again with --only")
                continue
            report.add(tune(key, table, pool.map if ON_GPU else map, deadline))
            for folder in [options.out, tiles.FOLDER] if ON_GPU and not harness.NULL_GPU else [options.out]:
                write(table, folder / f"sm_{arch}.json")
    report.finish()


if __name__ == "__main__":
    main()
