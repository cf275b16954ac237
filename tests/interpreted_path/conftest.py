"""The GPU's route on real values: tensors claim `is_cuda`, so that "auto" checks, times and takes the Triton kernels,
which are interpreted. With a GPU nothing is claimed, and these tests run there."""

import sys

import pytest
import torch

from tests.gpu_route import favouring, without_falling_back

# These would call PyTorch's own CUDA kernels, which nothing here can run.
_TOLD_THE_TRUTH = ("torch_backend", "dense")


def _claims_cuda(_):
    asker = sys._getframe(1).f_globals["__name__"]
    return asker.startswith("chvit") and not asker.endswith(_TOLD_THE_TRUTH)


@pytest.fixture(autouse=True)
def gpu_route(monkeypatch, caplog):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(_claims_cuda))
    with favouring("triton"), without_falling_back(caplog):
        yield
