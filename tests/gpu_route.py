"""What the two rigs for the GPU's code path share: a chooser that starts afresh, on a clock that favours one side."""

import inspect
import logging
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest

from chvit.cli.app import app
from chvit_kernels import chooser


@contextmanager
def favouring(winner):
    """The backend `winner` is the fastest of each op that has it. Every backend still has to pass its check.

    On a CUDA device the real clock runs too, for the sake of its own code, and its reading is thrown away.
    """
    real = chooser._seconds

    def seconds(run, device, *args, **keywords):
        if device.type == "cuda":
            real(run, device, *args, **keywords)
        timed = inspect.currentframe().f_back.f_locals["name"]  # The clock is not told whom it times.
        return 1.0 if timed == winner else 2.0

    with mock.patch.object(chooser, "_seconds", seconds):
        yield


@contextmanager
def without_falling_back(caplog):
    """Fails if the chooser drops a backend, or if work runs without the compiler or the graph that it was meant for.

    It yields the list of all warnings.
    """
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.WARNING, "chvit"):
        warnings.filterwarnings("always", "chvit dropped")
        yield caught
    said = [str(warning.message) for warning in caught] + [record.getMessage() for record in caplog.get_records("call")]
    if fallen := [message for message in said if "chvit dropped" in message or "runs without" in message]:
        pytest.fail("\n".join(fallen))


def command(*words):
    """The command line `chvit WORDS`, in this process."""
    assert not app([str(word) for word in words], standalone_mode=False)


def assert_triton_ran(backends):
    """`backends` is what `recording` gives, or the entry of that name in a run's record."""
    assert backends and all(set(names) == {"triton"} for names in backends.values()), backends
