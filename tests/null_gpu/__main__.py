"""Runs Python on the null GPU. The status is Python's own, or 1 if that is 0 and some process broke a rule."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.null_gpu.building import HERE, LIBRARY, ROOT, driver_folder


def parse(arguments):
    """Our options, and those of Python, which begin at the first word that is not ours."""
    parser = argparse.ArgumentParser("python -m tests.null_gpu", usage="%(prog)s [options] (SCRIPT | -m MODULE) ...")
    parser.add_argument("--arch", default="90", help="as 90; or a list, as 90,80, for cards of several kinds")
    parser.add_argument("--gpus", type=int, default=1, help="how many cards of each kind")
    ours = 0
    while ours < len(arguments) and arguments[ours].startswith("--"):
        ours += 1 if "=" in arguments[ours] else 2
    options = parser.parse_args(arguments[:ours])
    if not all(arch.isdigit() for arch in options.arch.split(",")):
        parser.error(f"--arch is {options.arch!r}; it needs numbers, as 90")
    if not arguments[ours:]:
        parser.error("name a script, or a module after -m")
    return options, arguments[ours:]


def environment(archs, scratch):
    driver = driver_folder()
    compiled = driver.parent  # What is compiled and tuned here is kept apart from a real GPU's.
    variables = os.environ | {
        "NULL_GPU_ARCHS": ",".join(archs),
        "NULL_GPU_BROKEN_RULES": str(scratch / "broken_rules"),
        "CHVIT_CACHE_DIR": str(scratch / "chvit"),  # The chooser's verdicts mean nothing, so none outlives the run.
        "TRITON_LIBCUDA_PATH": str(driver),
        "TRITON_CACHE_DIR": str(compiled / "triton"),
        "TRITON_DISABLE_LINE_INFO": "1",  # Line tables change no instruction, and take time.
        "TORCHINDUCTOR_CACHE_DIR": str(compiled / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(compiled),
    }
    variables.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    ahead = {"LD_PRELOAD": [driver / LIBRARY], "LD_LIBRARY_PATH": [driver], "PYTHONPATH": [HERE / "startup", ROOT]}
    for name, paths in ahead.items():
        variables[name] = os.pathsep.join(map(str, filter(None, [*paths, os.environ.get(name)])))
    for name in "TRITON_INTERPRET", "CHVIT_DEBUG", "CUDA_VISIBLE_DEVICES":
        variables.pop(name, None)
    return variables


def main():
    options, arguments = parse(sys.argv[1:])
    archs = [arch for arch in options.arch.split(",") for _ in range(options.gpus)]
    with tempfile.TemporaryDirectory(prefix="null-gpu-") as scratch:
        variables = environment(archs, Path(scratch))
        report = Path(variables["NULL_GPU_BROKEN_RULES"])
        report.touch()
        with subprocess.Popen([sys.executable, *arguments], env=variables) as python:
            signal.signal(signal.SIGTERM, lambda *_: python.terminate())
            status = python.wait()
        broken = Counter(report.read_text().splitlines())
    for rule, times in broken.items():
        print(f"null GPU: broken {times} time(s): {rule}", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
