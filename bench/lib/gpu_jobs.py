"""Run jobs side by side against a deadline, give each timed one the machine in turn, and leave no process behind."""

import asyncio
import contextlib
import os
import signal
import time
import uuid
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# Runs "$@" with the mark "$0", and kills its process group when standard input closes: that is, even if the runner
# itself is killed. The watcher has no mark, so it is never paused.
_WATCHED = 'exec 3<&0 </dev/null; (read _ <&3; kill -KILL 0) & exec env CHVIT_JOB="$0" "$@" 3<&-'
_LEAST_SECONDS = 5
_POLL_SECONDS = 0.05
_DRAIN_SECONDS = 0.5  # for the kernels that paused jobs have queued
OUT_OF_TIME = "FAILED: out of time"


class Job(NamedTuple):
    """In `command`, {out} is the job's own folder, and {seconds} its time less `margin`.

    A job with a `turn` calls `wait_for_turn` once it has compiled, and then has that many seconds to end.
    """

    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    skipped: str | None = None
    margin: float = 0
    turn: float = 0


class Wave(NamedTuple):
    """Lanes run side by side, and the jobs of a lane in turn. It gets `seconds`, and what earlier waves left over.

    At most `width` lanes run at a time, and they start in order.
    """

    seconds: float
    lanes: Sequence[Sequence[Job]]
    width: int | None = None


Report = Callable[[Job, str, float], None]


def wait_for_turn() -> None:
    """In a job: return once all other jobs are paused. They stay so until this one ends."""
    if request := os.environ.pop("CHVIT_TURN", None):
        Path(request).touch()
        while Path(request).exists():
            time.sleep(_POLL_SECONDS)


class _Machine:
    """The marks of the jobs that are running. No job starts during a turn."""

    def __init__(self) -> None:
        self.marks: set[str] = set()
        self.free = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def turn_of(self, mark: str) -> AsyncIterator[None]:
        async with self.free:
            others = self.marks - {mark}
            try:
                _signal(others, signal.SIGSTOP)
                await asyncio.sleep(_DRAIN_SECONDS if others else 0)
                yield
            finally:
                _signal(others, signal.SIGCONT)


def run_part(waves: Sequence[Wave], deadline: float, folder: Path, report: Report) -> None:
    """Run the waves in turn, until `deadline` by `time.monotonic`. `report(job, result, seconds)` follows each job."""
    machine = _Machine()

    async def run_lane(lane: Sequence[Job], end: float, room: asyncio.Semaphore) -> None:
        async with room:
            for job in lane:
                started = time.monotonic()
                report(job, await _run(job, end, folder.resolve() / job.name, machine), time.monotonic() - started)

    async def run_waves() -> None:
        for index, wave in enumerate(waves):
            left, later = deadline - time.monotonic(), sum(other.seconds for other in waves[index + 1 :])
            end = time.monotonic() + min(left, max(wave.seconds, left - later))
            room = asyncio.Semaphore(wave.width or len(wave.lanes))
            await asyncio.gather(*(run_lane(lane, end, room) for lane in wave.lanes))

    asyncio.run(run_waves())


async def _run(job: Job, end: float, out: Path, machine: _Machine) -> str:
    if job.skipped:
        return f"skipped: {job.skipped}"
    mark, request = uuid.uuid4().hex, out / "turn.partial"
    async with contextlib.AsyncExitStack() as stack:
        async with machine.free:
            if (seconds := end - time.monotonic()) < _LEAST_SECONDS:
                return f"{OUT_OF_TIME} before it started"
            process = await _start(job, seconds, out, mark, request, stack)
            machine.marks.add(mark)
        try:
            async with asyncio.timeout(seconds) as limit:
                while process.returncode is None and not request.exists():
                    await asyncio.sleep(_POLL_SECONDS)
                if process.returncode is None:
                    await stack.enter_async_context(machine.turn_of(mark))
                    request.unlink()
                    await asyncio.wait_for(process.wait(), job.turn)
            return "passed" if process.returncode == 0 else f"FAILED with exit code {process.returncode}"
        except TimeoutError:
            if limit.expired():
                return f"{OUT_OF_TIME} after {seconds:.0f} s"
            return f"FAILED: stopped after a turn of {job.turn:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            _signal([mark], signal.SIGKILL)
            machine.marks.remove(mark)
            await process.wait()


async def _start(
    job: Job, seconds: float, out: Path, mark: str, request: Path, stack: contextlib.AsyncExitStack
) -> asyncio.subprocess.Process:
    """The job lives at most as long as `stack`."""
    out.mkdir(parents=True, exist_ok=True)
    request.unlink(missing_ok=True)
    soft = f"{max(seconds - job.margin, seconds / 2):.0f}"
    command = [word.replace("{out}", str(out)).replace("{seconds}", soft) for word in job.command]
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    own = {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "CHVIT_TURN": str(request) if job.turn else ""}
    watched, held = os.pipe()
    stack.callback(os.close, held)
    with (out / "log.txt").open("w") as log, open(watched):
        return await asyncio.create_subprocess_exec(
            "sh", "-c", _WATCHED, mark, *command, cwd=ROOT, env={**os.environ, **own, **job.environment},
            stdin=watched, stdout=log, stderr=log, start_new_session=True,
        )  # fmt: skip


def _signal(marks: Collection[str], number: int) -> None:
    """Signal every process of these jobs, even one that left their group: each has inherited its job's mark."""
    wanted = {f"CHVIT_JOB={mark}".encode() for mark in marks}
    done: set[Path] = set()
    while wanted:  # until a search finds no new child
        before = len(done)
        for environment in set(Path("/proc").glob("[0-9]*/environ")) - done:
            with contextlib.suppress(OSError):
                if not wanted.isdisjoint(environment.read_bytes().split(b"\0")):
                    os.kill(int(environment.parent.name), number)
                    done.add(environment)
        if len(done) == before or number == signal.SIGCONT:
            return
