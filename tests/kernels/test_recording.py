"""Which backends ran, and whether a CUDA graph can hold them."""

import threading

import pytest
import torch

from chvit_kernels import BackendError, add_layer_norm, chooser, cpu, dispatch, use_backend, varlen_attention
from chvit_kernels.attention.op import OP
from chvit_kernels.backends import preferring_capturable, recording, why_not_capturable

EDGES = torch.tensor([0, 4], dtype=torch.int32)


def layers(qkv):
    out = varlen_attention(qkv, EDGES, 4).flatten(1)
    return add_layer_norm(out, out, out[0], out[1])[0].sum()


@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_compiled_code_reports_and_does_not_compile_again_for_it(backend):
    torch.compiler.reset()
    graphs, qkv = [], torch.randn(4, 3, 1, 8)
    compiled = torch.compile(layers, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with use_backend(backend):
        with recording() as first:
            compiled(qkv)
        compiled(qkv)
        with recording() as later:
            compiled(qkv)
    assert first == {"varlen_attention": {backend}, "add_layer_norm": {backend}}
    assert later == (first if backend == "torch" else {})
    assert len(graphs) == 1


def test_other_threads_report_to_every_open_recording_and_to_no_closed_one():
    with recording() as closed:
        pass
    thread = threading.Thread(target=layers(torch.randn(4, 3, 1, 8, requires_grad=True)).backward)
    with recording() as outer, recording() as inner:
        thread.start()
        thread.join()
    taken = {"cpu" if cpu.expected_to_win(torch.empty(0)) else "torch"}
    assert outer == inner == {"varlen_attention": taken, "add_layer_norm": taken}
    assert closed == {}


def test_the_reason_names_the_op_and_the_backend():
    fine = {"varlen_attention": {"triton", "varlen", "reference"}, "add_layer_norm": {"torch"}}
    assert why_not_capturable(fine) is None
    assert why_not_capturable(fine | {"cls_attention": {"triton", "torch"}}).startswith(
        "cls_attention runs on the torch backend: it reads the lengths on the host"
    )


def test_a_capture_refuses_such_a_backend(monkeypatch):
    monkeypatch.setattr(dispatch, "capturing", lambda: True)
    with pytest.raises(BackendError, match="a CUDA graph cannot replay"):
        varlen_attention(torch.randn(4, 3, 1, 8), EDGES, 4, backend="torch")


@pytest.mark.parametrize(("triton_declines", "expected"), [(None, "triton"), ("no Triton", "torch")])
def test_a_warm_up_passes_over_a_faster_backend_that_cannot_be_captured(monkeypatch, triton_declines, expected):
    class OnGpu(torch.Tensor):
        is_cuda = True

    for name, backend in OP.backends.items():
        reason = {"triton": triton_declines, "torch": None}.get(name, "absent")
        monkeypatch.setitem(OP.backends, name, backend._replace(declines=lambda *_, reason=reason: reason))
    monkeypatch.setattr(
        chooser, "choose", lambda op, shape, device, candidates, *_, **__: min(candidates, default=None)
    )
    qkv, *rest = OP.examples(torch.device("cpu"), torch.float16)[0]
    assert OP.resolve("auto", qkv.as_subclass(OnGpu), *rest) == "torch"
    with preferring_capturable():
        assert OP.resolve("auto", qkv.as_subclass(OnGpu), *rest) == expected
