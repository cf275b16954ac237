"""GraphedStep against an ordinary loop."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import get_gradient_edge

import chvit
from chvit.step import Recorder
from chvit_kernels import BackendError
from tests.models.common import golden_model
from tests.proof import DEVICE


@pytest.mark.kernel
@pytest.mark.parametrize("images", [4, 3])
def test_replays_follow_new_draws_new_batches_and_the_schedule(captures, images):
    model = golden_model(dtype=torch.float32, hcs="balanced").to(DEVICE).train()
    twin = copy.deepcopy(model)
    optimizer, plain = chvit.adamw(model, eps=1e-4), chvit.adamw(twin, eps=1e-4, fused=False)
    step = chvit.GraphedStep(model, F.cross_entropy, optimizer, autocast=None, max_grad_norm=1.0, compile=False)
    for index in range(10):
        count = 2 if index == 6 else images  # An epoch's short last batch.
        x, labels = torch.randn(count, 6, 16, 16, device=DEVICE), torch.randint(32, (count,), device=DEVICE)
        for groups in optimizer.param_groups, plain.param_groups:
            groups[0].update(lr=1e-3 * (1 + index), weight_decay=0.5 * (1 + index))
        state = torch.get_rng_state()
        got = step(x, labels)
        torch.set_rng_state(state)
        expected = F.cross_entropy(twin(x), labels)
        plain.zero_grad()
        expected.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        plain.step()
        torch.testing.assert_close(got, expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
    # The short batch runs in the memory that the graph gave back, and the full ones are soon captured again.
    assert captures == ["record", "release", "record"] and step.captured
    assert optimizer.param_groups[0]["weight_decay"] == 5.0


def test_adamw_spares_biases_and_norms():
    model = golden_model()
    decayed, spared = chvit.adamw(model, weight_decay=0.1).param_groups
    names = {name for name, p in model.named_parameters() if any(p is q for q in spared["params"])}
    assert names == {name for name, _ in model.named_parameters() if "bias" in name or "norm" in name}
    assert (decayed["weight_decay"], spared["weight_decay"], decayed["fused"]) == (0.1, 0.0, True)


def test_what_a_graph_cannot_hold_is_refused(monkeypatch):
    model = golden_model(hcs="sample")
    with pytest.raises(chvit.InputError, match="hcs='sample'"):
        chvit.GraphedStep(model, F.cross_entropy, chvit.adamw(model))
    model.hcs = "balanced"
    with pytest.raises(chvit.InputError, match=r"use chvit\.adamw"):
        chvit.GraphedStep(model, F.cross_entropy, torch.optim.SGD(model.parameters()))
    monkeypatch.setattr("chvit.models.layers.plan.capturing", lambda: True)
    with pytest.raises(RuntimeError, match="one layout for ever"):
        model(torch.randn(2, 6, 16, 16).double())


def small_step(**settings):
    model = golden_model(dtype=torch.float32, hcs="balanced", drop_path_rate=0.2).train()
    loss = settings.pop("loss", F.cross_entropy)
    step = chvit.GraphedStep(model, loss, chvit.adamw(model), autocast=None, **settings)
    return model, step, (torch.randn(2, 6, 16, 16), torch.tensor([0, 1]))


def test_warm_up_capture_and_replay_share_one_side_stream(monkeypatch):
    cuda, streams, seen = mock.MagicMock(), ["default"], []

    @contextmanager
    def enter(stream):
        streams.append(stream)
        yield
        streams.pop()

    cuda.stream = enter
    cuda.CUDAGraph().replay = lambda: seen.append(streams[-1])
    monkeypatch.setattr("chvit.step.torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr("chvit_kernels.graphs.torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr("chvit.step.recorder_for", Recorder)
    monkeypatch.setattr("chvit.step.why_not_capturable", lambda _: None)
    _, step, batch = small_step(loss=lambda *pair: seen.append(streams[-1]) or F.cross_entropy(*pair))
    for _ in range(5):
        step(*batch)
    side, callers = cuda.Stream(), cuda.current_stream()
    assert seen == [side] * 6  # three warm-ups, the capture and two replays
    assert cuda.graph.call_args.args[2] is side
    assert side.wait_stream.call_args_list == [mock.call(callers)] * 5
    assert callers.wait_stream.call_args_list == [mock.call(side)] * 5


def test_a_capture_meets_no_autograd_node_of_an_earlier_output(captures):
    nodes = []

    def loss(features, labels):
        nodes.append(get_gradient_edge(model.norm.weight).node)
        return F.cross_entropy(features, labels)

    model, step, batch = small_step(loss=loss)
    earlier = model(batch[0])
    for _ in range(4):
        step(*batch)
    assert earlier.requires_grad and captures == ["record"]
    assert nodes[2] is nodes[0] and nodes[3] is not nodes[0]


@pytest.mark.parametrize("cause", ["backend", "capture"])
def test_what_cannot_be_captured_trains_on_with_one_warning(monkeypatch, caplog, cause):
    recorder = mock.MagicMock()
    recorder.on_stream().__exit__.return_value = False
    recorder.record.side_effect = BackendError("not permitted when stream is capturing")
    monkeypatch.setattr("chvit.step.recorder_for", lambda _: recorder)
    reason = "attention reads its lengths" if cause == "backend" else None
    monkeypatch.setattr("chvit.step.why_not_capturable", lambda ran: ran["varlen_attention"] and reason)
    _, step, batch = small_step()
    losses = [step(*batch).item() for _ in range(12)]
    assert losses[-1] < losses[0] and not step.captured and step.settled
    (warning,) = caplog.messages
    assert (reason or "not permitted") in warning and recorder.record.call_count == (cause == "capture")


def test_what_cannot_be_compiled_trains_on_with_one_warning(caplog):
    def loss(features, labels):
        torch._dynamo.graph_break()
        return F.cross_entropy(features, labels)

    model, step, batch = small_step(loss=loss, compile=True)
    before = model.norm.weight.clone()
    step(*batch), step(*batch)
    assert not step.compiled and not torch.equal(model.norm.weight, before)
    assert [message for message in caplog.messages if "cannot be compiled" in message] == caplog.messages[-1:]
    _, step, batch = small_step(loss=lambda features, labels: features[:, :3] @ labels, compile=True)
    with pytest.raises(
        RuntimeError, match=r"size mismatch|same dtype|scalar type"
    ):  # A fault of the user's is no compiler's.
        step(*batch)


@pytest.mark.parametrize(
    "change", [lambda m: m.double().float(), lambda m: m.blocks.eval(), lambda m: setattr(m.pos_drop, "p", 0.5)]
)
def test_a_graph_is_not_replayed_on_a_model_that_has_changed(captures, change):
    model, step, batch = small_step()
    for _ in range(4):
        step(*batch)
    kept = [parameter.data for parameter in model.parameters()]  # so that new weights get new addresses
    change(model)
    step(*batch)
    assert kept and captures == ["record", "release"]


@pytest.mark.gpu
def test_training_goes_on_after_a_real_capture_has_failed(caplog):
    model = golden_model(dtype=torch.float32, hcs="balanced", drop_path_rate=0.2).cuda().train()
    step = chvit.GraphedStep(model, lambda x: x.sum() * x.new_ones(()).item(), chvit.adamw(model), compile=False)
    assert all(step(torch.randn(2, 6, 16, 16)).isfinite() for _ in range(6))
    assert not step.captured and caplog.text.count("cannot be captured") == 1
