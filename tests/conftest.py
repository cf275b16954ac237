import gc
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # Compilers make objects by the million, and Python would look for cycles after every 700.
# Triton reads this when it is first imported, which torch may do on its own.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
# Under the debug switch, the kernels' outputs and workspaces start as NaN.
os.environ["CHVIT_DEBUG"] = "1"
os.environ.pop("CHVIT_BACKEND", None)
_cache = tempfile.TemporaryDirectory(prefix="chvit-cache-")
os.environ["CHVIT_CACHE_DIR"] = _cache.name

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.manual_seed(0)  # For tensors that test modules make as they are imported.


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and any(item.callspec.params[name] != value for name, value in quick.kwargs.items()):
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _interpreter(request):
    """Tests of kernels get an interpreter that computes bfloat16. All others get Triton's own, as a user does."""
    if request.node.get_closest_marker("kernel") and os.environ.get("TRITON_INTERPRET") == "1":
        from tests.kernels.interpreter import mended

        with mended():
            yield
    else:
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _choose_again():
    """Tests replace backends and clocks, which a remembered choice would not notice."""
    from chvit_kernels.dispatch import dispatchers

    for dispatcher in dispatchers:
        dispatcher.forget()
