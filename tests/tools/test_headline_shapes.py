"""Each kernel at its headline shape, by the error rule. Without a GPU the shapes are toys."""

from functools import partial

import pytest
import torch
from lib.harness import ON_GPU
from lib.op_cases import OPS, Batch, outputs
from lib.workloads import WORKLOADS

from chvit_kernels import use_backend
from chvit_kernels.attention.reference import attend
from tests.kernels.axial_attention.formula import axial_attention
from tests.proof import assert_matches

pytestmark = pytest.mark.kernel
KERNELS = [*((op, "triton") for op in OPS), pytest.param("scale_attention", "cuda", marks=pytest.mark.gpu)]
JUMP16 = WORKLOADS["jump16"].sized(toy=not ON_GPU)


def each_sequence_alone(qkv):
    """The reference backend pads every attention map to the longest, which would take half of an H100 in float64."""
    return torch.cat([attend(*one.unbind(1), qkv.shape[3] ** -0.5) for one in qkv.split(Batch(JUMP16).lengths)])


def each_under_its_mask(qkv):
    counts = Batch(JUMP16).keep.sum(1).tolist()
    return axial_attention(qkv, [(count, JUMP16.patches) for count in counts], 1)


@pytest.mark.parametrize(("op", "backend"), KERNELS)
def test_against_float64(op, backend):
    torch.cuda.empty_cache()  # Other jobs share the GPU.
    case = next(OPS[op](JUMP16))
    function = partial(case.op, *(x for x in case.inputs if not x.requires_grad))
    inputs = [x for x in case.inputs if x.requires_grad]
    kernel = use_backend(backend)(function)
    by_sequence = {"varlen_attention": each_sequence_alone, "axial_attention": each_under_its_mask}
    formula = by_sequence.get(op, use_backend("reference")(function))
    assert_matches(kernel, formula, inputs, [torch.randn_like(out) for out in outputs(kernel, inputs)])
