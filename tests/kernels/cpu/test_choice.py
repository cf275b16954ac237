"""What "auto" takes on a CPU. It goes by the processor and the dtype, and never by a clock."""

import pytest
import torch

import chvit
from chvit.cli import doctor
from chvit_kernels import BackendError, chooser, cpu, onednn, varlen_attention
from chvit_kernels.backends import recording, repeatable_on_cpu
from chvit_kernels.linear import linear

OWN = "varlen_attention", "mlp", "linear_add_layer_norm", "add_layer_norm"


@pytest.fixture(autouse=True)
def _no_trials(monkeypatch):
    monkeypatch.setattr(chooser, "choose", lambda *_, **__: pytest.fail("it was timed"))
    monkeypatch.setattr(onednn, "expected_to_win", lambda: False)


def step(dtype=torch.float32):
    torch.manual_seed(0)
    model = chvit.channelvit_tiny(depth=2).to(dtype)
    with recording() as ran:
        features = model(torch.randn(2, 3, 64, 64, dtype=dtype))
        features[:, 0].sum().backward()
    return set.union(*(ran[op] for op in OWN)), features


def test_a_model_takes_chvits_own_kernels_where_they_were_measured():
    assert step()[0] == {"torch" if cpu.instruction_set() == "baseline" else "cpu"}
    assert step(torch.float64)[0] == step(torch.bfloat16)[0] == {"torch"}


def test_the_same_bits_in_every_run():
    with repeatable_on_cpu():
        inside = step()[1]
    assert torch.equal(inside, step()[1])


def test_without_the_extension_pytorch_serves_and_the_doctor_says_why(monkeypatch):
    def absent():
        raise ModuleNotFoundError

    expected = step()[1]
    monkeypatch.setattr(cpu, "extension", absent)
    monkeypatch.setattr(cpu, "_missing", cpu._missing.__wrapped__)
    taken, features = step()
    assert taken == {"torch"}
    torch.testing.assert_close(features, expected)
    with pytest.raises(BackendError, match=r"was not built; install g\+\+"):
        varlen_attention(torch.zeros(2, 3, 1, 4), torch.tensor([0, 2], dtype=torch.int32), 2, backend="cpu")
    if not torch.cuda.is_available():
        report = doctor.examine()
        assert report["ok"] and "was not built" in report["ops"]["varlen_attention"]["backends"]["cpu"]["reason"]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize(
    ("amd", "rows", "expected"), [(True, 512, "onednn"), (True, 20, "torch"), (False, 512, "torch")]
)
def test_large_products_take_onednn_on_amd(monkeypatch, amd, rows, expected):
    monkeypatch.setattr(onednn, "expected_to_win", lambda: amd)
    with recording() as ran:
        linear(torch.randn(rows, 192), torch.randn(192, 192))
    assert ran["linear"] == {expected}
