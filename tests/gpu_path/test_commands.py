"""Every command, through its command line, on the first card, with models of the default depth and width.

Compiling twelve blocks takes a minute. So `train` and `embed` compile, and the others only with CHVIT_COMPILE_ALL=1.
"""

import importlib
import json
import logging
from functools import partial

import numpy as np
import pytest
import tifffile
import torch

from chvit.cli.app import app
from chvit.step import Step
from chvit.training.config import RunConfig
from chvit.training.hardware import make_fabric
from chvit_kernels.backends import recording
from tests import null_gpu
from tests.data.plates import make_blobs, read_table, write_table
from tests.gpu_path.cards import EVERYTHING
from tests.gpu_path.steps import assert_replayed, counting_steps
from tests.gpu_route import assert_triton_ran, command

pytestmark = pytest.mark.null_gpu

ROWS, CHANNELS, SIDE = 160, 3, 64
MAYBE_COMPILED = () if EVERYTHING else ("--no-compile",)
SMALL = "--model-args", "embed_dim=384", "--model-args", "num_heads=6"  # It shares the default model's kernels.
SHORT = "--epochs", 1, "--batch-size", 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("commands")


@pytest.fixture(scope="module")
def plate(folder):
    images = np.random.default_rng(0).integers(0, 4096, (ROWS, CHANNELS, SIDE, SIDE), np.uint16)
    for row, image in enumerate(images):
        tifffile.imwrite(folder / f"{row}.tif", image, imagej=True, metadata={"axes": "CYX"})
    return write_table(folder / "plate.csv", [{"path": f"{row}.tif", "label": "ab"[row % 2]} for row in range(ROWS)])


@pytest.fixture
def trained(folder, plate):
    """The run of the first test, if that has run."""
    if not (folder / "run").exists():
        command("train", plate, "--out", folder / "run", *SHORT, "--no-compile")
    return folder / "run"


def run_of(*words, out):
    """What the run's record says of its step, and the driver's counts of each step."""
    with counting_steps() as steps:
        command(*words, "--out", out)
    record = json.loads((out / "run.json").read_text())
    assert record["status"] == "finished"
    return record["step"], steps


@pytest.mark.oldest_torch
def test_train_compiles_captures_and_replays_twelve_blocks_by_default(folder, plate, warned):
    step, counted = run_of("train", plate, "--epochs", 2, out=folder / "run")
    assert step.items() >= {"compiled": True, "captured": True, "pixels": "fused"}.items()
    assert_triton_ran(step["backends"])
    assert_replayed(counted[4:])
    # The last block computes CLS alone, with a kernel of its own.
    assert counted[-1]["replayed: attention_forward"] + counted[-1]["replayed: cls_forward"] == 12
    assert any(name.startswith("replayed: triton_") for name in counted[-1]), "no kernel of Inductor's"
    assert [str(warning.message) for warning in warned if "softmax" in str(warning.message)] == []


