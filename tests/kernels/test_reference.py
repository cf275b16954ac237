"""What only the reference backend supports works there, and fails on the others with that remedy."""

import pytest
import torch
from torch.autograd import forward_ad

from chvit_kernels import BackendError, add_layer_norm, mlp, patch_embed, plan_planes, use_backend, varlen_attention
from chvit_kernels.attention import cls_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.backends import current_backend
from chvit_kernels.linear import linear, linear_add_layer_norm
from chvit_kernels.patch_embed.layout import Planes
from chvit_kernels.scale_attention import first_token_attention, scale_attention

EDGES = torch.tensor([0, 4, 4, 6], dtype=torch.int32)
PLANES = plan_planes(torch.tensor([[True, True], [False, True]]))
REMEDY = r'use_backend\("reference"\)'


def named():
    """On a CPU, "auto" computes so small a layer by its formula, which supports everything."""
    return "torch" if current_backend() == "auto" else "auto"


# Each op as a function of `cu_seqlens`, the plan and its differentiable inputs, with the shapes of those.
OPS = {
    "varlen_attention": (lambda cu, _, qkv: varlen_attention(qkv, cu, 4, cu_seqlens_host=cu), [(7, 3, 2, 4)]),
    "axial_attention": (lambda _, planes, qkv: axial_attention(qkv, planes.cu_seqlens(2), 5, 2), [(9, 3, 1, 4)]),
    "cls_attention": (lambda cu, _, q, kv: cls_attention(q, kv, cu, cu_seqlens_host=cu), [(3, 2, 4), (7, 2, 2, 4)]),
    "add_layer_norm": (lambda cu, _, *inputs: add_layer_norm(*inputs)[0], [(3, 4), (3, 4), (4,), (4,)]),
    "patch_embed": (
        lambda _, planes, images, *weights: patch_embed(images, planes, *weights),
        [(2, 2, 2, 4), (3, 2, 2), (3,), (2, 3), (2, 2, 3), (3,)],
    ),
    "linear": (lambda cu, _, *inputs: linear(*inputs, backend=named()), [(3, 4), (5, 4), (5,)]),
    "linear_add_layer_norm": (
        lambda cu, _, *inputs: linear_add_layer_norm(*inputs, backend=named())[0],
        [(3, 4), (5, 4), (5,), (3, 5), (5,), (5,)],
    ),
    "mlp": (lambda cu, _, *inputs: mlp(*inputs, backend=named()), [(3, 4), (5, 4), (5,), (2, 5), (2,)]),
    "scale_attention": (lambda cu, _, qkv: scale_attention(qkv), [(2, 3, 3, 2, 4)]),
    "first_token_attention": (lambda cu, _, q, kv: first_token_attention(q, kv), [(2, 2, 4), (2, 3, 2, 2, 4)]),
}
ops = pytest.mark.parametrize("op", OPS)


def case(op):
    function, shapes = OPS[op]
    inputs = tuple(torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes)
    return lambda *args: function(EDGES, PLANES, *args), inputs


class Everything(torch.nn.Module):
    def forward(self, cu, table, starts, *inputs):
        rest, planes = iter(inputs), Planes(table, starts)
        outputs = [function(cu, planes, *[next(rest) for _ in shapes]) for function, shapes in OPS.values()]
        return tuple(outputs) if current_backend() == "reference" else tuple(outputs[:1])


def everything(edges=EDGES, planes=PLANES):
    return edges, *planes, *(torch.randn(shape) for _, shapes in OPS.values() for shape in shapes)


def other_layout():
    return everything(torch.tensor([0, 1, 4, 7], dtype=torch.int32), plan_planes(torch.tensor([[1, 0], [1, 1]]).bool()))


@ops
def test_first_second_and_forward_derivatives(op):
    function, inputs = case(op)
    with use_backend("reference"):
        assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@ops
@pytest.mark.filterwarnings("error:There is a performance drop")
def test_torch_func(op):
    function, inputs = case(op)
    batch, every = [torch.stack([x, 2 * x]).detach() for x in inputs], tuple(range(len(inputs)))
    with use_backend("reference"):
        jacobian = torch.func.jacrev(function, every)(*inputs)
        per_sample = torch.func.vmap(torch.func.grad(lambda *args: function(*args).square().sum(), every))(*batch)
    torch.testing.assert_close(jacobian, torch.autograd.functional.jacobian(function, inputs))
    torch.testing.assert_close(
        [g[0] for g in per_sample], torch.autograd.grad(function(*inputs).square().sum(), inputs)
    )


@pytest.mark.slow_except(strict=False)
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_holds_standard_operators_and_serves_other_lengths(strict):
    with use_backend("reference"):
        program, inputs = torch.export.export(Everything(), everything(), strict=strict), other_layout()
        torch.testing.assert_close(program.module()(*inputs), Everything()(*inputs))
    assert "chvit" not in program.graph_module.code


@pytest.mark.slow
def test_onnx():
    onnxruntime, inputs = pytest.importorskip("onnxruntime"), other_layout()
    with use_backend("reference"):
        program, expected = torch.onnx.export(Everything().eval(), everything(), verbose=False), Everything()(*inputs)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    used = {entry.name for entry in session.get_inputs()}
    names = ["cu", "table", "starts", *(f"inputs_{index}" for index in range(len(inputs) - 3))]
    got = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True) if name in used})
    torch.testing.assert_close(tuple(map(torch.from_numpy, got)), expected)
    with pytest.raises(Exception, match=REMEDY):
        torch.onnx.export(Everything().eval(), everything(), verbose=False)


@ops
def test_elsewhere_they_fail_with_the_remedy(op):
    function, inputs = case(op)
    with pytest.raises(BackendError, match=f"torch.func.*{REMEDY}"):
        torch.func.grad(lambda *args: function(*args).sum())(*inputs)
    with pytest.raises(BackendError, match=f"torch.func.*{REMEDY}"):
        torch.func.vmap(function)(*(x[None] for x in inputs))
    with pytest.raises(BackendError, match=f"forward-mode.*{REMEDY}"), forward_ad.dual_level():
        function(*inputs[:-1], forward_ad.make_dual(inputs[-1].detach(), inputs[-1].detach()))
    # The output's gradient is a constant here, so only the saved inputs tie the gradient to the graph.
    gradient = torch.autograd.grad(function(*inputs).sum(), inputs[0], create_graph=True)[0]
    with pytest.raises(BackendError, match=f"second derivative.*{REMEDY}"):
        gradient.square().sum().backward()


def test_the_environment_can_pin_it(monkeypatch):
    function, inputs = case("varlen_attention")
    monkeypatch.setenv("CHVIT_BACKEND", "reference")
    torch.testing.assert_close(torch.func.vmap(function)(inputs[0][None])[0], function(*inputs))


def test_it_checks_lengths_that_it_can_read():
    with pytest.raises(ValueError, match="max_seqlen is 3"):
        varlen_attention(torch.randn(7, 3, 1, 4), EDGES, 3, backend="reference")
