"""Embeds fields.csv in a folder again and again, with --resume and a kill -9 at a random moment, until it is done.

Each try is a fork, so torch is imported once. It prints how often each job was killed.
"""

import os
import random
import signal
import sys
from pathlib import Path

from chvit.inference import embed, pieces
from tests.inference.screens import bare


def one_try(folder, out, calls):
    """It dies after this many calls and returns in the job's own modules."""
    pieces._SECONDS, model = 0, bare()
    own = tuple(f"{name}.py" for name in ("job", "pieces", "files", "receipt", "writers", "outputs"))
    left = iter(range(calls))

    def throw(frame, event, _):
        if frame.f_code.co_filename.endswith(own) and next(left, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(throw)
    embed(model, folder / "fields.csv", folder / out, resume=True, batch_size=2, workers=0, accelerator="cpu")


def main(folder):
    embed(bare(), folder / "fields.csv", folder / "plain.parquet", workers=0, accelerator="cpu")
    for run in range(3):
        for kills in range(100):
            if not os.fork():
                one_try(folder, f"killed{run}.parquet", random.Random(1000 * run + kills).randrange(1000 * (2 + kills)))
                os._exit(0)
            if (status := os.waitstatus_to_exitcode(os.wait()[1])) == 0:
                break
            assert status == -signal.SIGKILL
        print(kills)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
