"""Without a GPU, a tape of operators stands in for the CUDA graph."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from chvit.step import Recorder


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


class TapeRecorder:
    def __init__(self, events):
        self.events = events

    @contextmanager
    def on_stream(self):
        yield

    def record(self, work):
        self.events.append("record")
        with Tape() as tape:
            result = work()
        return tape.replay, result

    def release(self):
        self.events.append("release")


@pytest.fixture
def captures(monkeypatch):
    """The list of a step's "record" and "release" events. On a GPU, the graphs are real."""
    events = []

    def noting(name):
        real = getattr(Recorder, name)
        monkeypatch.setattr(Recorder, name, lambda *args: events.append(name) or real(*args))

    if torch.cuda.is_available():
        noting("record"), noting("release")
    else:
        monkeypatch.setattr("chvit.step.recorder_for", lambda _: TapeRecorder(events))
        monkeypatch.setattr("chvit.training.loop.device_type", lambda _: "cuda")
        # A tape runs each operator again, so it can hold those that read lengths on the host.
        monkeypatch.setattr("chvit.step.why_not_capturable", lambda _: None)
    return events
