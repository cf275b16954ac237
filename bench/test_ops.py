"""pytest-benchmark cases: `pytest bench`. Each op, forward and backward, on every backend that runs at full speed."""

from dataclasses import replace
from typing import Any

import pytest
import torch
from lib import harness
from lib.harness import ON_GPU
from lib.op_cases import OPS, both_passes, outputs
from lib.workloads import WORKLOADS
from torch import Tensor

from chvit_kernels import use_backend

JUMP = replace(WORKLOADS["jump16"], batch=64 if ON_GPU else 2)


@pytest.mark.parametrize("backend", ["auto", "torch", "triton"] if ON_GPU else ["torch"])
@pytest.mark.parametrize("op", OPS)
def test_forward_and_backward(benchmark: Any, op: str, backend: str) -> None:
    case = next(OPS[op](JUMP))
    cotangents = [torch.randn_like(out) for out in outputs(case.plain, case.inputs)]

    def step() -> list[Tensor]:
        found = both_passes(case.op, case.inputs, cotangents)
        if ON_GPU:
            torch.cuda.synchronize()
        return found

    benchmark.group = op
    with use_backend(backend):
        for got, expected in zip(benchmark(step), both_passes(case.plain, case.inputs, cotangents), strict=True):
            harness.check_close(got, expected)
