"""Build, check, tune and time on a GPU, with the Python that is there and nothing installed.

The run has three parts of at most seven minutes, each useful if it is the last: first, tune and rest. These run alone
too, with seven minutes each: build, parity, sanitize, tune:TEXT, and bench:NAME, of which `bench` runs all.
"""

import time

STARTED = time.monotonic()  # The imports count towards the first part's time.

# ruff: noqa: E402

import argparse
import importlib.util
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from lib import ladder_row
from lib.gpu_jobs import ROOT, Job, Wave, run_part
from lib.gpu_results import Results
from lib.harness import DEVICE, NULL_GPU, ON_GPU
from lib.ladder import RUNGS, absent
from lib.op_cases import OPS

from chvit_kernels import tiles

PARTS = ("first", "tune", "rest")
SECONDS = 405  # for a part's jobs; the rest of the seven minutes is for stopping them and saving
FOLDERS = {"scaling": "cpu/", "hcs_balance": "cpu/", "loader": "commands/"}
BENCHES = ("train_step", "attn_seq_len", "accelerated", *OPS, *FOLDERS, "profile")
HEADLINE = "tests/tools/test_headline_shapes.py"
LARGE = "2_to_the_31 or fit_with_checkpointing"  # the tests that take up to 60 GB


class Schedule:
    """The jobs of each part. `scratch` takes what is not a result, and `patience` scales the timed rows' limits."""

    def __init__(self, toy: bool, scratch: Path, patience: float = 1.0) -> None:
        self.toy, self.scratch, self.patience = toy, scratch, patience
        self.rehearses = toy or NULL_GPU

    def waves(self, stage: str) -> list[Wave]:
        name, _, only = stage.partition(":")
        if name == "bench":
            return [Wave(0, [[self.bench(only)]])]
        if only:
            return [Wave(0, [[self.tiles(only)]])]
        return getattr(self, name)()

    def first(self) -> list[Wave]:
        names = [name for name, setup in RUNGS.items() if not absent(setup, compiles=False)]
        labels = [ladder_row.Label("jump16", "training", name) for name in names]
        materialised, others = ladder_row.waves(labels, ["--toy"] * self.toy, self.patience)
        checks = self.shared([[self.extension(), self.pytest("headline", [HEADLINE], runs=not NULL_GPU)]])
        return [materialised, others._replace(lanes=[*others.lanes, *checks])]

    def tune(self) -> list[Wave]:
        return [Wave(240, [[self.tiles("")]]), Wave(150, [[self.bench("attn_seq_len")]])]

    def rest(self) -> list[Wave]:
        (checks, large), sanitize = self.parity(), self.sanitize()[0]
        first, *others = checks.lanes
        # The ops that have a target. `bench` has the others.
        seconds = {"scale_attention": 20, "patch_embed": 35, "add_layer_norm": 20, "scaling": 20, "profile": 50}
        seconds |= {"train_step": 35, "loader": 15, "hcs_balance": 20}
        return [
            Wave(120, [[self.extension(), *first], *others]),
            Wave(70, [*large.lanes, *sanitize.lanes]),
            *(Wave(limit, [[self.bench(name)]]) for name, limit in seconds.items()),
        ]

    def build(self) -> list[Wave]:
        return [Wave(0, [[self.extension()]])]

    def parity(self) -> list[Wave]:
        files, marks = tests_marked("kernel", "gpu"), ["-m", "kernel or gpu", "-k"]
        with_extension = [file for file in files if "scale_attention" in file or "hierarchical" in file]
        others = [file for file in files if file not in with_extension]
        lanes = [
            [self.pytest("parity-cuda", [*with_extension, *marks, f"not ({LARGE})"], workers=4)],
            [self.pytest("parity", [*others, *marks, f"not ({LARGE})"], workers=10)],
        ]
        return [
            Wave(270, self.shared(lanes)),
            Wave(120, self.shared([[self.pytest("large", [*files, *marks, LARGE])]])),
        ]

    def sanitize(self) -> list[Wave]:
        lanes = []
        for tool in "memcheck", "racecheck":
            job = self.pytest(f"sanitize-{tool}", [*tests_marked("sanitize"), "-m", "sanitize"])
            if ON_GPU and not NULL_GPU:
                sanitizer = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1"]
                command = [*sanitizer, "--target-processes=application-only", *job.command]
                # Without the caching allocator, the bounds that memcheck sees are those of each tensor.
                job = Job(job.name, command, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, _lacks(sanitizer[0]))
            lanes.append([job])
        return [Wave(0, self.shared(lanes))]

    def extension(self) -> Job:
        folders = ["--build-lib", str(self.scratch / "lib"), "--build-temp", str(self.scratch / "temp")]
        command = [sys.executable, "setup.py", "build_ext", *(folders if self.rehearses else ["--inplace"])]
        environment = {"CHVIT_BUILD_CUDA": "1", "CHVIT_CUDA_ARCHS": str(tiles.arch_of(DEVICE))}
        return Job("build", command, environment, _lacks("nvcc"))

    def tiles(self, only: str) -> Job:
        job = self.script("tune", "tune", "--only", only, "--seconds", "{seconds}", margin=50)
        return job if ON_GPU else job._replace(environment={"TRITON_INTERPRET": "1"})

    def bench(self, name: str) -> Job:
        if name == "profile":
            return self.script(name, "train_step", "--profile", "--workloads", "jump16")
        if name == "train_step":  # `first` has the headline; the other workloads go before its variants.
            workloads = ["--workloads", "so2sat", "camelyon", "jump8", "jump16"]
            return self.script(name, name, *workloads, "--seconds", "{seconds}", margin=12)
        if name == "attn_seq_len" and not self.toy:  # the batches of `jump16` and `jump8`
            return self.script(name, name, "--hcs", "--channels", "8", "--lengths", "1569,6273", "--tokens", "56512")
        if name in OPS:
            return self.script(name, "ops", "--op", name)
        return self.script(name, FOLDERS.get(name, "") + name)

    def script(self, name: str, script: str, *arguments: str, margin: float = 0) -> Job:
        sizes = ["--toy"] if self.toy else []
        return Job(name, [sys.executable, f"bench/{script}.py", "--out", "{out}", *sizes, *arguments], margin=margin)

    def pytest(self, name: str, arguments: list[str], workers: int = 0, runs: bool = False) -> Job:
        """A rehearsal only collects the tests, unless the job `runs` them. On a CPU they are `make test`'s work, and
        the null GPU has no values to check."""
        command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "-rfEs", *arguments]
        if self.rehearses and not runs:
            return Job(name, [*command, "--collect-only"])
        parallel = workers and ON_GPU and importlib.util.find_spec("xdist")
        return Job(name, [*command, *(["-n", str(workers)] if parallel else [])])

    def shared(self, lanes: list[list[Job]]) -> list[list[Job]]:
        """These share the GPU, so the backends that they time and choose must not be remembered."""
        cache = {"CHVIT_CACHE_DIR": str(self.scratch / "choices")}
        return [[job._replace(environment={**job.environment, **cache}) for job in lane] for lane in lanes]


