"""A whole training step with HCS, and inference: the ladder from the official code to chvit, on every workload."""

import argparse
import contextlib
import gc
import itertools
import math
import statistics
import sys
import time
import traceback
from dataclasses import replace

import from_files
import harness
import torch
from compiling import NotAsLabelled
from harness import ON_GPU, Report, Row, Timing
from ladder import EAGER, RUNGS, VARIANTS, Bench, Setup, Step
from workloads import WORKLOADS, Workload

OURS, FROM_FILES = "5 chvit", "chvit train, from files"
WARM_UP_STEPS = 8  # To choose backends, compile and capture.


def absent(name: str, setup: Setup, compiles: bool) -> str | None:
    """Why a row is left out on a CPU."""
    if ON_GPU or name == OURS:
        return None
    if name.startswith("2") or setup.balanced or setup.pinned or setup.mode:
        return "it differs from the other rows only on a GPU"
    if setup.compiled and not compiles:
        return "compiling for a CPU takes minutes; add --compile"
    return None


def figures(bench: Bench, setup: Setup, training: bool, step: Step, rounds: list[float]) -> Row:
    timing, batch = Timing.of(rounds), bench.workload.batch
    rate = 1e3 * batch / timing.ms
    row = {"compiled": setup.compiled, "batch": batch, "ms": timing.ms, "spread": timing.spread, "images/s": rate}
    if ON_GPU and (setup.trainer or setup.mode):  # A replay allocates nothing: its memory is the graph's own pool.
        segments = torch.cuda.memory_snapshot()
        peak = sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0)) / 1e6
    else:
        peak = harness.peak_mb(lambda: step(bench.draws[-1]))
    return row | {"TFLOP/s": rate * bench.flops(setup, training) / 1e12, "peak MB": peak}


def one_round(bench: Bench, step: Step) -> float:
    """Mean milliseconds per step, over all the draws."""
    draws = iter(bench.draws)
    return statistics.mean(harness.time_calls(lambda: step(next(draws)), len(bench.draws)))


def warm_up(bench: Bench, step: Step) -> None:
    for _ in range(max(2, math.ceil(WARM_UP_STEPS / len(bench.draws)))):
        one_round(bench, step)