def test_lightning_gives_no_advice_that_a_user_cannot_take(caplog, monkeypatch):
    accelerator = importlib.import_module("lightning.fabric.accelerators.cuda")
    accelerator._check_cuda_matmul_precision.cache_clear()  # It gives it once in a process.
    monkeypatch.setattr(logging.getLogger("lightning"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("lightning.fabric"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO):
        make_fabric(RunConfig()).launch()
    assert "Tensor Cores" not in caplog.text


RUNS = {
    "dino": ("pretrain",),
    "mae": ("pretrain", "--method", "mae"),
    "axial": ("train", "--model-args", "attention=axial"),
    "isolated, half": ("train", "--model-args", "attention=isolated", "--keep-patches", 0.5),
    "masked": ("train", "--reconstruct", 0.5, "--accumulate", 2),
    "vit": ("train", "--model", "hcs_vit_small", "--rotations", "any", "--clip-grad", 1),
    "fan": ("train", "--model", "hcs_fan_small_12_p16_224"),
    "resnet": ("train", "--model", "resnet18", "--precision", "fp32"),
    "hierarchical": ("train", "--model", "hierarchical_transformer", *(() if EVERYTHING else SMALL)),
}


@pytest.mark.parametrize("words", RUNS.values(), ids=RUNS)
def test_other_runs_are_replayed(plate, tmp_path, words):
    step, counted = run_of(words[0], plate, *words[1:], *SHORT, *MAYBE_COMPILED, out=tmp_path)
    assert (step["compiled"], step["captured"]) == (EVERYTHING, True)
    assert_replayed(counted[4:])


def test_a_run_whose_shapes_vary_does_not_wait(plate, tmp_path):
    step, counted = run_of("train", plate, "--hcs", "sample", *SHORT, *MAYBE_COMPILED, out=tmp_path)
    assert (step["compiled"], step["captured"]) == (EVERYTHING, False)
    assert counted[-1]["launches"] and not counted[-1]["waits"]


@pytest.mark.oldest_torch
def test_a_step_under_ddp_is_replayed_with_its_reductions(plate, tmp_path, monkeypatch):
    """One process plays both ranks. DDP compares their shapes on the device, where they read as zero."""
    monkeypatch.setattr("torch.nn.parallel.distributed._verify_param_shape_across_processes", lambda *_: None)
    monkeypatch.setattr("chvit.training.loop.Step", lambda *args, **given: Step(*args, **given | {"ranks": 2}))
    torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        step, counted = run_of("train", plate, *SHORT, "--repeats", 2, *MAYBE_COMPILED, out=tmp_path)
    finally:
        torch.distributed.destroy_process_group()
    assert step["captured"] and counted[-1]["replayed: NCCL"]
    assert_replayed(counted[12:])


def test_a_multivit_says_why_it_is_not_replayed(plate, tmp_path, caplog):
    step, _ = run_of("train", plate, "--model", "hcs_multivit_small", "--channels", "0,1", *SHORT, out=tmp_path)
    assert_triton_ran(step["backends"])
    (reason,) = (message for message in caplog.messages if "runs without" in message)
    assert "deals the images out" in reason and not step["captured"]
    caplog.clear()


def test_a_segmenter_trains_maps_and_scores(tmp_path):
    _, blobs = make_blobs(tmp_path, [(SIDE, SIDE)] * ROWS)
    run = tmp_path / "run"
    step, counted = run_of("train", blobs, "--binary-masks", *SHORT, *MAYBE_COMPILED, out=run)
    assert_replayed(counted[4:])
    assert_triton_ran(step["backends"])
    command("eval", run, blobs, *MAYBE_COMPILED)
    assert "dice" in json.loads((run / "eval.json").read_text())
    command("predict", run, tmp_path / "i0.tif", "--out", tmp_path / "map.tif", *MAYBE_COMPILED)
    assert tifffile.imread(tmp_path / "map.tif").shape == (SIDE, SIDE)


@pytest.mark.oldest_torch
def test_embed_compiles_by_default(trained, plate, tmp_path):
    command("embed", trained, plate, "--out", tmp_path / "features.csv")
    counted = null_gpu.counts()
    assert any(name.startswith("launch: triton_") for name in counted), "no kernel of Inductor's"
    assert counted["launch: attention_forward"] and len(read_table(tmp_path / "features.csv")) == ROWS


USES = {
    "embed by channel": (("embed", "--readout", "channels", *MAYBE_COMPILED), "features.csv", ""),
    "embed isolated": (("embed", "--readout", "isolated", *MAYBE_COMPILED), "features.csv", ""),
    "predict": (("predict", *MAYBE_COMPILED), "labels.csv", ""),
    "eval": (("eval", "--subsets", *MAYBE_COMPILED), "scores", "eval.json"),
    "probe": (("probe",), "probe", "model.safetensors"),
    "explain": (("explain", "--images", 1, "--per-label", 4), "maps", "arrays.npz"),
}


@pytest.mark.parametrize(("words", "out", "file"), USES.values(), ids=USES)
def test_a_command_that_uses_a_model(trained, plate, tmp_path, words, out, file):
    with recording() as ran:
        command(words[0], trained, plate, "--out", tmp_path / out, *words[1:])
    assert (tmp_path / out / file).stat().st_size
    assert_triton_ran(ran)


def test_measure_and_cache_leave_the_device_alone(plate, tmp_path, capsys):
    command("measure", plate, "--out", tmp_path / "statistics.json")
    command("cache")
    assert (tmp_path / "statistics.json").exists() and "in all" in capsys.readouterr().out
    assert not null_gpu.counts()["launches"]


@pytest.mark.oldest_torch
def test_doctor(capsys):
    command("doctor", "--json")
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and report["device"].startswith("Null GPU")


def test_demo(tmp_path, capsys, monkeypatch):
    if not EVERYTHING:  # It has no --no-compile, so it is traced, and Inductor is left out.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    command("demo", "--out", tmp_path, "--steps", 2)
    assert "Triton kernels on the GPU" in capsys.readouterr().out
    assert null_gpu.counts()["launch: attention_forward"]


def test_no_command_is_left_out():
    here = {"train", "pretrain", "measure", "cache", "doctor", "demo"} | {words[0] for words, *_ in USES.values()}
    assert {registered.name for registered in app.registered_commands} == here
