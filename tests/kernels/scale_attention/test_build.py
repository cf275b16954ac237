"""setup.py, and what nvcc makes of the kernels."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from chvit_kernels.scale_attention import cuda

ROOT = Path(__file__).parents[3]
KERNELS = 2 * 3 * 5  # passes x dtypes x tile counts
needs_nvcc = pytest.mark.skipif(shutil.which("nvcc") is None, reason="needs nvcc")


def build(folder, **settings):
    """Run a copy of the project's build in `folder`. The CPU's kernels find no compiler, which must not stop it."""
    if not (folder / "csrc").exists():
        shutil.copytree(ROOT / "csrc", folder / "csrc")
    shutil.copy(ROOT / "setup.py", folder)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("CHVIT_", "CUDA_HOME"))}
    environment |= dict.fromkeys(["CC", "CXX"], "no-such-compiler")
    command = [sys.executable, "setup.py", "build_ext", "--build-lib=lib", "--build-temp=temp"]
    done = subprocess.run(command, cwd=folder, env=environment | settings, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    listed = subprocess.run(["nvcc", "--list-gpu-code"], capture_output=True, text=True, check=True).stdout
    archs, folder = {80, 90, max(map(int, re.findall(r"sm_(\d+)", listed)))}, tmp_path_factory.mktemp("build")
    status, log = build(folder, CHVIT_CUDA_ARCHS=";".join(map(str, archs)), CHVIT_NVCC_FLAGS="-Xptxas -v --keep")
    assert status == 0, log
    return folder, archs, log


@pytest.mark.slow
@needs_nvcc
def test_the_extension(built):
    """One test, so that parallel test processes do not each pay for the build."""
    folder, archs, log = built
    warnings = [line for line in log[log.index("ninja: Entering") :].splitlines() if "warning" in line.lower()]
    assert len(warnings) == 1 and "no-such-compiler" in warnings[0], warnings
    reports = re.findall(r"entry function '\w+' for 'sm_(\d+)'.*?(\d+) bytes stack frame, (\d+) bytes spill", log, re.S)
    assert sorted(reports) == sorted([(str(arch), "0", "0") for arch in archs] * KERNELS)

    entries = (folder / "temp" / "scale_attention.ptx").read_text().split(".entry ")[1:]
    assert len(entries) == KERNELS
    for ptx in entries:
        assert ("mma.sync" in ptx) == ("Float16" in ptx.partition("(")[0])
        assert "cp.async.cg" in ptx
        accesses = set(re.findall(r"\b(?:ld|st|atom|red)\.(?!shared|param)\S+", ptx))
        assert accesses and all(re.fullmatch(r"st\.global\.v4\.[bu]32", access) for access in accesses), accesses

    (library,) = (folder / "lib").rglob("_cuda*.so")
    linked = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    assert not re.search("lib(torch|c10|cudart)", linked)

    # The binding takes what the backend hands it, and CUDA's and the launcher's refusals arrive as exceptions.
    spec = importlib.util.spec_from_file_location("_cuda", library)
    extension = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension)
    operand, absent = cuda._operand(torch.zeros(2, 6, 3, 64)), torch.cuda.device_count()
    with pytest.raises(ValueError, match="32, 64 or 128"):
        extension.forward(*[operand] * 4, (2, 3, 6, 6, 48, "float32"), 1.0, absent, 0)
    with pytest.raises(RuntimeError, match="CUDA failed while selecting the device"):
        extension.backward(*[operand] * 7, (2, 3, 6, 6, 64, "bfloat16"), 1.0, absent, 0)


@needs_nvcc
def test_a_failed_build_is_an_error(tmp_path):
    (tmp_path / "csrc").mkdir()
    for name in ("scale_attention.cu", "scale_attention.h", "binding.cpp"):
        (tmp_path / "csrc" / name).write_text("#error broken on purpose\n")
    status, log = build(tmp_path)
    assert status != 0 and "broken on purpose" in log and "CHVIT_BUILD_CUDA=0" in log


@needs_nvcc
def test_an_unknown_architecture_names_the_known(tmp_path):
    status, log = build(tmp_path, CHVIT_CUDA_ARCHS="7.5")
    assert status != 0 and "CHVIT_CUDA_ARCHS has '7.5'; this nvcc can build 80, 86" in log


def test_without_nvcc_it_says_what_it_left_out(tmp_path):
    status, log = build(tmp_path, CUDA_HOME=str(tmp_path))
    assert status == 0 and "leaving out the CUDA scale-attention kernel, because there is no nvcc" in log
    status, log = build(tmp_path, CUDA_HOME=str(tmp_path), CHVIT_BUILD_CUDA="1")
    assert status != 0 and "no nvcc" in log


def test_the_extension_can_be_left_out(tmp_path):
    status, log = build(tmp_path, CHVIT_BUILD_CUDA="0")
    assert status == 0 and "because CHVIT_BUILD_CUDA is 0" in log and not list(tmp_path.rglob("*.so"))
