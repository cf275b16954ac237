"""A further process of `--devices`. It does its share of the rows, and ends with the process that started it."""

import logging
import os
import signal
import sys
import threading
from contextlib import suppress

import torch

from chvit.errors import InputError


def _wait_for_the_first() -> None:
    os.read(sys.stdin.fileno(), 1)  # The pipe closes when that process dies, however it does.
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    threading.Thread(target=_wait_for_the_first, daemon=True).start()
    logging.getLogger("chvit").setLevel(logging.ERROR)
    function, arguments, options = torch.load(sys.argv[1], weights_only=False)  # written by the first process
    with suppress(InputError):  # That one meets the same row, and reports it.
        function(*arguments, **options | {"progress": False})
