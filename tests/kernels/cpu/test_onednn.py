"""oneDNN's attention."""

from functools import partial

import pytest
import torch

from chvit_kernels import onednn, varlen_attention
from chvit_kernels.attention import onednn_kernel, torch_backend
from chvit_kernels.attention.lengths import Lengths
from tests.kernels.attention import formula
from tests.proof import assert_matches

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
DTYPES = [d for d in (torch.float32, torch.bfloat16) if onednn.declines(torch.empty(0, dtype=d)) is None]
EDGES = torch.tensor([0, 40, 40, 41, 111, 151], dtype=torch.int32)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spread", [1, 30], ids=["plain", "weights that underflow"])
def test_attention(monkeypatch, dtype, spread):
    monkeypatch.setattr(onednn_kernel, "_CHUNK_SCORES", 2000)
    qkv = torch.randn(155, 3, 2, 16).to(dtype)
    qkv[:, 0] *= spread
    qkv[151:] = torch.nan
    op = partial(varlen_attention, cu_seqlens=EDGES, max_seqlen=70, backend="onednn")
    assert_matches(op, partial(formula.varlen_attention, cu_seqlens=EDGES), [qkv], [torch.randn(155, 2, 16)])
    lengths = Lengths("", EDGES, None, 155, 70)
    got, exact = (
        torch_backend.ONEDNN.forward(qkv, lengths, 0.25),
        torch_backend.TORCH.forward(qkv.double(), lengths, 0.25),
    )
    torch.testing.assert_close(
        got[1].double(), exact[1], rtol=8 * torch.finfo(dtype).eps, atol=1e-5 + 2 * torch.finfo(dtype).eps
    )
