"""The kernels' benchmarks call a peer by what really ran."""

import pytest
import torch
from attention_peers import flex_mask, varlen_kernel
from compiling import surely_compiled
from harness import DEVICE
from torch.nn.attention.flex_attention import create_mask

from tests.kernels.axial_attention.formula import mask


def test_flex_attention_gets_the_axial_mask():
    got = create_mask(flex_mask([13, 9], 4), None, None, 22, 22, DEVICE)[0, 0]
    assert torch.equal(got.cpu(), torch.block_diag(mask(3, 4, 1), mask(2, 4, 1)))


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
