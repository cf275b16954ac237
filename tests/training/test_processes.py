"""What only real processes show: kill -9, DDP, and the command's exit."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from chvit.training.supervised import train
from tests.data.plates import TINY, TINY_FLAGS, make_plate, read_table

ROOT = Path(__file__).resolve().parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}
ENVIRONMENT = os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=ENVIRONMENT | environment, stderr=subprocess.PIPE, text=True)


def finish(process):
    try:
        errors = process.communicate(timeout=600)[1]
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return errors


def scores(run):
    return [
        {k: float(v) for k, v in row.items() if k not in ("images_per_second", "data_wait")}
        for row in read_table(run / "metrics.csv")
    ]


@pytest.mark.slow
def test_a_run_killed_at_any_write_resumes_to_the_same_bits(tmp_path):
    finish(python("-m", "tests.training.kill_everywhere", tmp_path))
    whole, runs = load_file(tmp_path / "whole/model.safetensors"), list(tmp_path.glob("killed-*"))
    assert len(runs) > 15  # the cache, the run's description, and checkpoints within and between epochs
    for run in runs:
        torch.testing.assert_close(load_file(run / "model.safetensors"), whole, rtol=0, atol=0)
        assert scores(run) == scores(tmp_path / "whole")
        assert not list(run.glob(".*partial*")) and (run / "curves.png").exists()


@pytest.mark.slow_except(launcher="--devices")
@pytest.mark.parametrize("launcher", ["--devices", "srun on two nodes"])
def test_two_processes_train_to_the_result_of_one(tmp_path, launcher):
    """With HCS, augmentation and drop-path on, a batch that does not halve evenly, and an odd validation split."""
    _, manifest = make_plate(tmp_path, 27)
    options = {"batch_size": 7, "lr": 0.001, "drop_path": 0.5, "min_area": 0.7, "intensity": 0.1}
    # The keys' bias has no gradient but rounding noise, which Adam follows where larger weights lift it above its eps.
    options |= {"weight_std": 0.02, "embedding_std": 0.02}
    train(manifest, tmp_path / "one", **TINY | options)
    command = ["-m", "chvit", "train", manifest, "--out", tmp_path / "two", *TINY_FLAGS, "--epochs", 2]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    if launcher == "--devices":
        assert finish(python(*command, "--devices", 2)).count("epoch 2/2") == 1
    else:
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            job = {"MASTER_PORT": str(free.getsockname()[1]), "SLURM_JOB_NAME": "test", "SLURM_LOCALID": "0"}
        job |= {"SLURM_NTASKS": "2", "SLURM_NNODES": "2", "SLURM_NTASKS_PER_NODE": "1"}
        tasks = [python(*command, "--accumulate", 2, **job, SLURM_PROCID=rank, SLURM_NODEID=rank) for rank in "01"]
        try:
            assert [finish(task).count("epoch 2/2") for task in tasks] == [1, 0]
        finally:
            tasks[1].kill()
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=2e-5)  # a step moves a weight by about 1e-3
    for own, expected in zip(scores(tmp_path / "two"), scores(tmp_path / "one"), strict=True):
        assert own == pytest.approx(expected, abs=1e-5)


def test_bad_input_is_one_message_and_no_traceback(tmp_path):
    _, manifest = make_plate(tmp_path, 4)
    os.truncate(tmp_path / "images/r2_ER.tif", 300)
    process = python("-m", "chvit", "train", manifest, "--out", tmp_path / "run")
    (message,) = process.communicate(timeout=600)[1].splitlines()
    assert process.returncode == 1
    assert "row 3 (line 4)" in message and "r2_ER.tif: it is truncated" in message
