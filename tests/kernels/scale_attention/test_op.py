"""The op around the kernels: the reference, checks, dispatch, autocast and torch.library."""

import pytest
import torch
import torch.nn.functional as F

from chvit_kernels.backends import BackendError, use_backend
from chvit_kernels.scale_attention import cuda, first_token_attention, op, scale_attention, torch_backend
from tests.kernels.scale_attention.formula import ALL_DTYPES, check, check_first_token, draw, formula, short
from tests.proof import DEVICE, passes


def test_the_formula_is_pytorchs_attention():
    qkv = torch.randn(2, 3, 6, 3, 2, 8, dtype=torch.float64)
    expected = F.scaled_dot_product_attention(*(x.transpose(-2, -3) for x in qkv.unbind(-3))).transpose(-2, -3)
    torch.testing.assert_close(formula(qkv), expected)
    torch.testing.assert_close(scale_attention(qkv), expected)
    torch.testing.assert_close(first_token_attention(qkv[..., 0, 0, :, :], qkv[..., 1:, :, :]), expected[..., 0, :, :])


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=short)
@pytest.mark.parametrize("name", ["torch", "reference"])
def test_the_backends_in_plain_pytorch(name, dtype):
    check(name, draw(2, 130, 3, 2, 24, dtype=dtype))
    check_first_token(name, draw(2, 2, 24, dtype=dtype), draw(2, 22, 2, 2, 24, dtype=dtype))


def test_gradcheck_of_the_written_backward():
    qkv, kv, q = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 3, 3, 2, 4), (2, 3, 2, 2, 4), (2, 1, 2, 4)]
    )
    assert torch.autograd.gradcheck(lambda qkv: op.OP(qkv, None, 0.7, "torch"), [qkv])
    assert torch.autograd.gradcheck(lambda kv, q: op.OP(kv, q, 0.7, "torch"), [kv, q])


@pytest.mark.kernel
@pytest.mark.parametrize("first_token", [False, True])
def test_opcheck(backend, first_token):
    packed = torch.randn(2, 6, 2 if first_token else 3, 1, 32, device=DEVICE, requires_grad=True)
    query = torch.randn(2, 1, 1, 32, device=DEVICE, requires_grad=True) if first_token else None
    torch.library.opcheck(torch.ops.chvit.scale_attention, (packed, query, 0.2, backend))


@pytest.mark.kernel
def test_compiles_to_one_graph(backend):
    def both(qkv):
        first = first_token_attention(qkv[:, :, 0, 0], qkv[:, :, :, 1:], backend=backend)
        return scale_attention(qkv, backend=backend) + first[:, :, None]

    compiled = torch.compile(
        both, fullgraph=True, dynamic=True, backend="inductor" if DEVICE.type == "cuda" else "aot_eager"
    )
    for patches in (2, 3):
        qkv, d_out = (
            torch.randn(1, patches, 6, 3, 1, 32, device=DEVICE),
            torch.randn(1, patches, 6, 1, 32, device=DEVICE),
        )
        torch.testing.assert_close(passes(compiled, [qkv], [d_out]), passes(both, [qkv], [d_out]))


def test_a_cuda_tensor_traces_to_the_op():
    from torch.fx.experimental.proxy_tensor import make_fx

    with torch._subclasses.FakeTensorMode():
        qkv = torch.empty(2, 49, 6, 3, 12, 64, device="cuda", dtype=torch.bfloat16)
        graph = make_fx(lambda x: scale_attention(x))(qkv).graph
    called = {str(node.target) for node in graph.nodes if node.op == "call_function"}
    assert called == {"aten.view.default", "chvit.scale_attention.default"}  # No copy and no permute around it.


@pytest.mark.kernel
def test_autocast(backend):
    qkv = torch.randn(2, 6, 3, 2, 32, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type, torch.float16):
        out = scale_attention(qkv, backend=backend)
    assert torch.equal(out, scale_attention(qkv.half(), backend=backend))
    assert torch.autograd.grad(out.sum(), qkv)[0].dtype == torch.float32


@pytest.mark.kernel
@pytest.mark.parametrize("first_token", [False, True])
def test_the_choosers_trial_passes_a_kernel_and_fails_a_wrong_one(backend, first_token):
    packed, _, scale = op.OP.examples(DEVICE, torch.float16)[0]
    arguments = (packed[:1, :, 1:], packed[:1, :1, 0], scale) if first_token else (packed[:1], None, scale)
    trial, right = op.OP.trial(*arguments), op.OP.backends[backend]
    wrong = right._replace(forward=lambda packed, query, scale: torch_backend.forward(packed, query, 1.1 * scale))
    assert trial.error(right) < trial.tolerance < trial.error(wrong)


@pytest.mark.parametrize("shape", [(6, 3, 64), (2, 6, 2, 4, 64), (2, 0, 3, 4, 64), (2, 6, 3, 4, 0)])
def test_a_bad_shape_names_the_good_ones(shape):
    with pytest.raises(ValueError, match=r"needs \[\.\.\., S, 3, H, d\].*up to 128.*32, 64 or 128"):
        scale_attention(torch.zeros(shape))


def test_other_bad_arguments():
    kv = torch.zeros(2, 6, 2, 4, 8)
    with pytest.raises(TypeError, match=r"torch\.int64"):
        scale_attention(torch.zeros(6, 3, 4, 8, dtype=torch.int64))
    with pytest.raises(ValueError, match="auto, cuda, triton, torch"):
        scale_attention(torch.zeros(6, 3, 4, 8), backend="flash")
    with pytest.raises(ValueError, match=r"it needs \[2, 4, 8\]"):
        first_token_attention(torch.zeros(3, 4, 8), kv)
    with pytest.raises(TypeError, match="like kv"):
        first_token_attention(torch.zeros(2, 4, 8).half(), kv)


@pytest.mark.parametrize(
    ("name", "tokens", "head_size", "dtype", "reason"),
    [
        ("cuda", 129, 64, torch.float16, "S is 129, and it takes 1 to 128"),
        ("cuda", 6, 48, torch.float16, "head size is 48, and it takes 32, 64 or 128"),
        ("cuda", 6, 64, torch.float64, "not torch.float64"),
        ("cuda", 6, 64, torch.float16, "needs a GPU"),
        ("triton", 6, 256, torch.float16, "up to 128"),
        ("triton", 86, 128, torch.float32, "must be 64 or less|needs a GPU|use a GPU"),
        ("triton", 6, 64, torch.float64, "not torch.float64"),
    ],
)
def test_a_named_backend_never_falls_back(name, tokens, head_size, dtype, reason):
    qkv = torch.ones(1, tokens, 3, 1, head_size, dtype=dtype)
    with pytest.raises(BackendError, match=reason):
        scale_attention(qkv, backend=name)
    with use_backend(name), pytest.raises(BackendError, match=reason):
        scale_attention(qkv)
    torch.testing.assert_close(scale_attention(qkv), qkv[:, :, 2])


def test_a_missing_extension_is_a_reason(monkeypatch):
    def missing():
        raise ModuleNotFoundError

    monkeypatch.setattr(cuda, "_extension", missing)
    assert "was not built; install chvit again with nvcc" in cuda._device_declines.__wrapped__(DEVICE)
