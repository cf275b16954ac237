"""One row of the ladder, as a job of its own: it compiles beside the other rows, and is timed in its turn."""

import gc
import json
import math
import re
import statistics
import sys
import time
import traceback
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch._inductor.config

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import from_files, harness, ladder
from lib.gpu_jobs import Job, Wave, wait_for_turn
from lib.harness import NULL_GPU, ON_GPU, Report, Row, Timing
from lib.ladder import Bench, Setup, Step
from lib.workloads import WORKLOADS, Workload

from chvit.data.parallel import usable_cores
from chvit_kernels import use_backend

ROUNDS = 1 if NULL_GPU else 5 if ON_GPU else 3
_WARM_UP_STEPS = 8  # to choose backends and capture
_WARM_UP_ROUNDS = 3  # Inductor runs each shape once, then records it, then replays it.
_BYTES_PER_JOB = 7e9  # of the GPU's memory: what a row holds outside its turn, and its share of the timed row's


class Label(NamedTuple):
    workload: str
    mode: str
    rung: str

    @property
    def setup(self) -> Setup:
        return ladder.setups(self.mode == "training")[self.rung]

    @property
    def job(self) -> str:
        return re.sub(r"\W+", "-", " ".join(self))


def waves(labels: Iterable[Label], flags: list[str], patience: float = 1.0) -> tuple[Wave, Wave]:
    """The rows as jobs. Materialised attention fills the GPU's memory, so those rows come first and by themselves."""

    def lanes(sdpa: bool) -> list[list[Job]]:
        return [[job(label)] for label in in_order if label.setup.sdpa == sdpa]

    def job(label: Label) -> Job:
        command = [sys.executable, __file__, *label, "--out", "{out}", *flags]
        return Job(label.job, command, turn=patience * _turn_seconds(label.setup))

    in_order = sorted(labels, key=lambda label: label.setup.compiled)
    room = torch.cuda.get_device_properties(harness.DEVICE).total_memory / _BYTES_PER_JOB if ON_GPU else math.inf
    width = int(max(1, min(usable_cores(), room)))
    return Wave(60, lanes(sdpa=False), width), Wave(330, lanes(sdpa=True), width)


def _turn_seconds(setup: Setup) -> float:
    """About three times what a turn should take, so that a row which hangs leaves time for the others."""
    if setup.descent:
        return 300
    if setup.from_files:  # It runs 600 steps twice.
        return 120
    return 60 if setup.ours else 30  # chvit times its backends.


def saved(folder: Path) -> list[Row]:
    """The row that a job left in its folder, if it finished."""
    return json.loads(path.read_text())["rows"] if (path := folder / "row.json").exists() else []


def one_round(bench: Bench, step: Step) -> float:
    """Mean milliseconds per step, over all the draws."""
    draws = iter(bench.draws)
    return statistics.mean(harness.time_calls(lambda: step(next(draws)), len(bench.draws)))


def warm_up(bench: Bench, step: Step) -> None:
    step(bench.draws[len(bench.draws) // 2])  # Inductor tunes its kernels for the first size that it sees.
    for _ in range(max(_WARM_UP_ROUNDS, math.ceil(_WARM_UP_STEPS / len(bench.draws)))):
        one_round(bench, step)


def figures(bench: Bench, setup: Setup, training: bool, step: Step, rounds: list[float]) -> Row:
    row = Timing.of(rounds).per_batch(bench.workload.batch)
    if setup.captured:  # A replay allocates nothing: its memory is the graph's own pool.
        segments = torch.cuda.memory_snapshot()
        peak = sum(segment["total_size"] for segment in segments if tuple(segment["segment_pool_id"]) != (0, 0)) / 1e6
    else:
        peak = harness.peak_mb(lambda: step(bench.draws[-1]))
    return row | {"TFLOP/s": row["images/s"] * bench.flops(setup, training) / 1e12, "peak MB": peak}


def labelled(label: Label, setup: Setup) -> Row:
    return label._asdict() | {"compiled": setup.compiled, "captured": setup.captured}


def _load_kernels(workload: Workload, setup: Setup, training: bool) -> None:
    """Run two blocks eagerly, so that Triton's compiling and cuDNN's planning do not use up the turn.

    The backend is named, since chvit must not time its backends while other jobs share the GPU.
    """
    bench, eager = Bench(replace(workload, depth=2)), replace(setup, compiled=False, mode=None, trainer=False)
    try:
        with use_backend("triton"), bench.step(eager, training) as step:
            one_round(bench, step)
            bench.check(eager)
    except Exception:  # The row itself may do without the kernel that failed.
        traceback.print_exc()


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def _time_steps(workload: Workload, setup: Setup, training: bool, rounds: int) -> Row:
    bench = Bench(workload)
    with bench.step(setup, training) as step:
        warm_up(bench, step)
        bench.check(setup)
        return figures(bench, setup, training, step, [one_round(bench, step) for _ in range(rounds)])


def _measure(workload: Workload, setup: Setup, training: bool, rounds: int) -> Row:
    """A rung that does not fit in memory runs at half the batch, as its users would run it."""
    while True:
        try:
            return _time_steps(workload, setup, training, rounds)
        except torch.OutOfMemoryError:
            if workload.batch == 1 or setup.compiled:
                raise
        workload = replace(workload, batch=workload.batch // 2)
        _release()


def _wait_for_turn() -> None:
    print(f"Ready for its turn after {time.process_time():.0f} s of this process's CPU time.")
    wait_for_turn()


def _wait_when_compiled() -> list[str]:
    """Make this process wait for its turn between compiling a step and first running it, which is when Inductor and
    chvit time their kernels. The list that it returns grows with each compilation."""
    compilations: list[str] = []

    def compiled(event: Any) -> None:
        if event.callback_trigger.name in ("DYNAMO", "LAZY_BACKWARD"):
            compilations.append(event.compile_id)
            _wait_for_turn()

    torch._dynamo.on_compile_end(compiled)
    torch._functorch.config.force_non_lazy_backward_lowering = True  # type: ignore[attr-defined]
    return compilations


def main() -> None:
    parser = harness.parser(__doc__)
    for name in Label._fields:
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--batch", type=int)
    options = parser.parse_args()
    label = Label(options.workload, options.mode, options.rung)
    workload, setup, training = WORKLOADS[label.workload].sized(options.toy), label.setup, label.mode == "training"
    workload = replace(workload, batch=options.batch or workload.batch)
    if not setup.from_files:  # The command keeps its own default.
        torch.set_float32_matmul_precision("high" if ON_GPU else "highest")
    if not setup.ours:
        # Inductor fuses the norms' backward pass from a size on that one channel just misses, and would compile again.
        torch._inductor.config.triton.mix_order_reduction_non_strict_mode = True
    if NULL_GPU:  # Which candidate wins means nothing there, and each takes half a second to compile.
        torch._inductor.config.test_configs.max_mm_configs = 1
    compilations = _wait_when_compiled()
    if ON_GPU and setup.sdpa:
        _load_kernels(workload, setup, training)
        _release()
    if not setup.compiled:
        _wait_for_turn()
    if setup.from_files:
        row = from_files.measure(workload, setup, options.toy)
    else:
        row = _measure(workload, setup, training, options.rounds)
    report = Report("row", options.out)
    report.add(labelled(label, setup) | {"compilations": len(compilations)} | row)
    report.finish()
    print(f"Done after {time.process_time():.0f} s.")


if __name__ == "__main__":
    main()
