"""What the driver counted in each training step."""

from contextlib import contextmanager
from unittest import mock

from chvit.training import loop
from tests import null_gpu


@contextmanager
def counting_steps():
    """Yields a list that gets the counts of each step of a run, from fetching its batch to its callbacks."""
    steps, take_step = [], loop._Loop._step

    def counted(*args):
        null_gpu.counts()
        take_step(*args)
        steps.append(null_gpu.counts())

    with mock.patch.object(loop._Loop, "_step", counted):
        yield steps


def assert_replayed(steps):
    seen = [{name: step[name] for name in ("replays", "captures", "waits")} for step in steps]
    assert seen and all(step == {"replays": 1, "captures": 0, "waits": 0} for step in seen), seen
