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
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ARCHS = [80, 90]
# These have tables that build on those two.
OTHER_ARCHS = [86, 89, 100, 120]
# The sm_80 table is the base of sm_86, sm_89 and sm_120, so it must fit their shared memory.
SHARED_MEMORY = dict.fromkeys([80, 86, 89, 120], 99 * 1024) | dict.fromkeys([90, 100], 227 * 1024)


@dataclass(frozen=True)
class Kernel:
    name: str
    arch: int
    hash: str
    shared: int
    ptx: str
    cubin: bytes
    ttgir: str

    def fits(self):
        return self.shared <= SHARED_MEMORY[self.arch]

    def uses_tensor_cores(self):
        return any(name in self.ptx for name in ("mma.sync", "wgmma.mma_async", "tcgen05.mma"))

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

    def resources(self):
        """What the assembler gave a thread: {"REG": registers, "STACK": bytes, ...}."""
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        return {name: int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", report)}

    def loops(self):
        """The opcodes of each innermost loop of the machine code that multiplies on tensor cores."""
        import triton

        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(self.cubin)
            command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", file.name]
            code = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        loops, end = [], 0
        for branch in re.finditer(r"BRA.*`\((\.L_x_\d+)\)", code):
            if end < (start := code.find(f"{branch[1]}:")) < branch.start():
                opcodes = re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\w+)", code[start : branch.end()])
                if any("MMA" in opcode for opcode in opcodes):
                    loops, end = [*loops, opcodes], branch.end()
        return loops

    def blocks_per_sm(self):
        """As many as the registers and the shared memory of one multiprocessor hold."""
        registers = -(-self.resources()["REG"] // 8) * 8
        threads = int(re.search(r"\.reqntid (\d+)", self.ptx).group(1))
        return min(65536 // (registers * threads), (SHARED_MEMORY[self.arch] + 1024) // (self.shared + 1024))

    def spilled_bytes(self):
        """The size of a thread's stack, which is where registers spill to."""
        return self.resources()["STACK"]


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
    from triton.runtime.jit import JITFunction

    from chvit_kernels import tiles

    triton.runtime.driver.set_active(_Driver(arch))
    kernels, run = [], JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **keywords):
        built = run(self, *arguments, grid=grid, warmup=True, **keywords)
        stages = (built.asm[stage] for stage in ("ptx", "cubin", "ttgir"))
        kernels.append(Kernel(built.name, arch, built.hash, built.metadata.shared, *stages))

    with mock.patch.object(JITFunction, "run", compile_only), tiles.override(tiles.table(arch)["tiles"]):
        launch(*args)
    return kernels


@functools.cache
def _worker():
    # Line tables change no instruction, and take time.
    settings = {"TRITON_INTERPRET": "0", "CHVIT_DEBUG": "0", "TRITON_DISABLE_LINE_INFO": "1", "PYTHONFAULTHANDLER": "1"}
    with mock.patch.dict(os.environ, settings):
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        pool.submit(os.getpid).result()  # The process starts now, with this environment.
    return pool


def compiled(launch, arch, *args):
    """The kernels that `launch(*args)` launches, in order, compiled for `arch`."""
    try:
        kernels = _worker().submit(_compile, launch, arch, args).result()
    except BrokenProcessPool:
        _worker.cache_clear()  # A crash of the compiler fails this test, and not all that follow.
        raise
    assert kernels, "nothing was launched"
    return kernels
