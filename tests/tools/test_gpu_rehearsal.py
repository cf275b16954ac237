"""The GPU run at toy sizes, so that no minute on a GPU goes to a typo."""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gpu
import pytest
import torch

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the real thing")
# What the tests have here and a GPU machine lacks.
ABSENT = ("pydantic", "imagecodecs", "tensorly", "pycytominer")


def rehearse(part, tmp_path):
    """Run a part without the packages of `ABSENT`. Returns its summary, and the files of its archive."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CHVIT_DEBUG")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    # Other tests run nvcc and Inductor. Here Dynamo traces, and nvcc reads its flags.
    environment |= {"CHVIT_TOY_COMPILER": "eager", "CHVIT_NVCC_FLAGS": "--dryrun"}
    out = tmp_path / "out"
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("forking_gpu.py"), part, "--toy", "--out", out, "--seconds", "3600"],
        cwd=tmp_path, env=environment, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in out.iterdir()) == ["results.tar.gz", "sm_90.json", "summary.md"]
    with tarfile.open(out / "results.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    jobs = json.loads(files["jobs.json"])
    assert all(row["result"] == "passed" or name == "build" for name, row in jobs.items()), jobs
    return (out / "summary.md").read_text(), files


def rows(files, name):
    return json.loads(files[name])["rows"]


def test_first(tmp_path):
    page, files = rehearse("first", tmp_path)
    assert b"8 passed" in files["headline/log.txt"]
    assert [row["step"] for row in rows(files, "train/from_files.json")] == ["compiled", "eager"]
    ladder = {row["rung"]: row for row in rows(files, "jump16/train_step.json")}
    assert {name for name, row in ladder.items() if row["compiled"]} == {
        "4 compiled", "5 chvit", "chvit train, from files"
    }  # fmt: skip
    from_files = ladder["chvit train, from files"]
    assert from_files["x bare step"] == from_files["images/s"] / ladder["5 chvit"]["images/s"]
    assert "x the bare step" in page


def test_tune(tmp_path):
    _, files = rehearse("tune", tmp_path)
    assert (tmp_path / "out/sm_90.json").read_bytes() == files["tune/sm_90.json"]
    assert rows(files, "tune/tune.json") and rows(files, "attn_seq_len/attn_seq_len.json")
    assert files["attn_seq_len/attn_seq_len.png"]


def test_rest(tmp_path):
    page, files = rehearse("rest", tmp_path)
    assert all(rows(files, f"{name}/{name}.json") for name in gpu.SCRIPTS if name != "attn_seq_len")
    assert b"2_to_the_31" in files["large/log.txt"] and b"2_to_the_31" not in files["parity/log.txt"]
    assert b"ms per step" in files["profile/log.txt"] and "it needs imagecodecs" in page


def test_make_passes_its_variables_on():
    make = ["make", "--dry-run", "gpu", "STAGES=build parity", "OUT=results", "TOY=1"]
    done = subprocess.run(make, cwd=gpu.ROOT, capture_output=True, text=True, check=True)
    assert "bench/gpu.py --out results --toy build parity" in done.stdout
