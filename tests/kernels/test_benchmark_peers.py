"""The kernels' benchmarks call a peer by what really ran."""

import json
import sys

import ops
import pytest
import torch
from lib.attention_peers import flex_mask, varlen_kernel
from lib.compiling import surely_compiled
from lib.harness import DEVICE
from torch.nn.attention.flex_attention import create_mask

from tests.kernels.axial_attention.formula import mask


def test_flex_attention_gets_the_axial_mask():
    got = create_mask(flex_mask([13, 9], 4), None, None, 22, 22, DEVICE)[0, 0]
    assert torch.equal(got.cpu(), torch.block_diag(mask(3, 4, 1), mask(2, 4, 1)))


@pytest.mark.parametrize("op", ["varlen_attention", "cls_attention", "axial_attention", "mlp", "linear"])
def test_an_op_is_set_beside_compiled_pytorch_that_computes_the_same(op, tmp_path, monkeypatch):
    """The rehearsal of `gpu.py rest` takes the other ops."""
    monkeypatch.setattr(sys, "argv", ["ops.py", "--op", op, "--toy", "--out", str(tmp_path)])
    monkeypatch.setattr(ops.Report, "plot", lambda *_, **__: None)
    ops.main()
    ours, eager, compiled = json.loads((tmp_path / "ops.json").read_text())["rows"]
    assert (eager["peer"], compiled["peer"]) == ("eager", "torch.compile")
    assert ours["x torch.compile"] == compiled["ms"] / ours["ms"]


def test_a_compiled_peer_that_runs_eagerly_raises():
    double = surely_compiled(lambda x: 2 * x)
    with torch.compiler.set_stance(force_backend="eager"):
        assert double(torch.ones(1)) == 2
    with torch.compiler.set_stance("force_eager"), pytest.raises(RuntimeError, match="ran eagerly"):
        double(torch.ones(1))


@pytest.mark.parametrize(
    ("operator", "kernel"),
    [
        ("_cudnn_attention_forward", "cuDNN"),
        ("_flash_attention_forward", "FlashAttention-2"),
        ("mm", "an unknown kernel"),
    ],
)
def test_torchs_varlen_attention_is_named_by_its_operator(operator, kernel):
    def run():
        with torch.profiler.record_function(f"aten::{operator}"):
            pass

    assert varlen_kernel(run) == kernel
