"""`make gpu`: build, check, tune and time on a GPU, with the Python that is there and nothing installed.

Each job has its own process and time limit, and its results are written as they come. A stage is one of
build, parity, sanitize, tune and bench; `bench:NAME` runs one script.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import harness
import torch
from harness import ON_GPU, Row

ROOT = Path(__file__).resolve().parent.parent
STAGES = ("build", "parity", "sanitize", "tune", "bench")
KERNEL_TESTS = ["tests/kernels"]
MODEL_TESTS = ["tests/models", "tests/models/hierarchical", "tests/training/test_devices.py"]
# Seconds for each script, in the order of what matters most. The loader's needs packages that a GPU machine may lack.
SCRIPTS = {
    "train_step": 540, "attn_seq_len": 400, "scale_attn": 200, "patch_embed": 200, "layer_norm": 120,
    "scaling": 150, "hcs_balance": 150, "loader": 200,
}  # fmt: skip


class Job(NamedTuple):
    name: str
    command: list[str]
    seconds: int
    environment: dict[str, str] | None = None
    skipped: str | None = None


def jobs(stage: str, out: Path, toy: bool) -> Iterator[Job]:
    python, sizes = sys.executable, ["--toy"] if toy else []
    pytest = [python, "-m", "pytest", "-q", "--tb=short", "-rf"]
    stage, _, only = stage.partition(":")
    interpreter = None if ON_GPU else {"TRITON_INTERPRET": "1"}
    if stage == "build":
        arch = "{}{}".format(*torch.cuda.get_device_capability()) if ON_GPU else "90"
        where = ["--build-lib", str(out / "lib"), "--build-temp", str(out / "temp")] if toy else ["--inplace"]
        environment = {"CHVIT_BUILD_CUDA": "1", "CHVIT_CUDA_ARCHS": arch}
        yield Job("build", [python, "setup.py", "build_ext", *where], 240, environment, _lacks("nvcc"))
    elif stage == "parity":
        workers = ["-n", "8"] if ON_GPU and importlib.util.find_spec("xdist") else []
        chosen = ["-m", "kernel or gpu", *(["-k", "test_padding_is_zero"] if toy else [])]
        yield Job("parity", [*pytest, *workers, *chosen, *KERNEL_TESTS, *MODEL_TESTS], 570)
    elif stage == "sanitize":
        cases = [*pytest, "-m", "sanitize", *(["-k", "test_padding_is_zero"] if toy else []), *KERNEL_TESTS]
        for tool in "memcheck", "racecheck":
            sanitizer = [
                "compute-sanitizer",
                "--tool",
                tool,
                "--error-exitcode",
                "1",
                "--target-processes",
                "application-only",
            ]
            # Without the caching allocator, the bounds that memcheck sees are those of each tensor.
            environment, lacks = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}, _lacks(sanitizer[0]) if ON_GPU else None
            yield Job(f"sanitize-{tool}", [*(sanitizer if ON_GPU else []), *cases], 280, environment, lacks)
    elif stage == "tune":
        yield Job("tune", [python, "bench/tune.py", "--out", str(out), "--only", only, *sizes], 570, interpreter)
    else:
        for name, seconds in SCRIPTS.items():
            if only in ("", name):
                readers = name != "loader" or all(map(importlib.util.find_spec, ("tifffile", "imagecodecs", "pyarrow")))
                command = [python, f"bench/{name}.py", "--out", str(out), *sizes]
                yield Job(name, command, seconds, skipped=None if readers else "it needs the data extra")
        if only in ("", "profile"):
            yield Job("profile", [python, "bench/train_step.py", "--profile", "--workloads", "jump16", *sizes], 200)


def _lacks(program: str) -> str | None:
    return None if shutil.which(program) else f"{program} is not on the PATH"


def run(job: Job, out: Path) -> Row:
    if job.skipped:
        return {"job": job.name, "result": f"skipped: {job.skipped}", "seconds": 0}
    started, log = time.monotonic(), out / f"{job.name}.log"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"} | (job.environment or {})
    with log.open("w") as file:
        process = subprocess.Popen(
            job.command, cwd=ROOT, env=environment, stdout=file, stderr=file, start_new_session=True
        )
        try:
            code = process.wait(job.seconds)
            result = "passed" if code == 0 else f"FAILED with exit code {code}"
        except subprocess.TimeoutExpired:
            result = f"FAILED: stopped after {job.seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which would hold the GPU.
            process.wait()
    if result != "passed":
        print("\n".join(log.read_text(errors="replace").splitlines()[-25:]))
    return {"job": job.name, "result": result, "seconds": round(time.monotonic() - started)}


def page(out: Path, results: dict[str, Row], toy: bool) -> str:
    reports = [json.loads(path.read_text()) for name in SCRIPTS if (path := out / f"{name}.json").exists()]
    targets = [target for report in reports for target in report["targets"]]
    skipped = [f"- {what}: {why}" for report in reports for what, why in report["skipped"].items()]
    machine = harness.machine()
    parts = [
        f"# {machine['device']}",
        ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
        "A rehearsal at toy sizes: its figures mean nothing." if toy else "",
        harness.markdown(list(results.values())),
        harness.markdown(targets) if targets else "",
        "Not run:\n" + "\n".join(skipped) if skipped else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", default=list(STAGES))
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT") or "build/gpu"))
    parser.add_argument("--toy", action="store_true", help="rehearse at toy sizes; this needs no GPU")
    options = parser.parse_args()
    known = [*STAGES, *(f"bench:{name}" for name in (*SCRIPTS, "profile"))]
    if unknown := [stage for stage in options.stages if stage not in known and not stage.startswith("tune:")]:
        parser.error(f"there is no stage {unknown[0]}; choose from {', '.join(known)}")
    if not (ON_GPU or options.toy):
        parser.error("PyTorch sees no GPU; to rehearse on the CPU, run make gpu TOY=1")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    record = out / "jobs.json"  # Stages that ran alone, earlier, stay on the page.
    results, failed = json.loads(record.read_text()) if record.exists() else {}, False
    for job in (job for stage in options.stages for job in jobs(stage, out, options.toy)):
        results[job.name] = run(job, out)
        failed |= results[job.name]["result"].startswith("FAILED")
        print(f"{job.name}: {results[job.name]['result']}", flush=True)
        record.write_text(json.dumps(results, indent=1))
        (out / "summary.md").write_text(page(out, results, options.toy))
    print("\n" + page(out, results, options.toy))
    sys.exit(failed)


if __name__ == "__main__":
    main()
