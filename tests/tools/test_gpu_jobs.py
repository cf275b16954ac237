"""Jobs of the GPU run: a crash or a hang loses nothing else, and no process outlives its part."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tarfile
import time

import gpu
import pytest
from lib import gpu_jobs, harness, ladder_ratios
from lib.gpu_jobs import Job, Wave, run_part
from lib.gpu_results import Results
from lib.ladder import OURS, PEER, SWAPPED, TRIMMED
from lib.ladder_row import Label

WAIT_FOR_TURN = f"PYTHONPATH=bench {sys.executable} -c 'from lib import gpu_jobs; gpu_jobs.wait_for_turn()'"


def shell(name, script, **keywords):
    return Job(name, ["sh", "-c", script], **keywords)


def until(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def run(waves, folder, seconds=600):
    found = {}
    run_part(waves, time.monotonic() + seconds, folder, lambda job, result, _: found.update({job.name: result}))
    return found


def holder(folder, detached):
    """A script that leaves behind a process which holds a lock, and a function that returns once that one is gone."""
    lock, ready = folder / "lock", folder / "ready"
    start = f"{'setsid' if detached else ''} flock {lock} sh -c 'touch {ready}; sleep 600' &"

    def wait_for_its_end():
        for _ in range(600):
            with lock.open() as file:
                try:
                    return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.1)
        pytest.fail("a process of the job is still alive")

    return f"{start} until [ -e {ready} ]; do sleep 0.05; done", wait_for_its_end


def test_a_crash_loses_nothing_else_and_the_files_follow_every_job(tmp_path):
    out, work = tmp_path / "out", tmp_path / "work"
    work.mkdir()
    results = Results(out, work, toy=True)
    jobs = [
        shell("crash", "echo so far; kill -SEGV $$"),
        shell("copy", f"cp {out}/summary.md {out}/results.tar.gz {tmp_path}"),
        shell("tune", 'echo \'{"tiles": "new"}\' > {out}/' + f"sm_{gpu.tiles.arch_of(gpu.DEVICE)}.json"),
        Job("absent", ["no-such-program"]),
    ]
    results.expect(jobs)
    run_part([Wave(0, [jobs])], time.monotonic() + 600, work, results.add)
    assert [row["result"] for row in results.jobs.values()] == [
        "FAILED with exit code -11", "passed", "passed", "FAILED with exit code 127"
    ]  # fmt: skip
    assert results.failed and len(list(out.iterdir())) == 3
    assert json.loads(next(out.glob("sm_*.json")).read_text()) == {"tiles": "new"}
    assert "exit code -11" in (then := (tmp_path / "summary.md").read_text()) and then.count("not finished") == 3
    with tarfile.open(tmp_path / "results.tar.gz") as archive:
        assert archive.extractfile("crash/log.txt").read() == b"so far\n"
    assert Results(out, tmp_path / "later", toy=True).jobs == results.jobs


def test_lanes_run_side_by_side_and_waves_in_turn(tmp_path):
    def meets(own, other):
        return shell(own, f"touch {tmp_path}/{own}.up; until [ -e {tmp_path}/{other}.up ]; do sleep 0.05; done")

    after = shell("after", f"test -e {tmp_path}/a.up -a -e {tmp_path}/b.up")
    found = run([Wave(0, [[meets("a", "b")], [meets("b", "a")]]), Wave(60, [[after]])], tmp_path, 120)
    assert found == {"a": "passed", "b": "passed", "after": "passed"}


def test_a_narrow_wave_starts_its_lanes_in_order(tmp_path):
    jobs = [shell(name, f"echo {name} >> {tmp_path}/log; sleep 0.2; echo {name} >> {tmp_path}/log") for name in "abc"]
    run([Wave(0, [[job] for job in jobs], width=1)], tmp_path)
    assert (tmp_path / "log").read_text().split() == list("aabbcc")


def test_a_turn_pauses_every_process_of_the_other_jobs_until_it_ends(tmp_path):
    pid, done = tmp_path / "pid", tmp_path / "done"
    other = shell("other", f"setsid sleep 600 & echo $! > {pid}.new; mv {pid}.new {pid}; {until(done)}")
    paused = f"grep -q 'State:.T' /proc/$(cat {pid})/status"
    timed = shell("timed", f"{until(pid)}; {paused} && exit 1; {WAIT_FOR_TURN}; touch {done}; {paused}", turn=60)
    assert run([Wave(0, [[other], [timed]])], tmp_path, 120) == {"timed": "passed", "other": "passed"}


def test_turns_do_not_overlap_and_one_that_hangs_loses_no_other(tmp_path):
    def timed(name, seconds, turn):
        script = f"exec 4> {tmp_path}/lock; {WAIT_FOR_TURN}; flock --nonblock 4 && sleep {seconds}"
        return [shell(name, script, turn=turn)]

    found = run([Wave(0, [timed("hang", 600, 2), timed("a", 1, 60), timed("b", 1, 60)])], tmp_path)
    assert found == {"hang": "FAILED: stopped after a turn of 2 s", "a": "passed", "b": "passed"}


def test_the_summary_has_the_ratios_of_the_rows_so_far(tmp_path, monkeypatch):
    monkeypatch.setattr(ladder_ratios, "ON_GPU", True)
    results = Results(tmp_path / "out", tmp_path, toy=False)

    def finish(rung, rate):
        label = Label("jump16", "training", rung)
        harness.Report("row", tmp_path / label.job).add(label._asdict() | {"images/s": rate, "batch": 1, "peak MB": 1})
        results.add(Job(label.job, []), "passed", 0)
        lines = (tmp_path / "out/summary.md").read_text().splitlines()
        table = [[cell.strip() for cell in line.split("|")] for line in lines if line.startswith("| the ladder")]
        return {what: (measured, met) for _, _, what, measured, _, met, _ in table if measured}

    assert finish("3 SDPA", 100) == {}
    assert finish(SWAPPED, 150) == {"the swapped import, x rung 3": ("1.5", "True")}
    finish(OURS, 400)
    peer = "jump16 with HCS, x rung 4 in its fastest mode"
    for mode in "autotuned products", "max-autotune", "max-autotune-no-cudagraphs":
        found = finish(f"{PEER}, {mode}", 200)
    assert found[f"{peer} (not timed: default, reduce-overhead)"] == ("2", "True")
    finish(f"{PEER}, reduce-overhead", 320)
    finish(TRIMMED, 500)
    assert finish(PEER, 250)[peer] == ("1.25", "False")


def test_a_rehearsal_cannot_add_to_real_results(tmp_path):
    Results(tmp_path / "out", tmp_path, toy=False).save()
    with pytest.raises(SystemExit, match="name another --out"):
        Results(tmp_path / "out", tmp_path / "later", toy=True)


def test_a_hang_is_stopped_in_time_for_the_next_wave(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_jobs, "_LEAST_SECONDS", 0)
    waves = [Wave(0.5, [[shell("hang", "sleep 600"), shell("behind", "true")]]), Wave(600, [[shell("next", "true")]])]
    found = run(waves, tmp_path)
    assert found["hang"].startswith("FAILED: out of time after")
    assert (found["behind"], found["next"]) == ("FAILED: out of time before it started", "passed")


def test_no_wave_passes_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_jobs, "_LEAST_SECONDS", 0)
    found = run([Wave(600, [[shell("hang", "sleep 60")]]), Wave(600, [[shell("next", "true")]])], tmp_path, 0.5)
    assert found["hang"].startswith("FAILED") and found["next"] == "FAILED: out of time before it started"


@pytest.mark.parametrize("detached", [False, True])
def test_no_grandchild_outlives_its_job(tmp_path, detached):
    script, wait_for_its_end = holder(tmp_path, detached)
    assert run([Wave(0, [[shell("parent", script)]])], tmp_path) == {"parent": "passed"}
    wait_for_its_end()


def test_no_job_outlives_a_runner_that_is_killed_even_if_it_is_paused(tmp_path):
    script, wait_for_its_end = holder(tmp_path, detached=False)
    killer = f"{until(tmp_path / 'ready')}; {WAIT_FOR_TURN}; kill -KILL $PPID; sleep 600"
    lanes = [[shell("paused", f"{script}; sleep 600")], [shell("killer", killer, turn=600)]]
    code = f"from lib.gpu_jobs import *; run_part([Wave(0, {lanes})], time.monotonic() + 600, Path.cwd(), print)"
    environment = os.environ | {"PYTHONPATH": str(gpu_jobs.ROOT / "bench")}
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment).returncode == -signal.SIGKILL
    wait_for_its_end()


@pytest.mark.parametrize("part", gpu.PARTS)
def test_the_waves_of_a_part_fit_in_seven_minutes(part, tmp_path):
    assert sum(wave.seconds for wave in gpu.Schedule(False, tmp_path).waves(part)) <= gpu.SECONDS < 7 * 60


def test_a_stage_alone_runs_the_same_jobs_as_in_its_part(tmp_path):
    def commands(*stages):
        waves = [wave for stage in stages for wave in gpu.Schedule(False, tmp_path).waves(stage)]
        return {job.name: job.command for wave in waves for lane in wave.lanes for job in lane}

    only_alone = {"varlen_attention", "cls_attention", "axial_attention", "mlp", "linear"}
    assert all(commands(f"bench:{op}")[op][-2:] == ["--op", op] for op in only_alone)
    assert commands("bench:accelerated")["accelerated"][1] == "bench/accelerated.py"
    for stage in (
        "build",
        "parity",
        "sanitize",
        *(f"bench:{name}" for name in set(gpu.BENCHES) - only_alone - {"accelerated"}),
    ):
        assert (own := commands(stage)) and all(commands(*gpu.PARTS)[name] == own[name] for name in own)
    assert "attention" in commands("tune:attention")["tune"]


def test_large_tests_run_one_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "ON_GPU", True)
    jobs = {job.name: job for wave in gpu.Schedule(False, tmp_path).rest() for lane in wave.lanes for job in lane}
    assert "-n" not in jobs["large"].command and gpu.LARGE in jobs["large"].command
    assert all({"-n", f"not ({gpu.LARGE})"} <= set(jobs[name].command) for name in ("parity", "parity-cuda"))
