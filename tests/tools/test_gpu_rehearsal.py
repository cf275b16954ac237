"""The GPU run without a GPU, so that no minute on one goes to a fault that a CPU could show."""

import inspect
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import gpu
import pytest
import torch
from lib.harness import NULL_GPU, NULL_NOTE
from lib.ladder_row import Label

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the real thing")
# What the tests have here and a GPU machine lacks.
ABSENT = ("imagecodecs", "tensorly", "pycytominer")


def rehearse(tmp_path, *command):
    """Run a part without the packages of `ABSENT`. Returns its summary, and the files of its archive."""
    shadowed = inspect.getsource(sys.modules["sitecustomize"]) if NULL_GPU else ""
    (tmp_path / "sitecustomize.py").write_text(f"{shadowed}import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CHVIT_DEBUG")}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment["CHVIT_NVCC_FLAGS"] = "--dryrun"  # Other tests run nvcc. Here it reads its flags.
    out = tmp_path / "out"
    done = subprocess.run(
        [sys.executable, *command, "--out", out, "--seconds", "3600"],
        cwd=gpu.ROOT, env=environment, capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stdout + done.stderr
    assert sorted(path.name for path in out.iterdir()) == ["results.tar.gz", "sm_90.json", "summary.md"]
    with tarfile.open(out / "results.tar.gz") as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive}
    jobs = json.loads(files["jobs.json"])
    assert all(row["result"] in ("passed", "rehearsed") or name == "build" for name, row in jobs.items()), jobs
    return (out / "summary.md").read_text(), files


def at_toy_sizes(part, tmp_path):
    return rehearse(tmp_path, Path(__file__).with_name("forking_gpu.py"), part, "--toy")


def rows(files, name):
    return json.loads(files[name])["rows"]


@pytest.mark.null_gpu
@pytest.mark.oldest_torch
@pytest.mark.skipif(not NULL_GPU, reason="needs the null GPU: make test-null-gpu")
def test_first_at_its_real_sizes(tmp_path):
    page, files = rehearse(tmp_path, "bench/gpu.py", "first")
    # Each row's batch, compilations, and whether it replays a graph. Materialised attention needs over 80 GB at 64.
    expected = {
        "1 official, float32": (32, 0, False),
        "2 bfloat16": (32, 0, False),
        "3 SDPA": (64, 0, False),
        "swapped import": (64, 0, False),
        "4 compiled": (64, 1, False),
        "4 compiled, reduce-overhead": (64, 1, True),
        "4 compiled, autotuned products": (64, 1, True),
        "4 trimmed, reduce-overhead": (64, 1, True),
        "5 chvit": (64, 1, True),
        "chvit train, from files": (64, 1, True),
    }
    for rung, (batch, compilations, captured) in expected.items():
        job = Label("jump16", "training", rung).job
        (row,) = (saved := json.loads(files[f"{job}/row.json"]))["rows"]
        assert (row["batch"], row["compilations"], row["captured"]) == (batch, compilations, captured), rung
        assert row["compiled"] == bool(compilations) and row["images/s"] > 0
        assert not saved["gpu"] and saved["note"] == NULL_NOTE
        assert b"Traceback" not in (log := files[f"{job}/log.txt"]) and b"dropped" not in log, log.decode()
    assert b"depth=12" in files["jump16-training-chvit-train-from-files/log.txt"]
    targets = [[cell.strip() for cell in line.split("|")] for line in page.splitlines() if "the ladder" in line]
    (half,) = (target for target in targets if "half the patches" in "".join(target))  # `first` leaves that row out.
    targets.remove(half)
    assert len(targets) == 8 and all(measured and not met for *_, measured, _, met, _ in targets)
    assert page.startswith("# Rehearsal: Null GPU") and NULL_NOTE in page
    assert "passed" not in page


@pytest.mark.slow
@on_a_cpu
def test_tune(tmp_path):
    _, files = at_toy_sizes("tune", tmp_path)
    assert (tmp_path / "out/sm_90.json").read_bytes() == files["tune/sm_90.json"]
    assert rows(files, "tune/tune.json") and rows(files, "attn_seq_len/attn_seq_len.json")
    assert files["attn_seq_len/attn_seq_len.png"]


@pytest.mark.slow
@on_a_cpu
def test_rest(tmp_path):
    page, files = at_toy_sizes("rest", tmp_path)
    assert all(rows(files, f"{name}/{name}.json") for name in ("train_step", *gpu.FOLDERS))
    for op in "scale_attention", "patch_embed", "add_layer_norm":
        assert {"chvit auto", "eager", "torch.compile"} <= {row["peer"] for row in rows(files, f"{op}/ops.json")}
    assert b"2_to_the_31" in files["large/log.txt"] and b"2_to_the_31" not in files["parity/log.txt"]
    assert b"ms per step" in files["profile/log.txt"] and "it needs imagecodecs" in page


def test_make_passes_its_variables_on():
    make = ["make", "--dry-run", "gpu", "STAGES=build parity", "OUT=results", "TOY=1"]
    done = subprocess.run(make, cwd=gpu.ROOT, capture_output=True, text=True, check=True)
    assert "bench/gpu.py --out results --toy build parity" in done.stdout
