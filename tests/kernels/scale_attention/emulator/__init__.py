"""Builds the kernels' own source for the host, under the sanitizers, and puts it in the place of the extension."""

import ctypes
import fcntl
import functools
import os
import subprocess
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
PROBE = HERE.parent / "probe.cu"
SHARED_BYTES = {"sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024}

# This folder comes first on the include path, so its cuda_runtime.h and ptx.cuh hide the real ones.
NINJA = """
flags = -std=c++17 -g1 -fsanitize=address,alignment,bounds -fno-sanitize-recover=all -fno-strict-aliasing $
  -fcf-protection=none -Wall -Werror -Wno-unknown-pragmas -I'{here}' -I'{csrc}'
rule compile
  command = g++ $flags $optimise -MMD -MF $out.d -x c++ -c '$source' -o $out
  depfile = $out.d
rule link
  command = g++ $flags $in -o $out
build driver: link driver.o scale_attention.o runtime.o primitives.o
build probe: link probe.o runtime.o primitives.o
"""


@functools.cache
def build(csrc=ROOT / "csrc", folder=ROOT / "build" / "emulator"):
    """The folder of the programs `driver` and `probe`. Test processes share it; ninja keeps it up to date."""
    import ninja

    sources = {csrc / "scale_attention.cu": "-Og", PROBE: "-Og", HERE / "driver.cpp": "-O0"}
    sources |= {HERE / "runtime.cpp": "-O2", HERE / "primitives.cpp": "-O2"}
    steps = (f"build {s.stem}.o: compile\n  source = {s}\n  optimise = {level}\n" for s, level in sources.items())
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (folder / "build.ninja").write_text(NINJA.format(here=HERE, csrc=csrc) + "".join(steps))
        done = subprocess.run([Path(ninja.BIN_DIR) / "ninja", "-j2", "-C", folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


def run(program, *arguments, data, **environment):
    environment = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0", **environment}
    done = subprocess.run([program, *map(str, arguments)], input=data, capture_output=True, env=environment)
    if done.returncode:
        raise RuntimeError(done.stderr.decode()[:4000] or f"{program.name} ended with status {done.returncode}")
    return done.stdout


class Extension:
    """The functions of csrc/binding.cpp, over host memory."""

    def __init__(self, folder):
        self.driver, self.order, self.arch = folder / "driver", "shuffled", "sm_90"

    def forward(self, *arguments):
        self._launch(3, *arguments)

    def backward(self, *arguments):
        self._launch(4, *arguments)

    def _launch(self, inputs, *arguments):
        *operands, (patches, heads, queries, keys, head_size, dtype), scale, _, _ = arguments
        row_bytes = head_size * (4 if dtype == "float32" else 2)
        rows, layouts = [], []
        counts = queries, keys, keys, queries, queries, keys, keys
        for (address, *strides), tokens in zip(operands, counts, strict=False):
            start = np.ctypeslib.as_array((ctypes.c_uint8 * 1).from_address(address))
            rows.append(np.lib.stride_tricks.as_strided(start, (patches, tokens, heads, row_bytes), (*strides, 1)))
            layouts += [address % 16, *strides]
        written = run(
            self.driver, dtype, patches, heads, queries, keys, head_size, scale, *layouts,
            data=b"".join(x.tobytes() for x in rows[:inputs]),
            EMULATOR_ORDER=self.order, EMULATOR_SHARED_BYTES=str(SHARED_BYTES[self.arch]),
        )  # fmt: skip
        rest = np.frombuffer(written, np.uint8)
        for x in rows[inputs:]:
            x[...], rest = rest[: x.size].reshape(x.shape), rest[x.size :]
