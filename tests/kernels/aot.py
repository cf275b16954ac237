"""Compile Triton kernels for a GPU that is not there.

`compiled(launch, arch, *args)` calls `launch(*args)` in a process without the interpreter, where a launch compiles
its kernel and does not run it. So each kernel gets the very specialisation and divisibility hints of a real launch.
`launch` is a module-level function that calls a backend's launchers on meta tensors.
"""

import functools
import multiprocessing
import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ARCHS = [80, 90]
# The sm_80 table also serves sm_86, sm_89 and sm_120, which have the least.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: int
    hash: str
    shared: int
    ptx: str
    ptxas: str
    ttgir: str

    def fits(self):
        return self.shared <= SHARED_MEMORY[self.arch]

    def uses_tensor_cores(self):
        return "mma.sync" in self.ptx or "wgmma.mma_async" in self.ptx

    def has_wide_loads(self):
        """Global loads of 16 bytes, or asynchronous ones of 16 bytes."""
        return bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.c[ag]\.shared\.global.*0x10", self.ptx))

    def narrowest_tile_load(self, small=False):
        """The fewest adjoining bytes that a thread reads from a tile. Tiles of 16 rows count only if `small`."""
        layouts = dict(re.findall(r"(#\w+) = #ttg.blocked<\{sizePerThread = \[(\d+, \d+)\]", self.ttgir))
        load = r"(?:tt\.load|async_copy_global_to_local) .*tensor<(\d+)x(\d+)x!tt\.ptr<\D+(\d+)>, (#\w+)>"
        return min(
            max(map(int, layouts[layout].split(","))) * int(bits) // 8
            for rows, cols, bits, layout in re.findall(load, self.ttgir)
            if min(int(rows), int(cols)) > 16 or small
        )

    def report(self):
        """What `ptxas -v` says."""
        target = re.search(r"\.target\s+(\w+)", self.ptx).group(1)
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder) / "kernel.ptx"
            source.write_text(self.ptx)
            command = [self.ptxas, "-v", f"--gpu-name={target}", source, "-o", Path(folder) / "kernel.cubin"]
            return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    def spilled_bytes(self):
        return int(re.search(r"(\d+) bytes spill stores", self.report()).group(1))


class _Driver:
    """As much of Triton's driver as compiling needs. Triton keeps a cache per device, so each arch is a device."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device=None):
        return 0


def _compile(launch, arch, args):
    import triton
    from triton.backends.nvidia.compiler import get_ptxas
    from triton.runtime.jit import JITFunction

    from chvit_kernels import tiles

    triton.runtime.driver.set_active(_Driver(arch))
    kernels, run = [], JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **keywords):
        built = run(self, *arguments, grid=grid, warmup=True, **keywords)
        ptxas = get_ptxas(arch).path
        ptx, ttgir = built.asm["ptx"], built.asm["ttgir"]
        kernels.append(Kernel(built.name, arch, built.hash, built.metadata.shared, ptx, ptxas, ttgir))

    with mock.patch.object(JITFunction, "run", compile_only), tiles.override(tiles.table(arch)["tiles"]):
        launch(*args)
    return kernels


@functools.cache
def _worker():
    with mock.patch.dict(os.environ, TRITON_INTERPRET="0", CHVIT_DEBUG="0"):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(os.getpid).result()  # The process starts now, with this environment.
    return pool


def compiled(launch, arch, *args):
    """The kernels that `launch(*args)` launches, in order, compiled for `arch`."""
    kernels = _worker().submit(_compile, launch, arch, args).result()
    assert kernels, "nothing was launched"
    return kernels
