"""These tests run inside `python -m tests.null_gpu -m pytest`, as `make test-null-gpu` starts them."""

import pytest

from tests import null_gpu
from tests.gpu_route import favouring, without_falling_back


@pytest.fixture(autouse=True)
def warned(monkeypatch, caplog):
    """A test fails if it breaks a rule or falls back to a slower way, even where the error is caught.

    This is the list of its warnings; `recwarn` would hide them from the check.
    """
    if not null_gpu.is_active():
        pytest.skip("needs the null GPU: make test-null-gpu")
    monkeypatch.delenv("CHVIT_DEBUG")  # Its checks read values, and make the host wait.
    earlier = len(null_gpu.broken_rules())
    null_gpu.counts()
    with favouring("triton"), without_falling_back(caplog) as caught:
        yield caught
    assert null_gpu.broken_rules()[earlier:] == []
