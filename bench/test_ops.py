"""pytest-benchmark cases: `pytest bench`. Each op, forward and backward, on every backend that runs at full speed."""

from dataclasses import replace
from typing import Any

import harness
import pytest
import torch
from harness import ON_GPU
from op_cases import OPS, case
from torch import Tensor
from workloads import WORKLOADS

from chvit_kernels import use_backend

JUMP = replace(WORKLOADS["jump16"], batch=64 if ON_GPU else 2)


@pytest.mark.parametrize("backend", ["auto", "torch", "triton"] if ON_GPU else ["torch"])
@pytest.mark.parametrize("op", OPS)
def test_forward_and_backward(benchmark: Any, op: str, backend: str) -> None:
    function, inputs = case(op, JUMP, 2 * JUMP.batch * 49)
    with use_backend(backend):
        out = function(*inputs)
    with use_backend("torch"):
        harness.check_close(out.detach(), function(*inputs).detach())
    cotangent = torch.randn_like(out)

    def step() -> tuple[Tensor, ...]:
        grads = torch.autograd.grad(function(*inputs), inputs, cotangent)
        if ON_GPU:
            torch.cuda.synchronize()
        return grads

    benchmark.group = op
    with use_backend(backend):
        assert all(grad.isfinite().all() for grad in benchmark(step))
