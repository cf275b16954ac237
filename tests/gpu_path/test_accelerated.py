"""Other people's models after `accelerate`, at their own depth and width."""

import json
import subprocess
import sys

import gpu
import pytest
import timm
import torch

import chvit
from chvit_kernels import use_backend
from chvit_kernels.backends import preferring_capturable
from tests import null_gpu

pytestmark = pytest.mark.null_gpu


@pytest.mark.oldest_torch
def test_a_timm_vit_trains_and_is_captured():
    with torch.device("cuda"):
        model, x = (
            timm.create_model("vit_small_patch14_dinov2", img_size=224, drop_path_rate=0.1),
            torch.empty(16, 3, 224, 224),
        )

    def step():
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            model(x).sum().backward()

    with use_backend("triton"), preferring_capturable():
        chvit.accelerate(model)
        step()
        null_gpu.counts()
        step()
        counted = null_gpu.counts()
        assert (counted["launch: attention_forward"], counted["launch: linear_norm"], counted["waits"]) == (12, 24, 0)
        model.zero_grad()
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            step()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_benchmark_runs(tmp_path):
    command = [sys.executable, "bench/accelerated.py", "--rounds", "2", "--out", tmp_path]
    subprocess.run(command, cwd=gpu.ROOT, check=True)
    rows = json.loads((tmp_path / "accelerated.json").read_text())["rows"]
    assert [row["model"] for row in rows] == ["original", "accelerated"] * 2
