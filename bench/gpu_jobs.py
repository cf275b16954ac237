"""Run jobs side by side against a deadline, and leave no process behind."""

import asyncio
import contextlib
import os
import signal
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Runs "$@", and kills its process group when standard input closes: that is, even if the runner itself is killed.
_WATCHED = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec "$@" 3<&-'
_LEAST_SECONDS = 5


class Job(NamedTuple):
    """In `command`, {out} is the job's own folder, and {seconds} its time less `margin`."""

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    skipped: str | None = None
    margin: float = 0


class Wave(NamedTuple):
    """Lanes run side by side, and the jobs of a lane in turn. It gets `seconds`, and what earlier waves left over."""

    seconds: float
    lanes: Sequence[Sequence[Job]]


Report = Callable[[Job, str, float], None]


def run_part(waves: Sequence[Wave], deadline: float, folder: Path, report: Report) -> None:
    """Run the waves in turn, until `deadline` by `time.monotonic`. `report(job, result, seconds)` follows each job."""

    async def run_lane(lane: Sequence[Job], end: float) -> None:
        for job in lane:
            started = time.monotonic()
            report(job, await _run(job, end - started, folder / job.name), time.monotonic() - started)

    async def run_waves() -> None:
        for index, wave in enumerate(waves):
            left, later = deadline - time.monotonic(), sum(other.seconds for other in waves[index + 1 :])
            end = time.monotonic() + min(left, max(wave.seconds, left - later))
            await asyncio.gather(*(run_lane(lane, end) for lane in wave.lanes))

    asyncio.run(run_waves())


async def _run(job: Job, seconds: float, out: Path) -> str:
    if job.skipped:
        return f"skipped: {job.skipped}"
    if seconds < _LEAST_SECONDS:
        return "FAILED: no time was left for it"
    out.mkdir(parents=True, exist_ok=True)
    soft = f"{max(seconds - job.margin, seconds / 2):.0f}"
    command = [word.replace("{out}", str(out)).replace("{seconds}", soft) for word in job.command]
    mark, path = uuid.uuid4().hex, os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CHVIT_JOB": mark, **job.environment}
    watched, held = os.pipe()
    with (out / "log.txt").open("w") as log, open(watched), open(held, "w"):
        process = await asyncio.create_subprocess_exec(
            "sh", "-c", _WATCHED, "sh", *command,
            cwd=ROOT, env=environment, stdin=watched, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip
        try:
            code = await asyncio.wait_for(process.wait(), seconds)
            return "passed" if code == 0 else f"FAILED with exit code {code}"
        except TimeoutError:
            return f"FAILED: stopped after {seconds:.0f} s"
        finally:
            _kill(process.pid, mark)
            await process.wait()


def _kill(group: int, mark: str) -> None:
    """The job's process group, and any descendant that left it: each has inherited the mark in its environment."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"CHVIT_JOB={mark}".encode() in environment.read_bytes():
                os.kill(int(environment.parent.name), signal.SIGKILL)
