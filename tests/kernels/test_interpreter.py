"""bfloat16 in Triton's interpreter, as the tests mend it."""

import pytest
import torch

from tests.proof import DEVICE

pytestmark = [pytest.mark.kernel, pytest.mark.skipif(DEVICE.type != "cpu", reason="about the interpreter")]
interpreter = pytest.importorskip("tests.kernels.interpreter")


def test_it_rounds_as_pytorch_does():
    ties = torch.arange(0x3F80_0000, 0x3F90_0000, 0x8000, dtype=torch.int32).view(torch.float32)
    x = torch.cat([torch.randn(1000) * 10.0 ** torch.randint(-40, 38, (1000,)), ties, -ties])
    x = torch.cat([x, torch.tensor([0.0, torch.inf, -torch.inf, torch.nan, 3.4e38])])
    got = torch.from_numpy(interpreter._as_float32(interpreter._as_bfloat16(x.numpy())).data)
    torch.testing.assert_close(got, x.bfloat16().float(), rtol=0, atol=0, equal_nan=True)