def release() -> None:
    """Forget the last row's graphs and memory."""
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def time_alone(workload: Workload, setup: Setup, training: bool, rounds: int) -> Row:
    """A rung that does not fit in memory runs at half the batch, as its users would run it."""
    while True:
        release()
        try:
            bench = Bench(workload)
            with bench.step(setup, training) as step:
                warm_up(bench, step)
                return figures(bench, setup, training, step, [one_round(bench, step) for _ in range(rounds)])
        except torch.OutOfMemoryError:
            if workload.batch == 1:
                raise
        workload = replace(workload, batch=workload.batch // 2)
        step = None  # type: ignore[assignment]


def time_in_turns(workload: Workload, setups: dict[str, Setup], training: bool, rounds: int) -> dict[str, Row]:
    """On a CPU the rows take turns, so that a slow spell of the machine falls on all alike."""
    release()
    bench = Bench(workload)
    with contextlib.ExitStack() as stack:
        steps = {name: stack.enter_context(bench.step(setup, training)) for name, setup in setups.items()}
        for name, step in steps.items():
            (warm_up if setups[name].compiled else one_round)(bench, step)
        times = [{name: one_round(bench, step) for name, step in steps.items()} for _ in range(rounds)]
        return {n: figures(bench, setups[n], training, step, [t[n] for t in times]) for n, step in steps.items()}


def time_from_files(workload: Workload, setup: Setup, toy: bool) -> Row:
    """`chvit train` on the work of rung 5. The first epoch, which compiles, does not count."""
    release()
    if not setup.balanced:
        workload = replace(workload, channels=len(Bench(workload).draws[0]))
    # Long epochs on a GPU, so that the batches read ahead during a checkpoint are a small share of one.
    steps, epochs = (4, 3) if toy else (200, 3) if ON_GPU else (8, 4)
    with from_files.files(workload, steps) as manifest:
        _, *steady = from_files.train(manifest, workload, steps, epochs, setup.compiled, ON_GPU, setup.balanced)
    timing = Timing.of([1e3 * workload.batch / epoch["images_per_second"] for epoch in steady])
    row = {"compiled": setup.compiled, "batch": workload.batch, "ms": timing.ms, "spread": timing.spread}
    waits = statistics.mean(epoch["data_wait"] for epoch in steady)
    return row | {"images/s": 1e3 * workload.batch / timing.ms, "data wait": waits}


def run(
    report: Report, workload: Workload, setups: dict[str, Setup], training: bool, options: argparse.Namespace
) -> bool:
    """Time these rows. False if one of chvit's, or one that has to be compiled, failed."""
    rounds, rows, passed = 1 if options.toy else options.rounds, {}, True
    steps = {name: setup for name, setup in setups.items() if name != FROM_FILES}
    found = {} if ON_GPU or time.monotonic() > options.deadline else time_in_turns(workload, steps, training, rounds)
    # The peer and chvit come first, so that a time limit cannot lose them.
    for name in sorted(setups, key=lambda name: name not in ("4 compiled", OURS, FROM_FILES)):
        label = {"workload": workload.name, "mode": "training" if training else "inference", "rung": name}
        if name not in found and time.monotonic() > options.deadline:
            report.skip(f"{workload.name}, {label['mode']}", f"out of time, from the row {name!r} on")
            break
        try:
            if name == FROM_FILES:
                row = time_from_files(workload, setups[name], options.toy)
            else:
                row = found.get(name) or time_alone(workload, setups[name], training, rounds)
        except Exception as failure:
            report.skip(", ".join(label.values()), harness.reason(failure))
            if isinstance(failure, NotAsLabelled) or setups[name].ours or setups[name] == RUNGS["4 compiled"]:
                traceback.print_exc()
                passed = False
            continue
        rows[name] = report.add(label | row)
        compare(rows, setups)
        if workload.name == "jump16" and training:
            set_targets(report, rows)
        report.save()
    return passed


def compare(rows: dict[str, Row], setups: dict[str, Setup]) -> None:
    best = max((row["images/s"] for name, row in rows.items() if not setups[name].ours), default=None)
    eager = next((row for name, row in rows.items() if setups[name] == EAGER), None)
    for name, row in rows.items():
        row["x best peer"] = best and row["images/s"] / best
        if name == FROM_FILES and OURS in rows:
            row["x bare step"] = row["images/s"] / rows[OURS]["images/s"]
        elif eager and setups[name].ours and name != FROM_FILES:
            row["x eager chvit"] = row["TFLOP/s"] / eager["TFLOP/s"]


def set_targets(report: Report, rows: dict[str, Row]) -> None:
    def ratio(ours: str, peer: str) -> float | None:
        """Against the fastest row whose name starts with `peer`."""
        peers = [row["images/s"] for name, row in rows.items() if name.startswith(peer)]
        return rows[ours]["images/s"] / max(peers) if ours in rows and peers else None

    report.targets.clear()
    report.target("chvit train from files, x the bare step", ratio(FROM_FILES, OURS), 0.9)
    if not ON_GPU:
        report.target("CPU step, x rung 3", ratio(OURS, "3"), 1.3)
        return
    report.target("jump16 with HCS, images/s", rows.get(OURS, {}).get("images/s"), 2500)
    for rung, goal in ("4", 1.5), ("2", 4.0), ("1", 10.0):
        report.target(f"jump16 with HCS, x rung {rung}", ratio(OURS, rung), goal)
    per_image = [rows[name]["peak MB"] / rows[name]["batch"] for name in (OURS, "2 bfloat16") if name in rows]
    share = per_image[0] / per_image[1] if len(per_image) == 2 else None
    report.target("peak memory, share of rung 2's", share, 0.25, at_most=True)


def profile(workload: Workload) -> None:
    """The kernels of chvit's step by time. It is not captured, so that each launch is an event of its own."""
    bench = Bench(workload)
    with bench.step(replace(RUNGS["5 chvit"], trainer=False), True) as step:
        (warm_up if ON_GPU else one_round)(bench, step)
        with torch.profiler.profile() as profiler:
            one_round(bench, step)
    kind = torch.autograd.DeviceType.CUDA if ON_GPU else torch.autograd.DeviceType.CPU
    times = {
        event.key[:90]: (event.self_device_time_total if ON_GPU else event.self_cpu_time_total, event.count)
        for event in profiler.key_averages()
        if event.device_type == kind
    }
    total, steps = sum(time for time, _ in times.values()), len(bench.draws)
    rows = [
        {"kernel": name, "ms per step": time / 1e3 / steps, "share": time / total, "calls per step": calls / steps}
        for name, (time, calls) in sorted(times.items(), key=lambda item: -item[1][0])[:25]
    ]
    print(f"{workload.name}: the kernels of a training step, by time\n\n{harness.markdown(rows)}\n")


def chosen_rows(report: Report, options: argparse.Namespace, training: bool, headline: bool) -> dict[str, Setup]:
    rows = dict(RUNGS)
    if options.compile:
        rows[OURS] = replace(rows[OURS], compiled=True, balanced=True)
    if not training:
        rows[OURS] = replace(rows[OURS], balanced=False, trainer=False)
    elif options.all or headline:
        rows |= {FROM_FILES: rows[OURS]} | VARIANTS
    setups = {}
    for name, setup in rows.items():
        if any(text in name for text in options.rows):
            if why := absent(OURS if name == FROM_FILES else name, setup, options.all or options.compile):
                report.skip(name, why)
            else:
                setups[name] = setup
    return setups


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=5 if ON_GPU else 3, help="timed rounds of each row")
    parser.add_argument("--rows", nargs="+", default=[""], help="only the rows whose name holds one of these texts")
    parser.add_argument("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    parser.add_argument("--batch", type=int, help="images per step, instead of the workload's")
    parser.add_argument("--all", action="store_true", help="every row on every workload, and full depth on a CPU")
    parser.add_argument("--compile", action="store_true", help="on a CPU, run rungs 4 and 5 as a GPU does: compiled")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no new row after this long")
    parser.add_argument("--profile", action="store_true", help="list the kernels of chvit's step by time, instead")
    options = parser.parse_args()
    options.deadline = time.monotonic() + options.seconds
    harness.choose_compiler(options.toy)
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    note = "Mean over HCS's channel counts." if ON_GPU else (
        "No GPU: this timed the torch backend in float32, on small batches with about half of the channels"
        + ("." if options.all else "; all but jump16 with 2 blocks, not 12.")
    )  # fmt: skip
    report, passed = Report("train_step", options.out, note), True
    for training, name in itertools.product([mode == "training" for mode in options.modes], options.workloads):
        workload = WORKLOADS[name].sized(options.toy)
        workload = replace(workload, batch=options.batch or workload.batch)
        if not (ON_GPU or options.all or name == "jump16"):
            workload = replace(workload, depth=2)
        if not options.profile:
            headline = "jump16" if "jump16" in options.workloads else options.workloads[0]
            setups = chosen_rows(report, options, training, name == headline)
            passed &= run(report, workload, setups, training, options)
        elif training:
            profile(workload)
    if not options.profile:
        report.finish()
        report.plot("workload", ["TFLOP/s", "peak MB"], "rung", "mode", bars=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
