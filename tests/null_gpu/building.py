"""Builds the driver with g++ alone, against the headers that come with torch."""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BUILD = ROOT / "build" / "null_gpu"
LIBRARY = "libcuda.so.1"

_TORCH_LIBRARIES = "libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so"
_NEEDS_A_DEVICE = re.compile(r"(__cuda|cuda|cublas|cudnnBackend|nccl(?!Get.*Error)|cu(?!File)[A-Z])(?!.*GetVersion)")


def versions():
    return "-".join(f"{name}-{importlib.metadata.version(name)}" for name in ("torch", "triton"))


def driver_folder():
    """The folder of the driver for this source, torch and Triton. Of processes that ask at once, one builds it."""
    sources = [Path(__file__), *sorted((HERE / "driver").iterdir())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]
    folder = BUILD / versions() / f"driver-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "libcuda.so").exists():
            _build(folder)
            (folder / "libcuda.so").symlink_to(LIBRARY)
    return folder


def _build(folder):
    triton = _package("triton") / "backends" / "nvidia"
    # NVIDIA's wheels lack crt/, which their headers include. Triton's wheel has it.
    headers = [*sorted(_package("nvidia").glob("*/include")), triton / "include"]
    flags = ["-std=c++17", "-O1", "-fPIC", "-Wall", "-Werror", *(f"-isystem{path}" for path in headers)]
    _run("g++", *flags, "-c", *sorted((HERE / "driver").glob("*.cpp")), cwd=folder)
    objects = sorted(folder.glob("*.o"))

    # Whatever else torch or Triton asks of CUDA succeeds and does nothing.
    wanted = _symbols("-D", "--undefined-only", *(_package("torch") / "lib" / name for name in _TORCH_LIBRARIES))
    for launcher in "driver.c", "driver.py":
        wanted |= set(re.findall(r"\bcu[A-Z]\w+", (triton / launcher).read_text()))
    rest = sorted(filter(_NEEDS_A_DEVICE.match, wanted - _symbols("--defined-only", *objects)))
    (folder / "rest.cpp").write_text("".join(f'extern "C" int {name}() {{ return 0; }}\n' for name in rest))
    _run("g++", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *objects, "rest.cpp", "-o", LIBRARY, cwd=folder)


def _package(name):
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise SystemExit(f"the null GPU needs the package {name}, which a CUDA build of torch for Linux installs")
    return Path(next(iter(spec.submodule_search_locations)))


def _symbols(*arguments):
    return set(re.findall(r"^[0-9a-f ]+ [A-Z] (\w+)", _run("nm", *arguments), re.MULTILINE))


def _run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout
