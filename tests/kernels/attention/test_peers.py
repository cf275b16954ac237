"""The backends that run other people's GPU kernels, on meta tensors and against stand-ins with their signatures."""

import sys
import types

import pytest
import torch

from chvit_kernels import BackendError, backends, chooser, dispatch, runtime, varlen_attention
from chvit_kernels.attention import dense, peers, torch_backend
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.attention.op import OP
from chvit_kernels.backends import preferring_capturable, recording
from tests.kernels.attention import formula
from tests.proof import DEVICE, in_nan, passes

QKV = torch.randn(10, 3, 2, 8, generator=torch.Generator().manual_seed(0))
EDGES = torch.tensor([0, 3, 8], dtype=torch.int32)
PACKED = ["flash", "flash3", "flash4", "cudnn_varlen"]


class OnGpu(torch.Tensor):
    is_cuda = True
    device = torch.device("cuda", 0)


def on_gpu(monkeypatch, capability):
    for module in runtime, dense, peers:
        monkeypatch.setattr(module, "capability", lambda _: capability)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(("kernel", "size"), [("FLASH", 64), ("CUDNN", 64), ("EFFICIENT", 64), ("EFFICIENT", 20)])
def test_calls_of_the_dense_kernels_fit_their_schemas(kernel, size):
    q, k, v = meta(2, 37, 3, 4, size).permute(2, 0, 3, 1, 4)
    out, lse = getattr(dense, kernel).forward(q, k, v, 0.1)
    assert (out.shape, lse.shape) == (q.shape, (2, 4, 37))
    assert [grad.shape for grad in getattr(dense, kernel).backward(out, q, k, v, out, lse, 0.1)] == [q.shape] * 3


def test_calls_of_pytorchs_packed_kernels_fit_their_schemas():
    call = peers.Call(meta(400, 3, 4, 64), meta(3, dtype=torch.int32), 200, 0.1)
    for forward in peers._aten_forward, peers._cudnn_forward:
        out, lse, *_ = forward(call)
        assert out.shape == (400, 4, 64)
    assert lse.shape == (4, 400)
    assert peers._aten_backward(call, out, out, lse).shape == call.qkv.shape


@pytest.mark.parametrize(
    ("capability", "dtype", "size", "kernel"),
    [
        ((5, 2), torch.float32, 64, "EFFICIENT"),
        ((7, 5), torch.float16, 64, "EFFICIENT"),
        ((7, 0), torch.bfloat16, 20, "EFFICIENT"),
        ((8, 0), torch.float16, 20, "EFFICIENT"),
        ((8, 0), torch.bfloat16, 64, "FLASH"),
        ((9, 0), torch.float64, 64, "CHUNKED"),
    ],
    ids=str,
)
def test_every_gpu_gets_a_fused_kernel(monkeypatch, capability, dtype, size, kernel):
    on_gpu(monkeypatch, capability)
    assert dense.best(torch.zeros(1, size, dtype=dtype).as_subclass(OnGpu)) is getattr(dense, kernel)


def test_the_memory_efficient_kernel_gets_input_that_an_old_gpu_takes(monkeypatch):
    on_gpu(monkeypatch, (7, 5))
    x = torch.randn(2, 5, 3, 20).bfloat16().transpose(1, 2)
    given = dense._for_efficient(x.as_subclass(OnGpu)).as_subclass(torch.Tensor)
    assert given.dtype == torch.float32 and given.transpose(1, 2).is_contiguous()
    assert torch.equal(given, torch.cat([x.float(), torch.zeros(2, 3, 5, 4)], 3))


def test_without_a_c_compiler_triton_declines(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", "")
    assert "needs a C compiler" in runtime._compiler_missing.__wrapped__()


def test_dense_cudnn_is_not_given_a_single_key():
    edges, qkv = torch.tensor([0, 1, 2], dtype=torch.int32), QKV[:2]
    args = qkv, Lengths("", edges, None, 2, 1), 0.3
    out, lse = torch_backend.CUDNN.forward(*args)  # On a CPU, any call of cuDNN would raise.
    expected = passes(lambda x: formula.varlen_attention(x, edges, 0.3), [qkv], [qkv[:, 0]])
    torch.testing.assert_close([out, torch_backend.CUDNN.backward(qkv[:, 0], out, lse, *args)], expected)


def attend(q, k, v, cu, longest, scale):
    """What the kernels do: nothing is written to the padding."""
    out, lse = torch_backend.TORCH.forward(torch.stack([q, k, v], 1), Lengths("", cu, None, len(q), longest), scale)
    out[cu[-1] :] = lse[:, cu[-1] :] = torch.nan
    return out, lse


def differentiate(dout, q, k, v, out, lse, cu, longest, scale, targets):
    lengths = Lengths("", cu, None, len(q), longest)
    grads = torch_backend.TORCH.backward(dout, out, lse, torch.stack([q, k, v], 1), lengths, scale)
    grads[cu[-1] :] = torch.nan
    return [target.copy_(grad) for target, grad in zip(targets, grads.unbind(1), strict=True)]


class Flash2:
    def _flash_attn_varlen_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal):
        return *attend(q, k, v, cu_q, max_q, softmax_scale), None, None

    def _flash_attn_varlen_backward(
        dout, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, max_q, max_k, dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
    ):  # fmt: skip
        differentiate(dout, q, k, v, out, lse, cu_q, max_q, softmax_scale, (dq, dk, dv))


class Flash3:
    def flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *, softmax_scale, return_attn_probs=False
    ):
        results = attend(q, k, v, cu_seqlens_q, max_seqlen_q, softmax_scale)
        return results if return_attn_probs else results[0]

    def _flash_attn_backward(
        dout, q, k, v, out, softmax_lse, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dq, dk, dv,
        softmax_scale, deterministic,
    ):  # fmt: skip
        differentiate(dout, q, k, v, out, softmax_lse, cu_seqlens_q, max_seqlen_q, softmax_scale, (dq, dk, dv))


class Flash4:
    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, return_lse=False
    ):
        out, lse = attend(q, k, v, cu_seqlens_q, max_seqlen_q, softmax_scale)
        return out, lse if return_lse else None

    def _flash_attn_bwd(
        q, k, v, out, dout, lse, *, softmax_scale, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        deterministic, dq, dk, dv,
    ):  # fmt: skip
        differentiate(dout, q, k, v, out, lse, cu_seqlens_q, max_seqlen_q, softmax_scale, (dq, dk, dv))


def cudnn_backward(*args, **keywords):
    """Reads its arguments by the names of the installed PyTorch's schema."""
    names = [argument.name for argument in torch.ops.aten._cudnn_attention_backward.default._schema.arguments]
    given = types.SimpleNamespace(**dict(zip(names, args, strict=False)), **keywords)
    assert given.attn_bias is None and given.dropout_p == 0 and given.is_causal is False
    tensors = given.grad_out, given.query, given.key, given.value, given.out, given.logsumexp
    return differentiate(*tensors, given.cum_seq_k, given.max_k, given.scale, torch.empty(3, *given.out.shape))


@pytest.fixture
def stand_ins(monkeypatch):
    from torch.nn.attention import varlen

    for name, module in (peers._FLASH_2, Flash2), (peers._FLASH_3, Flash3), (peers._FLASH_4, Flash4):
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(peers, "aten", types.SimpleNamespace(_cudnn_attention_backward=cudnn_backward))
    monkeypatch.setattr(
        varlen, "varlen_attn", lambda q, k, v, cu, _, n, __, *, return_aux, scale: attend(q, k, v, cu, n, scale)
    )
    for name in PACKED:
        monkeypatch.setitem(OP.backends, name, OP.backends[name]._replace(declines=lambda *_: None))


@pytest.mark.parametrize("name", PACKED)
@pytest.mark.parametrize("captured", [False, True])
def test_a_compiled_call_runs_the_peer_and_clears_its_padding(stand_ins, monkeypatch, name, captured):
    torch.compiler.reset()
    monkeypatch.setattr(peers, "capturing", lambda: captured)
    monkeypatch.setattr(peers, "triton_declines", lambda *_: "absent")
    op = torch.compile(lambda x: varlen_attention(x, EDGES, 5, backend=name), fullgraph=True, backend="aot_eager")
    with recording() as ran:
        got = passes(op, [QKV], [QKV[:, 0]])
    torch.testing.assert_close(got, passes(lambda x: formula.varlen_attention(x, EDGES), [QKV], [QKV[:, 0]]))
    assert ran == {"varlen_attention": {name}} and backends.why_not_capturable(ran) is None


