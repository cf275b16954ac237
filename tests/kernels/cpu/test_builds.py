"""The CPU kernels' source under the sanitizers, with another compiler, and for ARM."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.kernels.cpu.sets import SETS

pytestmark = pytest.mark.slow
SOURCES = Path(__file__).parents[3] / "csrc" / "cpu"
FLAGS = {"avx512": ["-mavx512f", "-mavx512dq", "-mfma"], "avx2": ["-mavx2", "-mfma"], "baseline": []}


def check(folder, compiler, name, *flags, through=()):
    if missing := [program for program in (compiler, *through[:1]) if shutil.which(program) is None]:
        pytest.skip(f"needs {' and '.join(missing)}")
    files = Path(__file__).with_name("driver.cpp"), SOURCES / "kernels.cpp", SOURCES / "threads.cpp"
    common = "-std=c++17", "-O1", "-Wall", "-Werror", "-pthread", f"-I{SOURCES}", f"-DCHVIT_SET={name}"
    for command in (
        [compiler, *common, *FLAGS[name], *flags, *files, "-ldl", "-o", folder / "driver"],
        [*through, folder / "driver"],
    ):
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    assert done.stdout == "212 results are right\n"


def test_no_access_is_out_of_bounds(tmp_path):
    """The widest vectors reach furthest."""
    check(tmp_path, "g++", SETS[0], "-Og", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def test_threads_do_not_race(tmp_path):
    # ThreadSanitizer cannot place its shadow memory among the random addresses of a recent Linux.
    check(tmp_path, "g++", "baseline", "-fsanitize=thread", through=["setarch", platform.machine(), "-R"])


def test_clang(tmp_path):
    check(tmp_path, "clang++", SETS[0])


def test_neon_on_an_emulator(tmp_path):
    check(tmp_path, "aarch64-linux-gnu-g++", "baseline", "-O2", "-static", through=["qemu-aarch64"])
