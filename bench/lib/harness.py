"""What every benchmark shares: options, timing, peak memory, the table, the JSON file and the plot."""

import argparse
import importlib.metadata
import itertools
import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

# The scripts run from a bare checkout too, where nothing is installed.
sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
Row = dict[str, Any]
# The tests' stand-in for a GPU runs all of the host's code and no kernel, so every value reads as zero.
NULL_GPU = ON_GPU and torch.cuda.get_device_name().startswith("Null")
NULL_NOTE = "A rehearsal on the null GPU: no kernel ran, no value was checked, and its figures mean nothing."


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--out", type=Path, default=Path("build/bench"), help="folder for the results")
    options.add_argument("--toy", action="store_true", help="tiny sizes, to rehearse the script")
    return options


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    for package in ("triton", "flash-attn"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name() if ON_GPU else f"{processor()}, {threads} thread{'s' * (threads > 1)}"
    command = " ".join(["python", *sys.argv])
    return {"device": name, "gpu": ON_GPU and not NULL_GPU, "versions": versions, "command": command}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


@dataclass(frozen=True)
class Timing:
    """The median in milliseconds, and the interquartile range as a fraction of it."""

    ms: float
    spread: float
    runs: int

    @classmethod
    def of(cls, times: Sequence[float]) -> "Timing":
        low, median, high = statistics.quantiles(times, n=4, method="inclusive") if len(times) > 1 else [times[0]] * 3
        return cls(median, (high - low) / median, len(times))

    def per_batch(self, images: int) -> Row:
        return {"batch": images, "ms": self.ms, "spread": self.spread, "images/s": 1e3 * images / self.ms}


def time_calls(run: Callable[[], Any], calls: int) -> list[float]:
    """Milliseconds of each of `calls` calls: by device events on a GPU, with no wait between the calls."""
    if not ON_GPU:
        marks = [time.perf_counter()]
        for _ in range(calls):
            run()
            marks.append(time.perf_counter())
        return [1e3 * (end - start) for start, end in itertools.pairwise(marks)]
    events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
    events[0].record()
    for event in events[1:]:
        run()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def measure(run: Callable[[], Any], seconds: float = 0.25, warmup: int = 3 if ON_GPU else 1) -> Timing:
    """Warm up, then time `run` for about `seconds`, and three times at the least."""
    once = time_calls(run, warmup)[-1]
    return Timing.of(time_calls(run, min(200, max(3, int(1e3 * seconds / max(once, 1e-3))))))


def in_turns(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """The milliseconds of each run in each round. On the null GPU they are the host's, over all its threads."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for turn in range(rounds):
        for name in list(runs)[:: -1 if turn % 2 else 1]:
            if NULL_GPU:
                start = time.process_time()
                runs[name]()
            times[name] += [1e3 * (time.process_time() - start)] if NULL_GPU else time_calls(runs[name], 1)
    return times


def ratio(name: str, theirs: Sequence[float], ours: Sequence[float]) -> Row:
    """How many times as fast: the median of the rounds' ratios, with its quartiles."""
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    low, median, high = statistics.quantiles(ratios * 2 if len(ratios) == 1 else ratios, n=4, method="inclusive")
    return {name: median, "quartiles": f"{low:.2f} to {high:.2f}"}


def trainer(model: nn.Module, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """A step of fused AdamW that gives the features. Its rate is 0, so that models keep the same weights."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        features = call()
        features[..., 0].sum().backward()
        optimizer.step()
        return features.detach()

    return step


def copies_past_the_cache(nbytes: int) -> int:
    """How many inputs of `nbytes` must take turns for none to be in the cache still."""
    cache = 2 * torch.cuda.get_device_properties(DEVICE).L2_cache_size if ON_GPU else 32 << 20
    return min(32, 1 + cache // max(nbytes, 1))


def rotating(make: Callable[[], Any], nbytes: int) -> Iterator[Any]:
    """Endless inputs from `make`, of `nbytes` each, none of them from the cache."""
    return itertools.cycle([make() for _ in range(copies_past_the_cache(nbytes))])


def peak_mb(run: Callable[[], Any]) -> float:
    """The most tensor memory that one call holds, beyond what was held before it."""
    if ON_GPU:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = profile.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
    return max(itertools.accumulate((nbytes for _, nbytes in changes), initial=0)) / 1e6


def copy_gb_per_s(toy: bool = False) -> float:
    """The bandwidth of a large copy, counting bytes read and bytes written."""
    source = torch.randn(1 << (16 if toy else 28 if ON_GPU else 25), device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / measure(lambda: target.copy_(source), 0.02 if toy else 0.25).ms / 1e6


def matmul_tflop_per_s(toy: bool = False) -> float:
    size = 64 if toy else 8192 if ON_GPU else 1024
    a = torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    return 2 * size**3 / measure(lambda: a @ a, 0.02 if toy else 0.25).ms / 1e9


def check_close(got: Tensor, expected: Tensor, tolerance: float = 3e-2 if ON_GPU else 1e-4) -> None:
    """Refuse to time a wrong result."""
    error = ((got.double() - expected.double()).norm() / expected.double().norm()).item()
    if not (error <= tolerance or NULL_GPU):
        raise ArithmeticError(f"wrong result: relative error {error:.1e}")


def reason(failure: BaseException) -> str:
    """Why a peer could not run, in one line."""
    return f"{type(failure).__name__}: {(str(failure).strip().splitlines() or [''])[0][:160]}"


def markdown(rows: Sequence[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    cells = [columns, *([_cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(len(line[i]) for line in cells) for i in range(len(columns))]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return "" if value is None else str(value)


def beside_target(what: str, measured: float | None, goal: float | None, at_most: bool = False) -> Row:
    """None stands for a figure that could not be measured, or for one that has no target."""
    met = None if measured is None or goal is None or NULL_GPU else measured <= goal if at_most else measured >= goal
    return {"what": what, "measured": measured, "target": goal, "met": met}


@dataclass
class Report:
    """A benchmark's rows. The JSON file is written again with each one, so a crash loses none."""

    name: str
    out: Path
    note: str = ""
    rows: list[Row] = field(default_factory=list)
    targets: list[Row] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if NULL_GPU:
            self.note = f"{NULL_NOTE} {self.note}".strip()

    def add(self, row: Row) -> Row:
        self.rows.append(row)
        self.save()
        return row

    def skip(self, what: str, why: str) -> None:
        self.skipped.setdefault(what, why)

    def target(self, what: str, measured: float | None, goal: float, at_most: bool = False) -> None:
        self.targets.append(beside_target(what, measured, goal, at_most))

    def save(self) -> None:
        self.out.mkdir(parents=True, exist_ok=True)
        content = {**machine(), "note": self.note, "rows": self.rows, "targets": self.targets, "skipped": self.skipped}
        draft = self.out / f"{self.name}.json.partial"
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(self.out / f"{self.name}.json")

    def finish(self) -> None:
        self.save()
        print(f"{self.name} on {machine()['device']}. {self.note}\n\n{markdown(self.rows)}\n")
        if self.targets:
            print(markdown(self.targets) + "\n")
        for what, why in self.skipped.items():
            print(f"not run: {what}: {why}")
        print(f"saved in {self.out / self.name}.json")

    def plot(self, x: str, ys: Sequence[str], line: str, panel: str | None = None, bars: bool = False) -> None:
        """From the saved JSON: a row of axes per entry of `ys`, a column per value of `panel`, a series per `line`."""
        try:
            from matplotlib.figure import Figure
        except ImportError:
            print('no plot: it needs matplotlib, from pip install ".[plot]"')
            return
        self.save()
        saved = json.loads((self.out / f"{self.name}.json").read_text())
        panels = list(dict.fromkeys(row.get(panel) for row in saved["rows"])) or [None]
        series = list(dict.fromkeys(row[line] for row in saved["rows"]))
        figure = Figure(figsize=(2 + 4.5 * len(panels), 3.6 * len(ys)), layout="constrained")
        grid = figure.subplots(len(ys), len(panels), squeeze=False).flat
        legend = {}
        for axes, (y, title) in zip(grid, itertools.product(ys, panels), strict=True):
            rows = [row for row in saved["rows"] if row.get(panel) == title and row.get(y) is not None]
            places = list(dict.fromkeys(row[x] for row in rows))
            for index, name in enumerate(series):
                points = [(row[x], row[y]) for row in rows if row[line] == name]
                if points and bars:
                    at = [places.index(place) + (index + 0.5) * 0.8 / len(series) - 0.4 for place, _ in points]
                    legend[name] = axes.bar(at, [value for _, value in points], 0.8 / len(series), color=f"C{index}")
                    axes.set_xticks(range(len(places)), map(str, places))
                elif points:
                    (legend[name],) = axes.plot(*zip(*points, strict=True), marker="o", color=f"C{index}")
                    axes.set_xscale("log", base=2)
            axes.set(xlabel=x, ylabel=y, title=title or "")
            axes.set_ylim(bottom=0)
        figure.legend(legend.values(), legend.keys(), loc="outside right center", fontsize="small")
        figure.suptitle(saved["device"])
        figure.savefig(self.out / f"{self.name}.png", dpi=100)
