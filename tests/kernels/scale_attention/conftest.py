import pytest

from chvit_kernels.scale_attention import cuda
from tests.proof import DEVICE


@pytest.fixture
def emulated(monkeypatch):
    """Make the "cuda" backend run on the host emulator. Set `.order` and `.arch` of the result to vary it."""
    from tests.kernels.scale_attention import emulator

    extension = emulator.Extension(emulator.build())
    monkeypatch.setattr(cuda, "_extension", lambda: extension)
    monkeypatch.setattr(cuda, "_device_declines", lambda device: None)
    monkeypatch.setattr(cuda, "_on_current_stream", lambda device, launch: launch(0, 0))
    return extension


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    """Each kernel backend: on the GPU where there is one, else emulated or interpreted."""
    if request.param == "cuda" and DEVICE.type != "cuda":
        request.getfixturevalue("emulated")
    return request.param
