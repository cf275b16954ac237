import pytest
import torch

from chvit_kernels import cpu
from tests.kernels.cpu.sets import SETS
from tests.proof import DEVICE


@pytest.fixture(params=SETS)
def each_set(request, monkeypatch):
    if DEVICE.type != "cpu":
        pytest.skip("the tests' tensors are on the GPU here")
    monkeypatch.setattr(cpu, "instruction_set", lambda: request.param)


@pytest.fixture
def on_threads():
    """`on_threads(count, run)` gives the result of `run()`."""
    before = torch.get_num_threads()
    yield lambda count, run: torch.set_num_threads(count) or run()
    torch.set_num_threads(before)
