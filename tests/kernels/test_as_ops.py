"""Each op under `opcheck` and `torch.compile(fullgraph=True)`, and traced on CUDA tensors that do not exist."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from chvit_kernels import add_layer_norm, patch_embed, plan_planes, use_backend, varlen_attention
from chvit_kernels.attention import cls_attention
from chvit_kernels.axial_attention import axial_attention
from chvit_kernels.linear import linear
from chvit_kernels.mlp import mlp_add_layer_norm
from chvit_kernels.patch_embed.layout import Planes
from tests.proof import DEVICE, passes

pytestmark = pytest.mark.kernel
backends = pytest.mark.parametrize("backend", ["torch", "triton"])
OPS = ["varlen_attention", "cls_attention", "patch_embed", "axial_attention", "add_layer_norm", "linear", "mlp_hidden"]
SHAPES = {
    "varlen_attention": [(7, 3, 1, 16)],
    "axial_attention": [(9, 3, 1, 16)],
    "cls_attention": [(2, 1, 16), (7, 2, 1, 16)],
    "add_layer_norm": [(5, 16), (5, 16), (16,), (16,)],
    "patch_embed": [(2, 2, 4, 8), (16, 4, 4), (16,), (2, 16), (2, 2, 16), (16,)],
    "linear": [(5, 16), (24, 16), (24,)],
    "mlp_hidden": [(5, 16), (24, 16), (24,), (16, 24), (16,), (5, 16), (16,), (16,)],
}


def layout(device=DEVICE):
    planes = plan_planes(torch.tensor([[True, True], [False, True]]), device=device)
    return torch.tensor([0, 4, 6], dtype=torch.int32, device=device), planes


def public(op, edges, planes):
    return {
        "varlen_attention": lambda qkv: varlen_attention(qkv, edges, 4),
        "axial_attention": lambda qkv: axial_attention(qkv, planes.cu_seqlens(2), 5, 2),
        "cls_attention": lambda q, kv: cls_attention(q, kv, edges),
        "add_layer_norm": lambda *inputs: add_layer_norm(*inputs)[0],
        "patch_embed": lambda images, *weights: patch_embed(images, planes, *weights),
        "linear": linear,
        "mlp_hidden": lambda *inputs: mlp_add_layer_norm(*inputs)[0],
    }[op]


@backends
@pytest.mark.parametrize("op", OPS[:4])
def test_opcheck(op, backend):
    inputs = [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in SHAPES[op]]
    edges, planes = layout()
    arguments = {
        "varlen_attention": (*inputs, edges, None, 4, 0.25, None),
        "axial_attention": (*inputs, planes.cu_seqlens(2), None, edges.new_full((2,), 2), None, 5, 1, 0.25),
        "cls_attention": (*inputs[::-1], edges, None, 0.25),
        "patch_embed": (*inputs, planes.table, None, None, 2, None, True),
    }[op]
    assert set(torch.library.opcheck(getattr(torch.ops.chvit, op), (*arguments, backend)).values()) == {"SUCCESS"}


@backends
def test_opcheck_of_the_steps_of_linear_layers(backend):
    x, weight, bias, y = (torch.randn(shape, device=DEVICE) for shape in [(5, 16), (24, 16), (24,), (5, 24)])
    x, weight, y = x.bfloat16(), weight.bfloat16(), y.bfloat16()
    steps = {
        "linear": (x, weight, bias),
        "weight_gradient": (y, x),
        "weight_and_bias_gradient": (y, x),
        "linear_add_layer_norm": (x, weight, bias, y.float(), bias, bias, None, 1e-6),
        "add_layer_norm": (y, y.float(), bias, bias, x[:, 0].float(), 1e-6, torch.bfloat16),
        "add_layer_norm_backward": (y, y.float(), y.float(), x[:, :2].float(), bias, None, torch.bfloat16),
        "mlp_hidden": (x, weight, bias, backend == "triton"),
        "mlp_hidden_backward": (x, weight.T, y),
    }
    for op, arguments in steps.items():
        torch.library.opcheck(
            getattr(torch.ops.chvit, op), (*arguments, backend), test_utils=("test_schema", "test_faketensor")
        )


@backends
def test_all_ops_compile_into_one_graph(backend):
    torch.compiler.reset()
    functions = [public(op, *layout()) for op in OPS]

    def everything(*inputs):
        rest = iter(inputs)
        return tuple(function(*[next(rest) for _ in SHAPES[op]]) for op, function in zip(OPS, functions, strict=True))

    inputs = [torch.randn(shape, device=DEVICE) for op in OPS for shape in SHAPES[op]]
    with use_backend(backend):
        cotangents = [torch.randn_like(out) for out in everything(*inputs)]
        expected = passes(everything, inputs, cotangents)
        got = passes(torch.compile(everything, fullgraph=True), inputs, cotangents)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def test_a_compiled_function_follows_use_backend():
    torch.compiler.reset()
    attend = torch.compile(public("varlen_attention", *layout()), fullgraph=True, backend="eager")
    qkv = torch.randn(7, 3, 1, 16, dtype=torch.float64, device=DEVICE)
    attend(qkv)
    with use_backend("triton"), pytest.raises(RuntimeError, match=r"not torch\.float64"):
        attend(qkv)


@pytest.mark.parametrize("op", OPS)
def test_on_cuda_a_trace_holds_the_op_and_leaves_the_choice_to_run_time(op):
    torch.compiler.reset()
    graphs = []
    with FakeTensorMode():
        edges, table = (torch.empty(shape, dtype=torch.int32, device="cuda") for shape in ((3,), (3, 6)))
        inputs = [torch.empty(shape, device="cuda") for shape in SHAPES[op]]
        function = public(op, edges, Planes(table, edges))
        out = torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(*inputs)
    assert out.device.type == "cuda"
    nodes = [node for part in graphs[0].modules() for node in part.graph.nodes]
    (call,) = [node for node in nodes if f"chvit.{op}." in f"{node.target}."]
    assert call.args[-1] == "auto"


@pytest.mark.parametrize("op", OPS)
def test_the_direct_call_and_the_declared_op_give_the_same_bits(op):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **(kwargs or {}))

    function, inputs = public(op, *layout()), [torch.randn(shape, device=DEVICE) for shape in SHAPES[op]]
    with use_backend("triton"):
        cotangents = [torch.randn_like(function(*inputs))]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            direct = passes(function, inputs, cotangents)
        with Watching():
            declared = passes(function, inputs, cotangents)
    assert f"chvit::{op}" in seen and not any(event.name.startswith("chvit::") for event in profile.events())
    assert all(map(torch.equal, direct, declared))
