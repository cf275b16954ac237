"""The commands give the reference backend's numbers on the route that a GPU takes."""

import json

import numpy as np
import pytest
import tifffile
import torch
from safetensors.torch import load_file

from chvit_kernels import use_backend
from chvit_kernels.backends import recording
from tests.data.plates import REAL, make_blobs, make_plate, needs_real_files, read_table, write_table
from tests.gpu_route import assert_triton_ran, command

pytestmark = pytest.mark.kernel

NARROW = "--model-args", "embed_dim=16", "--model-args", "num_heads=1"
PLAIN = "--precision", "fp32", "--no-compile"
TWO_STEPS = "--epochs", 1, "--batch-size", 1, "--val-fraction", 0, "--lr", 1e-3, "--warmup-epochs", 0, *NARROW, *PLAIN


def on_both(*words, out):
    """Runs the command on the GPU's route and on the reference backend, and gives the path that each wrote."""
    ours, reference = out, out.with_stem("reference")
    with recording() as ran:
        command(*words, "--out", ours)
    assert_triton_ran(ran)
    with use_backend("reference"):
        command(*words, "--out", reference)
    return ours, reference


def assert_same_weights(run, reference):
    torch.testing.assert_close(_weights(run), _weights(reference), rtol=1e-4, atol=1e-4)


def _weights(run):
    """Without the biases of the keys. The softmax cancels them, so Adam moves them by rounding errors alone."""
    weights = load_file(run / "model.safetensors")
    return {name: value.view(3, -1)[::2] if name.endswith("qkv.bias") else value for name, value in weights.items()}


def assert_same_table(path, reference):
    def cells(table):
        return [[_number_or_text(cell) for cell in row.values()] for row in read_table(table)]

    assert cells(path) == [pytest.approx(row, abs=1e-4) for row in cells(reference)] != []


def _number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell


@pytest.mark.slow
@needs_real_files
def test_train_learns_the_real_cells_and_ends_with_the_references_weights(tmp_path):
    """G1 against G2, in cells that are binned to 8 x 8 pixels: the interpreter has time for 200 of those."""
    cells = np.load(REAL / "cell_cycle" / "cells.npz")
    images, phases = cells["images"].reshape(-1, 3, 8, 5, 8, 5).mean((3, 5)).astype(np.uint16), cells["phases"]
    rows = []
    for cell in np.random.default_rng(0).permutation(np.flatnonzero(np.isin(phases, ["G1", "G2"])))[:200]:
        np.save(tmp_path / f"{cell}.npy", images[cell])
        rows.append({"path": f"{cell}.npy", "label": phases[cell]})
    small = "--model-args", "embed_dim=16", "--model-args", "depth=2", "--model-args", "num_heads=1", "--patch-size", 4
    words = write_table(tmp_path / "cells.csv", rows), *small, "--epochs", 1, "--batch-size", 8, *PLAIN
    run, reference = on_both("train", *words, out=tmp_path / "run")

    record = json.loads((run / "run.json").read_text())
    assert record["step"]["pixels"] == "fused"
    assert {"patch_embed", "varlen_attention", "cls_attention", "mlp"} <= record["step"]["backends"].keys()
    assert_triton_ran(record["step"]["backends"])
    assert record["best"]["score"] > record["best"]["baseline"] + 0.25
    assert_same_weights(run, reference)


@pytest.fixture
def plate(tmp_path):
    return make_plate(tmp_path, rows=2, size=8)[1]


DINO = "--local-crops", 1, "--prototypes", 8, "--head-width", 8, "--bottleneck", 4, "--freeze-epochs", 0


@pytest.mark.slow
@pytest.mark.parametrize("method", [DINO, ("--method", "mae", "--decoder-width", 16)], ids=["dino", "mae"])
def test_pretrain(plate, tmp_path, method):
    run, reference = on_both("pretrain", plate, "--patch-size", 4, *method, *TWO_STEPS, out=tmp_path / "run")
    assert_same_weights(run, reference)


def test_a_segmenter_trains_and_maps(tmp_path):
    _, blobs = make_blobs(tmp_path, [(32, 32)] * 2)
    words = "--binary-masks", "--patch-size", 16, *TWO_STEPS
    run, reference = on_both("train", blobs, *words, out=tmp_path / "run")
    assert_same_weights(run, reference)
    maps = on_both("predict", run, tmp_path / "i0.tif", *PLAIN, out=tmp_path / "map.tif")
    np.testing.assert_array_equal(*map(tifffile.imread, maps))


@pytest.fixture
def trained(plate, tmp_path):
    with use_backend("reference"):
        command("train", plate, "--patch-size", 4, *TWO_STEPS, "--out", tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize("words", [("embed",), ("embed", "--readout", "channels"), ("predict",)], ids=" ".join)
def test_a_command_that_writes_a_table(trained, plate, tmp_path, words):
    assert_same_table(*on_both(*words, trained, plate, *PLAIN, out=tmp_path / "table.csv"))


def test_eval(trained, plate, tmp_path):
    folders = on_both("eval", trained, plate, "--split", "all", *PLAIN, out=tmp_path / "scores")
    ours, reference = (json.loads((folder / "eval.json").read_text()) for folder in folders)
    assert ours.pop("classes") == reference.pop("classes")
    assert ours == reference


@pytest.mark.slow
def test_probe(trained, tmp_path):
    _, plate = make_plate(tmp_path / "larger", rows=8, size=8)  # It divides by the deviation of half of these.
    words = "--val-fraction", 0.5, "--neighbours", 1, "--epochs", 5, "--precision", "fp32"
    assert_same_weights(*on_both("probe", trained, plate, *words, out=tmp_path / "probe"))


@pytest.mark.slow
def test_explain(trained, plate, tmp_path):
    words = "--split", "all", "--images", 1, "--per-label", 1, "--precision", "fp32"
    folders = on_both("explain", trained, plate, *words, out=tmp_path / "maps")
    ours, reference = (np.load(folder / "arrays.npz") for folder in folders)
    numbers = [name for name, array in reference.items() if array.dtype.kind == "f"]
    assert numbers
    for name in numbers:
        np.testing.assert_allclose(ours[name], reference[name], atol=1e-4 * np.nanmax(np.abs(reference[name])))
