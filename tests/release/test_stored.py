"""Files that release 0.1.0 wrote still open, and give the numbers that it gave."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import chvit

HERE = Path(__file__).parent


def test_the_files_of_the_release_open_in_a_fresh_process(tmp_path):
    with tarfile.open(HERE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = filter(None, [str(Path(chvit.__file__).parents[1]), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    subprocess.run([sys.executable, HERE / "open_stored.py"], cwd=tmp_path, env=environment, check=True)
    faults = json.loads((tmp_path / "faults.json").read_text())
    failed = {check: fault for check, fault in faults.items() if fault}
    assert not failed, "\n".join([", ".join(failed), *(f"--- {check}\n{fault}" for check, fault in failed.items())])
    assert len(faults) == 3 * len(json.loads((HERE / "interface.json").read_text())["members"]) + 4
