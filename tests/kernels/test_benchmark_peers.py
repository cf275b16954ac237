"""The kernels' benchmarks call a peer by what really ran."""

import pytest
import torch
from attention_peers import varlen_kernel
from compiling import surely_compiled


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