def tests_marked(*marks: str) -> list[str]:
    """Only these files are collected: others may import readers that a GPU machine lacks."""
    texts = {str(path.relative_to(ROOT)): path.read_text() for path in sorted(ROOT.glob("tests/**/test_*.py"))}
    return [name for name, text in texts.items() if name != HEADLINE and any(f"mark.{m}" in text for m in marks)]


def _lacks(program: str) -> str | None:
    return None if shutil.which(program) else f"{program} is not on the PATH"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT") or "build/gpu"))
    parser.add_argument("--toy", action="store_true", help="rehearse at toy sizes; this needs no GPU")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the time of each part's jobs")
    options = parser.parse_args()
    benches = [f"bench:{name}" for name in BENCHES]
    stages = [one for stage in options.stages for one in (benches if stage == "bench" else [stage])]
    known = [*PARTS, "build", "parity", "sanitize", "bench", *benches]
    if unknown := [stage for stage in stages if stage not in known and not stage.startswith("tune:")]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(known)}")
    if not (ON_GPU or options.toy):
        parser.error("PyTorch sees no GPU; to rehearse on the CPU, add --toy, or run make gpu TOY=1")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as scratch:
        results, started = Results(options.out, Path(work), options.toy), STARTED
        for stage in stages:
            waves = Schedule(options.toy, Path(scratch), options.seconds / SECONDS).waves(stage)
            results.expect([job for wave in waves for lane in wave.lanes for job in lane])
            try:
                run_part(waves, started + options.seconds, Path(work), results.add)
            finally:
                results.save()
            started = time.monotonic()
        print("\n" + results.page())
    sys.exit(results.failed)


if __name__ == "__main__":
    main()
