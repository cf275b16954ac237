"""Run as a script: `bench/gpu.py`, with its jobs forked from this process wherever that changes nothing.

At toy sizes most of a job's time would go to importing the same packages again. `test_gpu_jobs.py` tests how
jobs are really started and stopped.
"""

import asyncio
import multiprocessing
import os
import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import gpu
import lightning.fabric  # noqa: F401
import matplotlib.backends.backend_agg  # noqa: F401
import torch._dynamo  # noqa: F401

start_process = asyncio.create_subprocess_exec


class Forked(multiprocessing.get_context("fork").Process):
    def __init__(self, arguments, cwd, env, stdout, **_):
        super().__init__()
        self.job = arguments, cwd, env, stdout
        self.start()

    def run(self):
        arguments, cwd, environment, log = self.job
        os.setsid()
        os.chdir(cwd)
        os.environ.update(environment)
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
        if arguments[0] == "-m":
            sys.argv = arguments[1:]
            runpy.run_module(sys.argv[0], run_name="__main__")
        else:
            sys.argv = [os.path.abspath(arguments[0]), *arguments[1:]]
            runpy.run_path(sys.argv[0], run_name="__main__")

    @property
    def returncode(self):
        return self.exitcode

    async def wait(self):
        while self.exitcode is None:
            await asyncio.sleep(0.05)
        return self.exitcode


async def start(*words, **keywords):
    program, *arguments = words[4:]  # after the shell that watches the runner
    # Triton reads its switch on import, so a job that runs a kernel needs a process of its own.
    is_plain = arguments[0].startswith("bench/") and "TRITON_INTERPRET" not in keywords["env"]
    if program == sys.executable and (is_plain or "--collect-only" in arguments):
        return Forked(arguments, **keywords)
    return await start_process(*words, **keywords)


if __name__ == "__main__":
    asyncio.create_subprocess_exec = start
    gpu.main()
