"""What the Makefile's quick targets promise."""

import os
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import PackageNotFoundError, packages_distributions, requires

import pytest
import torch
from lib.gpu_jobs import ROOT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def python(*words):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    done = subprocess.run([sys.executable, *words], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def installed_by(lines, extras=("",), found=None):
    """The distributions that these requirements bring, with their own."""
    found = set() if found is None else found
    for wanted in map(Requirement, lines):
        applies = wanted.marker is None or any(wanted.marker.evaluate({"extra": extra}) for extra in extras)
        if applies and (name := canonicalize_name(wanted.name)) not in found:
            found.add(name)
            try:
                installed_by(requires(name) or [], ("", *wanted.extras), found)
            except PackageNotFoundError:
                continue
    return found


def test_the_parity_tests_import_only_what_their_extra_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    present = installed_by([*project["dependencies"], *project["optional-dependencies"]["parity"]]) | {"chvit"}
    owners = {module: set(map(canonicalize_name, names)) for module, names in packages_distributions().items()}
    absent = [module for module, names in owners.items() if not names & present and module not in ("tests", "lib")]
    assert {"lightning", "matplotlib", "scipy", "tifffile"} <= set(absent)
    flags = ["-q", "--collect-only", "-m", "kernel", "--disable-plugin-autoload", "tests/kernels"]
    hide = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    assert "test_varlen.py::" in python("-c", f"{hide}; import pytest; sys.exit(pytest.main({flags}))")


@pytest.mark.skipif(not (torch.version.cuda and shutil.which("g++")), reason="needs g++ and a CUDA build of torch")
def test_a_step_is_captured_on_the_null_gpu():
    """The one case of that tier in `make test`. `make test-null-gpu` leaves it out, and finds its kernels compiled."""
    case = "-m", "quick_null_gpu", "tests/gpu_path/test_capture.py"
    assert "1 passed" in python("-m", "tests.null_gpu", "-m", "pytest", "-q", *case)
