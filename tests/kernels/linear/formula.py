"""Linear layers and the MLP as PyTorch computes them under autocast: wide parameters, products in the dtype of x."""

import pytest
import torch
import torch.nn.functional as F

from chvit_kernels import onednn
from tests.proof import DEVICE, DTYPES, in_nan

ON_CPU = DEVICE.type == "cpu"
ONEDNN = [("onednn", d) for d in DTYPES if ON_CPU and onednn.declines(torch.empty(0, dtype=d)) is None]


def each_backend(*names):
    return pytest.mark.parametrize(("backend", "dtype"), [(n, d) for n in names for d in DTYPES] + ONEDNN, ids=str)


def linear(x, weight, bias=None):
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def mlp(x, weight1, bias1, weight2, bias2):
    return linear(F.gelu(linear(x, weight1, bias1)), weight2, bias2)


def then_add_norm(layers, scale):
    def formula(*inputs):
        *own, residual, weight, bias = inputs
        y = layers(*own)
        total = residual + (y if scale is None else y * scale[..., None]).to(residual.dtype)
        return F.layer_norm(total.to(weight.dtype), weight.shape, weight, bias, 1e-6).to(y.dtype), total

    return formula


def draw(*shape, dtype=torch.float32):
    return in_nan(torch.randn(shape).to(dtype))


def layer(outputs, inputs):
    return in_nan(torch.randn(outputs, inputs) * inputs**-0.5), draw(outputs)
