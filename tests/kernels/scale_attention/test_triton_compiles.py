"""The Triton kernels, compiled for GPUs that are not there."""

import pytest
import torch

from chvit_kernels.scale_attention.op import TRITON_LARGE_TILE_BYTES
from tests.kernels import aot

pytestmark = pytest.mark.compiles


def launch(tokens, head_size, dtype, first_token=False):
    from chvit_kernels.scale_attention import triton_backend as kernels

    packed = torch.empty(49, tokens, 2 if first_token else 3, 12, head_size, dtype=dtype, device="meta")
    query = packed.new_empty(49, 1, 12, head_size) if first_token else None
    kernels.backward(kernels.forward(packed, query, 0.125), packed, query, 0.125)


@pytest.mark.slow_except(tokens=22, arch=90)
@pytest.mark.parametrize("arch", aot.ARCHS)
@pytest.mark.parametrize("tokens", [6, 22, 86])
def test_the_models_sizes(tokens, arch):
    for kernel in aot.compiled(launch, arch, tokens, 64, torch.bfloat16):
        assert kernel.fits() and kernel.uses_tensor_cores() and kernel.has_wide_loads()
        assert kernel.spilled_bytes() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "case"),
    [
        (80, (64, 128, torch.float16)),
        (80, (64, 128, torch.float32)),
        (90, (6, 32, torch.float32)),
        (90, (86, 64, torch.float16, True)),
        (90, (1, 24, torch.float16)),
    ],
    ids=str,
)
def test_other_tiles_fit(arch, case):
    assert all(kernel.fits() for kernel in aot.compiled(launch, arch, *case))


@pytest.mark.slow
def test_the_largest_tiles_need_what_the_backend_asks_of_a_gpu():
    assert all(k.shared <= TRITON_LARGE_TILE_BYTES for k in aot.compiled(launch, 90, 128, 128, torch.bfloat16))
