"""SIGTERM, which is how a cluster takes its machines back."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_STATUS = 128 + signal.SIGTERM


@contextmanager
def asked_to_stop() -> Iterator[threading.Event]:
    """Inside, SIGTERM only sets the event, so that the loop can stop between two steps."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
