"""The short ways that keep the host's time down."""

import json
import subprocess
import sys

import gpu
import pytest
import torch

import chvit
from chvit_kernels import use_backend
from chvit_kernels.attention.ragged import clear_padding
from chvit_kernels.backends import recording
from chvit_kernels.launching import Launcher
from tests import null_gpu

pytestmark = pytest.mark.null_gpu


@pytest.mark.oldest_torch
def test_a_launcher_takes_the_kernel_that_triton_would_take():
    constants = {"WIDTH": 8, "BLOCK": 2048}
    launch = Launcher(clear_padding, torch.device("cuda", 0), **constants)
    x, end = torch.empty(1024, device="cuda"), torch.empty(1, dtype=torch.int32, device="cuda")
    calls = [(x, end, 32), (x[1:], end, 32), (x.half(), end, 32), (x, end, 33)]
    null_gpu.counts()
    for arguments in 2 * calls:
        launch((1, 1, 1), *arguments)
    assert null_gpu.counts()["launch: clear_padding"] == 2 * len(calls)
    theirs = {clear_padding[1,](*arguments, **constants).hash for arguments in calls}
    assert len(theirs) == 3  # The length makes no new kernel.
    assert {kernel.hash for kernel, *_ in launch._compiled.values()} == theirs


def test_a_run_keeps_its_choices_apart_by_backend_and_still_reports_them():
    model, x = chvit.channelvit_small(depth=4).cuda(), torch.empty(2, 3, 32, 32, device="cuda")
    for backend in "triton", "torch", "triton":
        null_gpu.counts()
        with use_backend(backend):
            model(x).sum().backward()
            assert null_gpu.counts()["launch: attention_forward"] == 3 * (backend == "triton")
            out = model(x)
            with recording() as in_backward:
                out.sum().backward()
        assert in_backward["varlen_attention"] == {backend}


def test_a_loss_that_is_kept_holds_no_workspace():
    model, x = chvit.channelvit_small(depth=4).cuda(), torch.empty(2, 3, 32, 32, device="cuda")
    losses, held = [], []
    for _ in range(3):
        with use_backend("triton"):
            losses.append(model(x).sum())
            losses[-1].backward()
        held.append(torch.cuda.memory_allocated())
    assert held[2] - held[1] < 100_000  # The workspace of one qkv layer has 1.8 MB.


def test_the_benchmark_of_host_time_runs_and_chvit_launches_less(tmp_path):
    command = [sys.executable, "bench/host_time.py", "--pairs", "2", "--out", tmp_path]
    subprocess.run(command, cwd=gpu.ROOT, check=True)
    rows = json.loads((tmp_path / "host_time.json").read_text())["rows"]
    assert [row["mode"] for row in rows] == ["training", "inference"]
    assert all(0 < row["chvit launches"] < row["plain launches"] / 2 for row in rows), rows
