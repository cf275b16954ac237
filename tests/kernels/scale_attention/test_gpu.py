"""What only a GPU can show: real sizes, streams, graphs and devices."""

import pytest
import torch

from chvit_kernels.scale_attention import scale_attention
from tests.kernels.scale_attention.formula import ALL_DTYPES, formula, short
from tests.proof import assert_error_rule, passes

pytestmark = pytest.mark.gpu


def problem(patches, tokens, dtype=torch.bfloat16, device="cuda"):
    qkv = torch.randn(patches, tokens, 3, 12, 64, dtype=dtype, device=device)
    return qkv, torch.randn_like(qkv[:, :, 0])


def run(backend, qkv, d_out):
    return passes(lambda x: scale_attention(x, backend=backend), [qkv], [d_out])


def assert_right(results, qkv, d_out):
    """The first patches, the last, and some between: the oracle would not fit in memory for all."""
    assert all(result.isfinite().all() for result in results)
    sample = torch.linspace(0, len(qkv) - 1, 32, dtype=torch.float64).round().long().tolist()
    qkv, d_out = qkv[sample], d_out[sample]
    plain, oracle = passes(formula, [qkv], [d_out]), passes(formula, [qkv.double()], [d_out])
    for got, *expected in zip(results, plain, oracle, strict=True):
        assert_error_rule(got[sample], *expected)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=short)
@pytest.mark.parametrize("tokens", [6, 22, 86])
def test_batch_128_gives_the_same_right_bits_twice(backend, tokens, dtype):
    inputs = problem(128 * 49, tokens, dtype)
    results = run(backend, *inputs)
    assert_right(results, *inputs)
    assert all(map(torch.equal, results, run(backend, *inputs)))


def test_an_output_of_over_2_to_the_31_elements(backend):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of free GPU memory")
    inputs = problem(2**31 // (6 * 12 * 64) + 7, 6)
    assert_right(run(backend, *inputs), *inputs)


def test_the_current_stream(backend):
    qkv, d_out = problem(49, 22)
    expected, late = run(backend, qkv, d_out), torch.zeros_like(qkv)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A kernel on another stream would run before the copy.
        got = run(backend, late.copy_(qkv), d_out)
    torch.cuda.synchronize()
    assert all(map(torch.equal, got, expected))


@pytest.mark.parametrize("tokens", [6, 86])
def test_cuda_graph(backend, tokens):
    qkv, d_out = problem(49, tokens)
    run(backend, qkv, d_out)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run(backend, qkv, d_out)
    qkv.normal_()
    graph.replay()
    assert all(map(torch.equal, captured, run(backend, qkv, d_out)))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device(backend):
    inputs = problem(49, 86, device="cuda:1")
    assert_right(run(backend, *inputs), *inputs)
    assert torch.cuda.current_device() == 0


def test_auto_takes_any_shape():
    for tokens, head_size in (22, 64), (22, 48), (130, 64):
        qkv = torch.randn(49, tokens, 3, 2, head_size, dtype=torch.bfloat16, device="cuda")
        d_out = torch.randn_like(qkv[:, :, 0])
        assert_right(run("auto", qkv, d_out), qkv, d_out)
