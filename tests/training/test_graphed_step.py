"""GraphedStep against an ordinary loop. Without a GPU, a tape of operators stands in for the CUDA graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import chvit
from chvit.training import graphed as fast
from tests.models.common import golden_model
from tests.proof import DEVICE


class Tape(TorchDispatchMode):
    """As a CUDA graph does, it freezes every Python value and every address, and replays on what they hold then."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten._local_scalar_dense.default, "a step read a value on the host"
        result = operator(*args, **(kwargs or {}))
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls if self.replays > 1 else []:  # Recording ran it once.
            for old, new in zip(pytree.tree_leaves(result), pytree.tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.fixture
def captures(monkeypatch):
    made, real = [], fast._capture

    def capture(step, device):
        made.append(device)
        if device.type == "cuda":
            return real(step, device)
        with Tape() as tape:
            loss = step()
        return tape.replay, loss

    monkeypatch.setattr(fast, "_can_capture", lambda _: True)
    monkeypatch.setattr(fast, "_capture", capture)
    return made


@pytest.mark.kernel
@pytest.mark.parametrize("images", [4, 3])
def test_replays_follow_new_draws_new_batches_and_the_schedule(captures, images):
    model = golden_model(dtype=torch.float32, hcs="balanced").to(DEVICE).train()
    twin = copy.deepcopy(model)
    optimizer, plain = chvit.adamw(model, eps=1e-4), chvit.adamw(twin, eps=1e-4, fused=False)
    step = chvit.GraphedStep(model, F.cross_entropy, optimizer, autocast=None, max_grad_norm=1.0)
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
    assert len(captures) == 1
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
