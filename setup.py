"""Builds the CPU extension where there is a C++ compiler, and the CUDA one, with ninja, where there is an nvcc.
Everything else is in pyproject.toml.

CHVIT_BUILD_CUDA   0 leaves the extension out; 1 makes a missing nvcc an error. Unset: build it if nvcc is found.
CHVIT_CUDA_ARCHS   architectures to compile for, such as "80;90" or "8.6". Newer GPUs compile the embedded PTX.
CHVIT_NVCC_FLAGS   further flags for nvcc, such as "-Xptxas -v" or "-ccbin g++-12".
CUDA_HOME          the toolkit to use, in place of the nvcc on the PATH.
"""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path(__file__).resolve().parent / "csrc"
CUDA = Extension("chvit_kernels.scale_attention._cuda", ["csrc/binding.cpp", "csrc/scale_attention.cu"])
CPU = Extension(
    "chvit_kernels._cpu",
    ["csrc/cpu/binding.cpp", "csrc/cpu/threads.cpp"],
    depends=[f"csrc/cpu/{path.name}" for path in sorted(SOURCES.glob("cpu/*"))],
    extra_compile_args=["-std=c++17", "-O1", "-g0", "-fvisibility=hidden", "-pthread"],
    extra_link_args=["-pthread", "-ldl"],
    optional=True,  # A build that fails is a warning, and PyTorch's operators serve.
)
X86_SETS = {"avx512": ["-mavx512f", "-mavx512dq", "-mfma"], "avx2": ["-mavx2", "-mfma"]}
OLDEST_ARCH = 80
DEFAULT_ARCHS = (80, 90)
OPT_OUT = "To install without the CUDA kernel, set CHVIT_BUILD_CUDA=0."


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=str(Path(home) / "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def why_left_out() -> str | None:
    wanted = os.environ.get("CHVIT_BUILD_CUDA", "")
    if wanted not in ("", "0", "1"):
        sys.exit(f"chvit: CHVIT_BUILD_CUDA is {wanted!r}; it needs 0, 1 or no value.")
    if wanted == "0":
        return "CHVIT_BUILD_CUDA is 0"
    if sys.platform != "linux":
        reason = "it is built on Linux only"
    elif find_nvcc() is None:
        reason = "there is no nvcc in $CUDA_HOME/bin" if os.environ.get("CUDA_HOME") else "there is no nvcc on the PATH"
    else:
        return None
    if wanted == "1":
        sys.exit(f"chvit: CHVIT_BUILD_CUDA=1 asks for the CUDA kernel, but {reason}.")
    return reason


def architectures(nvcc: str) -> list[int]:
    listed = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
    known = sorted({arch for arch in map(int, re.findall(r"sm_(\d+)", listed)) if arch >= OLDEST_ARCH})
    if not known:
        sys.exit(f"chvit: {nvcc} cannot compile for sm_{OLDEST_ARCH}; point CUDA_HOME at CUDA 12 or newer. {OPT_OUT}")
    names = re.findall(r"[^\s;,]+", os.environ.get("CHVIT_CUDA_ARCHS", ""))
    numbers = [name.removeprefix("sm_").replace(".", "") for name in names]
    for name, number in zip(names, numbers, strict=True):
        if not number.isdigit() or int(number) not in known:
            sys.exit(f"chvit: CHVIT_CUDA_ARCHS has {name!r}; this nvcc can build {', '.join(map(str, known))}.")
    return sorted(set(map(int, numbers))) or [arch for arch in DEFAULT_ARCHS if arch in known]


def ninja_file(nvcc: str, target: Path) -> str:
    import pybind11

    def command(*words: object) -> str:
        return shlex.join(map(str, words)).replace("$", "$$")

    def path(name: Path) -> str:
        return re.sub(r"([$ :])", r"$\1", str(name))

    archs = architectures(nvcc)
    # The kernels use nothing newer than sm_80, so one pass of the front end serves every architecture.
    ptx = f"compute_{archs[0]}"
    code = f"-gencode=arch={ptx},code=[{','.join([*(f'sm_{arch}' for arch in archs), ptx])}]"
    extra = shlex.split(os.environ.get("CHVIT_NVCC_FLAGS", ""))
    host = "-Xcompiler=-fPIC,-fvisibility=hidden"
    includes = (f"-I{folder}" for folder in (pybind11.get_include(), sysconfig.get_paths()["include"]))
    # nvcc drives the host compiler for all three steps, so that they agree on which one that is.
    return f"""
rule kernels
  command = {command(nvcc, "-std=c++17", "-O3", "-lineinfo", host, code, f"-I{SOURCES}", *extra)} -c $in -o $out
rule binding
  command = {command(nvcc, "-std=c++17", "-O1", host, *includes, *extra)} -c $in -o $out
rule link
  command = {command(nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL", code, *extra)} $in -o $out
build kernels.o: kernels {path(SOURCES / "scale_attention.cu")} | {" ".join(map(path, sorted(SOURCES.glob("*h"))))}
build binding.o: binding {path(SOURCES / "binding.cpp")} | {path(SOURCES / "scale_attention.h")}
build {path(target)}: link kernels.o binding.o
"""


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        return self.build_for_cpu(extension) if extension is CPU else self.build_for_cuda(extension)

    def build_for_cpu(self, extension: Extension) -> None:
        """The kernels are compiled once for each instruction set. The processor that runs it takes its own."""
        try:
            import pybind11
        except ModuleNotFoundError as error:
            raise CompileError("the CPU kernel is bound with pybind11: run pip install pybind11") from error
        sets: dict[str, list[str]] = {"baseline": [], **(X86_SETS if platform.machine() == "x86_64" else {})}
        for name, flags in sets.items():
            extension.extra_objects += self.compiler.compile(
                ["csrc/cpu/kernels.cpp"],
                output_dir=f"{self.build_temp}/{name}",
                macros=[("CHVIT_SET", name)],
                extra_postargs=[*extension.extra_compile_args, "-O2", "-fno-wrapv", *flags],
            )
        extension.include_dirs.append(pybind11.get_include())
        super().build_extension(extension)

    def build_for_cuda(self, extension: Extension) -> None:
        nvcc = find_nvcc()
        assert nvcc is not None
        try:
            import ninja

            program = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
        except ImportError:
            program = shutil.which("ninja")
        if program is None:
            sys.exit(f"chvit: the CUDA kernel is built with ninja: run pip install ninja. {OPT_OUT}")
        folder, target = Path(self.build_temp), Path(self.get_ext_fullpath(extension.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            (folder / "build.ninja").write_text(ninja_file(nvcc, target))
        except ModuleNotFoundError:
            sys.exit(f"chvit: the CUDA kernel is bound with pybind11: run pip install pybind11. {OPT_OUT}")
        # Under `make --jobs`, MAKEFLAGS names a pipe that is closed here, and ninja would complain of it.
        if subprocess.run([program, "-C", folder], env=os.environ | {"MAKEFLAGS": ""}).returncode:
            sys.exit(f"chvit: the CUDA kernel failed to build with {nvcc}; the compiler's message is above. {OPT_OUT}")


if reason := why_left_out():
    print(
        f"chvit: leaving out the CUDA scale-attention kernel, because {reason}. Triton or PyTorch will run that op.",
        file=sys.stderr,
    )
setup(ext_modules=[CPU] if reason else [CPU, CUDA], cmdclass={"build_ext": Build})