@pytest.mark.kernel
@pytest.mark.parametrize("end", [0, 37, 300, 400])
def test_in_a_graph_a_kernel_clears_the_padding(monkeypatch, end):
    monkeypatch.setattr(peers, "capturing", lambda: True)
    x = in_nan(torch.ones(300, 2, 24, dtype=torch.bfloat16))
    peers._cleared(x, Lengths("", torch.tensor([0, end], dtype=torch.int32, device=DEVICE), None, 300, 300))
    assert x[:end].eq(1).all() and x[end:].eq(0).all()
    assert x._base[16 + x.numel() :].isnan().all()


def test_the_trial_fails_a_peer_that_lets_the_padding_leak(stand_ins):
    trial = OP.trial(QKV, Lengths("", EDGES, EDGES, 10, 5), 0.3)
    right = OP.backends["flash3"]
    leaking = right._replace(forward=lambda qkv, *rest: right.forward(qkv + 0 * qkv[-1], *rest))
    assert trial.error(right) < trial.tolerance < trial.error(leaking)


@pytest.mark.parametrize(
    ("name", "capability", "max_seqlen", "reason"),
    [
        ("flash3", (8, 0), 200, "it needs sm_90$"),
        ("flash4", (8, 9), 200, "it needs sm_90 or sm_100"),
        ("cudnn_varlen", (8, 0), 200, "no ragged cuDNN for this GPU"),
        ("cudnn_varlen", (9, 0), 128, "it takes more than 128"),
        ("varlen", (7, 5), 200, "it needs sm_80"),
    ],
)
def test_a_peer_says_why_it_declines(monkeypatch, name, capability, max_seqlen, reason):
    from torch.nn.attention import varlen

    on_gpu(monkeypatch, capability)
    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: capability >= (9, 0))
    with pytest.raises(BackendError, match=reason):
        OP.resolve(name, QKV.half().as_subclass(OnGpu), Lengths("", EDGES, EDGES, 10, max_seqlen), 0.3)


def test_a_package_that_is_absent_or_broken_is_a_reason():
    assert peers._missing("chvit-absent", "chvit") == "chvit-absent is not installed"
    assert peers._missing("torch", "torch.absent").startswith("torch does not import")


@pytest.mark.parametrize("name", ["cudnn", "cudnn_varlen"])
def test_auto_stops_taking_cudnn_when_shapes_keep_changing(monkeypatch, name):
    for each, backend in OP.backends.items():
        reason = None if each in (name, "triton") else "absent"
        monkeypatch.setitem(OP.backends, each, backend._replace(declines=lambda *_, reason=reason: reason))
    monkeypatch.setitem(OP._planned, name, set())
    monkeypatch.setattr(chooser, "choose", lambda op, shape, device, candidates, *_, **__: min(candidates))

    def taken(length):
        edges = torch.tensor([0, length], dtype=torch.int32)
        qkv = torch.zeros(length, 3, 1, 8).as_subclass(OnGpu)
        return OP.resolve("auto", qkv, Lengths("", edges, edges, length, length), 0.3)

    assert [taken(length) for length in range(200, 211)] == [name] * 8 + ["triton"] * 3
    assert taken(203) == name
    unread = Lengths("", torch.empty(2, dtype=torch.int32, device="meta"), None, 203, 203)  # Reading it would raise.
    without_host_copy = OP.resolve("auto", torch.zeros(203, 3, 1, 8).as_subclass(OnGpu), unread, 0.3)
    assert without_host_copy == ("triton" if name == "cudnn" else name)
    if name == "cudnn_varlen":
        with preferring_capturable():
            assert taken(300) == name
        monkeypatch.setattr(dispatch, "capturing", lambda: True)
        assert (taken(300), taken(301)) == (name, "triton")
