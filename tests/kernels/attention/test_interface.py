"""Errors, autocast, dropout and the backends that wrap other people's kernels."""

import pytest
import torch

from chvit_kernels import BackendError, use_backend, varlen_attention
from chvit_kernels.attention import dense, grouped
from tests.kernels.attention import formula as oracle
from tests.proof import DEVICE, passes

QKV = torch.randn(10, 3, 2, 8, generator=torch.Generator().manual_seed(0))


def cu(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((QKV[0], cu(0, 3), 3), r"qkv has shape \[3, 2, 8\]; it needs \[T, 3, H, d\]"),
        ((QKV[:, :2], cu(0, 3), 3), r"qkv has shape \[10, 2, 2, 8\]"),
        ((QKV.long(), cu(0, 3), 3), "qkv is torch.int64; it needs float32"),
        ((QKV, cu(0, 3).long(), 3), "cu_seqlens is torch.int64; it needs torch.int32"),
        ((QKV, [0, 3], 3), "cu_seqlens is a list"),
        ((QKV, cu(), 3), r"cu_seqlens has shape \[0\]"),
        ((QKV, cu(1, 3), 3), "cu_seqlens starts at 1"),
        ((QKV, cu(0, 5, 3), 5), "cu_seqlens falls from 5 to 3 at index 2"),
        ((QKV, cu(0, 5, 11), 6), "cu_seqlens ends at 11; it needs to end within the 10 rows"),
        ((QKV, cu(0, 3, 10), 6), "max_seqlen is 6; it needs at least 7"),
        ((QKV, cu(0, 3), torch.tensor(3)), "max_seqlen is a Tensor"),
        ((QKV, cu(0, 3).to("meta"), 3), "cu_seqlens is on meta; it needs to be on cpu, with qkv"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        varlen_attention(*arguments)


def test_a_host_copy_that_differs_is_refused():
    with pytest.raises(ValueError, match="cu_seqlens_host differs"):
        varlen_attention(QKV, cu(0, 3), 5, cu_seqlens_host=cu(0, 4))


@pytest.mark.parametrize(
    ("qkv", "keywords", "message"),
    [
        (QKV.double(), {"backend": "triton"}, "not torch.float64"),
        (torch.randn(10, 3, 1, 160), {"backend": "triton"}, "head size is 160"),
        (QKV, {"backend": "triton", "scale": -1.0}, "positive"),
        (QKV, {"backend": "triton", "dropout": 0.1}, "no attention dropout"),
        (QKV, {"backend": "cudnn"}, "needs a GPU"),
        (QKV, {"backend": "flash"}, "flash backend cannot run"),
    ],
)
def test_a_named_backend_never_falls_back(qkv, keywords, message):
    with pytest.raises(BackendError, match=message):
        varlen_attention(qkv, cu(0, 10), 10, **keywords)


def test_use_backend_reaches_the_op_and_an_argument_wins():
    with use_backend("triton"):
        with pytest.raises(BackendError):
            varlen_attention(QKV.double(), cu(0, 10), 10)
        varlen_attention(QKV.double(), cu(0, 10), 10, backend="torch")
        with use_backend("cuda"):  # This op has no such backend.
            varlen_attention(QKV.double(), cu(0, 10), 10)
    with pytest.raises(ValueError, match="one of auto, triton"):
        varlen_attention(QKV, cu(0, 10), 10, backend="cuda")


@pytest.mark.skipif(DEVICE.type != "cpu", reason="about the interpreter")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(BackendError, match="bfloat16 wrongly"), torch.autocast("cpu", torch.bfloat16):
        varlen_attention(QKV, cu(0, 10), 10, backend="triton")


def test_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        out, grad = passes(lambda x: varlen_attention(x, cu(0, 10), 10), [QKV], [QKV[:, 0]])
    assert (out.dtype, grad.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(out, varlen_attention(QKV.bfloat16(), cu(0, 10), 10))


def test_dropout_is_unbiased_and_keeps_padding_zero():
    many = QKV[:5].repeat(2001, 1, 1, 1)
    out = varlen_attention(many, torch.arange(2001, dtype=torch.int32) * 5, 5, dropout=0.3)
    draws = out[:-5].view(2000, 5, 2, 8)
    assert draws.std(0).min() > 0.05
    torch.testing.assert_close(draws.mean(0), oracle.varlen_attention(QKV[:5], cu(0, 5)), atol=0.08, rtol=0)
    assert not out[-5:].any()


def test_dropout_compiles_into_one_graph():
    torch.compiler.reset()
    edges, qkv = cu(0, 3, 3, 8), torch.cat([QKV[:8], torch.full_like(QKV[:2], torch.nan)])
    attend = torch.compile(varlen_attention, fullgraph=True, backend="aot_eager")
    expected = passes(lambda x: oracle.varlen_attention(x, edges), [qkv], [QKV[:, 0]])
    torch.testing.assert_close(passes(lambda x: attend(x, edges, 5, dropout=1e-12), [qkv], [QKV[:, 0]]), expected)
    assert not torch.allclose(attend(qkv, edges, 5, dropout=0.5), expected[0], atol=0.1)


def test_the_lengths_are_read_once(monkeypatch):
    reads, tolist = [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    varlen_attention(QKV, cu(0, 3, 10), 7, cu_seqlens_host=cu(0, 3, 10))
    assert len(reads) == 1


@pytest.mark.parametrize("path", ["sdpa", "chunked"])
def test_the_paths_of_other_devices(path, monkeypatch):
    monkeypatch.setattr(dense, "best", lambda _: dense.CHUNKED)
    monkeypatch.setattr(dense, "_CHUNK_SCORES", 20)
    edges, qkv = cu(0, 3, 3, 5, 8), QKV.double()
    op = {
        "sdpa": lambda x: grouped.sdpa(x, edges.tolist(), 0.4, 0.0),
        "chunked": lambda x: varlen_attention(x, edges, 3, scale=0.4),
    }[path]
    expected = passes(lambda x: oracle.varlen_attention(x, edges, 0.4), [qkv], [qkv[:, 0]])
    torch.testing.assert_close(passes(op, [qkv], [qkv[:, 0]]), expected)
