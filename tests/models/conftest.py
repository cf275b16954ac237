import pytest

from chvit_kernels.chain import passes


@pytest.fixture(autouse=True)
def _tiny_models_take_the_fused_layers(monkeypatch):
    """On a CPU, "auto" leaves small layers to plain PyTorch. The tests of the commands go that way."""
    monkeypatch.setattr(passes, "FEWEST_FUSED_WEIGHTS", 0)
