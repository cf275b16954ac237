"""A whole training step with HCS, and inference: the ladder from the official code to chvit, on every workload."""

import argparse
import contextlib
import itertools
import math
import sys
import time
from dataclasses import replace

import torch
from lib import from_files, harness, ladder, ladder_ratios, ladder_row
from lib.gpu_jobs import OUT_OF_TIME, Job, run_part
from lib.harness import ON_GPU, Report, Row
from lib.ladder import FROM_FILES, OURS, RUNGS, VARIANTS, Bench, absent
from lib.ladder_row import Label, figures, labelled, one_round, warm_up
from lib.workloads import WORKLOADS, Workload


def add(report: Report, rows: list[Row]) -> None:
    report.rows = ladder_ratios.compared(report.rows + rows)
    report.targets = ladder_ratios.targets(report.rows)
    report.save()


def time_as_jobs(report: Report, labels: list[Label], options: argparse.Namespace) -> bool:
    """On a GPU each row has a process of its own. False if one failed, other than by the end of --seconds."""
    folder, failed = options.out / "rows", []
    flags = [
        f"--rounds={options.rounds}",
        *[f"--batch={options.batch}"] * bool(options.batch),
        *["--toy"] * options.toy,
    ]

    def finished(job: Job, result: str, _: float) -> None:
        if result == "passed":
            add(report, ladder_row.saved(folder / job.name))
        elif result.startswith(OUT_OF_TIME):
            report.skip(job.name, "out of time")
        else:
            failed.append(job)
            report.skip(job.name, f"{result}; see {folder / job.name / 'log.txt'}")

    # The first wave would otherwise take all of a short run.
    waves = ladder_row.waves(labels, flags, patience=4 + options.rounds / 10)
    share = min(1, options.seconds / sum(wave.seconds for wave in waves))
    run_part([wave._replace(seconds=share * wave.seconds) for wave in waves], options.deadline, folder, finished)
    return not failed


def time_in_turns(report: Report, workload: Workload, labels: list[Label], options: argparse.Namespace) -> None:
    """On a CPU the rows of a workload take turns, so that a slow spell of the machine falls on all alike."""
    setups = {label: label.setup for label in labels}
    for label, setup in setups.items():
        if options.compile and label.rung in (OURS, FROM_FILES):
            setups[label] = replace(setup, compiled=True, hcs="balanced" if setup.trainer else None)
    torch.compiler.reset()
    bench, training = Bench(workload), labels[0].mode == "training"
    with contextlib.ExitStack() as stack:
        steps = {
            label: stack.enter_context(bench.step(setup, training))
            for label, setup in setups.items()
            if not setup.from_files
        }
        for label, step in steps.items():
            bench.check(setups[label])
            (warm_up if setups[label].compiled else one_round)(bench, step)
        times = [{label: one_round(bench, step) for label, step in steps.items()} for _ in range(options.rounds)]
        rows = [
            labelled(label, setups[label]) | figures(bench, setups[label], training, step, [t[label] for t in times])
            for label, step in steps.items()
        ]
    add(report, rows)
    for label in setups.keys() - steps.keys():
        add(report, [labelled(label, setups[label]) | from_files.measure(workload, setups[label], options.toy)])


def profile(workload: Workload) -> None:
    """The kernels of chvit's step by time. It is not captured, so that each launch is an event of its own."""
    bench = Bench(workload)
    with bench.step(replace(RUNGS[OURS], trainer=False), True) as step:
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


def chosen_rows(report: Report, options: argparse.Namespace, workload: str, mode: str) -> list[Label]:
    headline = "jump16" if "jump16" in options.workloads else options.workloads[0]
    labels = []
    for name, setup in ladder.setups(mode == "training").items():
        wanted = options.all or workload == headline or not (name in VARIANTS or setup.from_files)
        if wanted and any(text in name for text in options.rows):
            if why := absent(setup, options.all or options.compile):
                report.skip(name, why)
            else:
                labels.append(Label(workload, mode, name))
    return labels


def sized(name: str, options: argparse.Namespace) -> Workload:
    workload = WORKLOADS[name].sized(options.toy)
    depth = workload.depth if ON_GPU or options.all or name == "jump16" else 2
    return replace(workload, batch=options.batch or workload.batch, depth=depth)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=ladder_row.ROUNDS, help="timed rounds of each row")
    parser.add_argument("--rows", nargs="+", default=[""], help="only the rows whose name holds one of these texts")
    parser.add_argument("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    parser.add_argument("--batch", type=int, help="images per step, instead of the workload's")
    parser.add_argument("--all", action="store_true", help="every row on every workload, and full depth on a CPU")
    parser.add_argument("--compile", action="store_true", help="on a CPU, run rungs 4 and 5 as a GPU does: compiled")
    parser.add_argument("--seconds", type=float, default=math.inf, help="leave out the rows that would end later")
    parser.add_argument("--profile", action="store_true", help="list the kernels of chvit's step by time, instead")
    options = parser.parse_args()
    options.deadline = time.monotonic() + options.seconds
    options.rounds = 1 if options.toy else options.rounds
    torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    if options.profile:
        for name in options.workloads:
            profile(sized(name, options))
        return
    note = "Mean over HCS's channel counts." if ON_GPU else (
        "No GPU: this timed float32, on small batches with about half of the channels"
        + ("." if options.all else "; all but jump16 with 2 blocks, not 12.")
    )  # fmt: skip
    report, passed = Report("train_step", options.out, note), True
    groups = [chosen_rows(report, options, name, mode) for mode in options.modes for name in options.workloads]
    if ON_GPU:
        passed = time_as_jobs(report, list(itertools.chain(*groups)), options)
    else:
        for labels in filter(None, groups):
            if time.monotonic() > options.deadline:
                report.skip(f"{labels[0].workload}, {labels[0].mode}", "out of time")
            else:
                time_in_turns(report, sized(labels[0].workload, options), labels, options)
    report.finish()
    report.plot("workload", ["TFLOP/s", "peak MB"], "rung", "mode", bars=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
