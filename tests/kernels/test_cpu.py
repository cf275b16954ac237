"""oneDNN's attention, and the choice between oneDNN and PyTorch's default on a CPU."""

from functools import partial

import pytest
import torch

from chvit_kernels import chooser, mlp, onednn, varlen_attention
from chvit_kernels.attention import onednn_kernel, torch_backend
from chvit_kernels.attention.lengths import Lengths
from chvit_kernels.backends import recording, repeatable_on_cpu
from chvit_kernels.linear import linear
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


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """`timed(torch=..., onednn=...)` makes the chooser see these times, and gives the backends that products take."""
    monkeypatch.setenv("CHVIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(chooser, "_known", {})
    monkeypatch.setattr(onednn, "expected_to_win", lambda: False)

    def run(rows=512, **seconds):
        def seconds_of(call, device, for_graph):
            return seconds["torch" if call.args[0].declines is not onednn.declines else "onednn"]

        monkeypatch.setattr(chooser, "_seconds", seconds_of)
        x, weight = torch.randn(rows, 192), torch.randn(192, 192)
        with recording() as ran:
            linear(x, weight), mlp(x, weight, weight[0], weight, weight[0])
        assert ran["linear"] == ran["mlp"]
        return ran["mlp"]

    return run


@pytest.mark.parametrize(("seconds", "expected"), [(0.5, "onednn"), (0.9, "torch")])
def test_only_a_clear_gain_overrules_the_untimed_choice(timed, seconds, expected):
    assert timed(torch=1.0, onednn=seconds) == {expected}
    assert timed() == {expected}  # Timing again would raise.


def test_small_products_are_not_timed(timed):
    assert timed(rows=20) == {"torch"} and not chooser._known


@pytest.mark.parametrize("expected", ["torch", "onednn"])
def test_a_repeatable_run_goes_by_the_processor_whatever_was_timed(timed, monkeypatch, expected):
    other = ({"torch", "onednn"} - {expected}).pop()
    assert timed(**{expected: 9.0, other: 1.0}) == {other}
    monkeypatch.setattr(onednn, "expected_to_win", lambda: expected == "onednn")
    with repeatable_on_cpu():
        assert timed() == {expected}
