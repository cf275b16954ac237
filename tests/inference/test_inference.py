import json
import logging
import math
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pycytominer
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import chvit
from chvit.cli.app import app
from chvit.data import store
from chvit.data.tables import writers
from chvit.errors import InputError
from chvit.inference import pieces
from chvit.inference.evaluation import evaluate
from chvit.inference.outputs import embed, metadata_names, predict
from chvit.inference.scores import choose_subsets
from chvit.training.supervised import train
from tests.data.plates import CHANNELS, REAL, TINY, make_plate, needs_real_files, plate_pixels, read_table, write_table

CPU = {"accelerator": "cpu"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(make_plate(folder)[1], folder / "run", **TINY | {"epochs": 8, "lr": 3e-3, "clip": 1})
    return folder / "run"


@pytest.fixture
def plate(tmp_path):
    return make_plate(tmp_path)


def features(path):
    return pd.read_csv(path).filter(regex="^Cells_").to_numpy(np.float32)


def by_hand(run, rows, channels=(0, 1, 2)):
    """The backbone's features from pixels normalised here, by the stored numbers alone."""
    model, ids = chvit.load(run), list(channels)
    low, high, mean, std = (
        np.array(getattr(model.statistics, n))[:, None, None] for n in ("low", "high", "mean", "std")
    )
    pixels = (np.stack([plate_pixels(row) for row in rows]).clip(low, high) - mean) / std
    return model.backbone(torch.from_numpy(pixels[:, ids]).float(), channels=ids).detach()


def test_embed_keeps_rows_and_order_and_treats_pixels_as_training_did(run, tmp_path, plate):
    order = [7, 3, 3, 19, 0, 12, 5]
    rows = [dict(reversed(plate[0][row].items())) for row in order]
    rows = [{name.replace("DNA", "dna"): cell for name, cell in row.items()} for row in rows]
    manifest = write_table(tmp_path / "other.csv", rows)
    assert embed(run, manifest, tmp_path / "e.csv", batch_size=3, workers=3, **CPU) == 7
    assert [row["Metadata_FileName_ER"] for row in read_table(tmp_path / "e.csv")] == [r["FileName_ER"] for r in rows]
    np.testing.assert_allclose(features(tmp_path / "e.csv"), by_hand(run, order), atol=1e-4)
    embed(run, manifest, tmp_path / "e.csv", channels="mito,DNA", **CPU)
    np.testing.assert_allclose(features(tmp_path / "e.csv"), by_hand(run, order, [0, 2]), atol=1e-4)


@pytest.mark.parametrize(("fast", "precision", "hints"), [(True, "auto", 1), (True, "bfloat16", 0), (False, "auto", 0)])
def test_embed_says_once_when_bfloat16_would_be_faster(
    run, tmp_path, plate, caplog, monkeypatch, fast, precision, hints
):
    monkeypatch.setattr("chvit_kernels.onednn.fast_bfloat16", lambda: fast)
    with caplog.at_level(logging.INFO, "chvit"):
        embed(run, plate[1], tmp_path / "e.csv", precision=precision, batch_size=8, **CPU)
    assert caplog.text.count("--precision bfloat16") == hints
    assert np.allclose(features(tmp_path / "e.csv"), by_hand(run, range(20)), atol=1e-4) == (precision == "auto")


def test_the_model_itself_takes_raw_pixels_by_channel_name(run):
    model, pixels = chvit.load(run), torch.from_numpy(plate_pixels(1))[None]
    found = model.features(model.normalize(pixels[:, [1, 0]], ["ER", "DNA"]), channels=["ER", "DNA"])
    torch.testing.assert_close(found, by_hand(run, [1], [0, 1]), atol=1e-4, rtol=0)


def test_other_files_of_the_same_pixels_embed_the_same(run, tmp_path):
    pixels = plate_pixels(4)
    tifffile.imwrite(
        tmp_path / "a.ome.tif", pixels[::-1], metadata={"axes": "CYX", "Channel": {"Name": CHANNELS[::-1]}}
    )
    np.save(tmp_path / "b.npy", pixels.transpose(1, 2, 0))
    rows = [{"path": "a.ome.tif", "channels": ""}, {"path": "b.npy", "channels": "|".join(CHANNELS)}]
    embed(run, write_table(tmp_path / "m.csv", rows), tmp_path / "e.csv", **CPU)
    np.testing.assert_allclose(features(tmp_path / "e.csv"), by_hand(run, [4, 4]), atol=1e-4)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_pycytominer_reads_the_file_as_it_is(run, tmp_path, plate, suffix):
    out = tmp_path / f"e{suffix}"
    assert CliRunner().invoke(app, ["embed", str(run), str(plate[1]), "--out", str(out)]).exit_code == 0
    normalised = pycytominer.normalize(str(out), method="standardize")
    wells = pycytominer.aggregate(normalised, strata=["Metadata_Well"], operation="mean")
    assert wells.shape == (10, 17)
    np.testing.assert_allclose(wells.iloc[:, 1:].mean(), 0, atol=1e-4)


def test_text_stays_as_typed_and_never_becomes_a_formula(run, tmp_path, plate):
    notes = ["007", "NA", "1E5", "-1.5", "=1+1", "@SUM(A1)", "-2+cmd|' /C calc'!A0", '+a,"b"\nc', "µM", ""]
    manifest = write_table(plate[1], [row | {"=note": note} for row, note in zip(plate[0], notes, strict=False)])
    embed(run, manifest, tmp_path / "e.parquet")
    assert pq.read_table(tmp_path / "e.parquet")["Metadata_=note"].to_pylist() == notes
    predict(run, manifest, tmp_path / "p.csv", prefix="=")
    table = read_table(tmp_path / "p.csv")
    assert [row["Metadata_=note"] for row in table] == [*notes[:4], *("'" + note for note in notes[4:8]), *notes[8:]]
    assert list(table[0])[-1] == "'=Probability_NA"


def test_a_parquet_manifest_keeps_its_number_columns(run, tmp_path, plate):
    extra = {"site": pa.array([1, None]), "dose": pa.array([0.1, 2.0]), "good": pa.array([True, False])}
    pq.write_table(pa.table({**pa.Table.from_pylist(plate[0][:2]).to_pydict(), **extra}), tmp_path / "m.parquet")
    embed(run, tmp_path / "m.parquet", tmp_path / "e.parquet")
    table = pq.read_table(tmp_path / "e.parquet")
    assert all(table[f"Metadata_{name}"].combine_chunks() == column for name, column in extra.items())


def test_metadata_names_never_collide():
    names = metadata_names(["Plate", "Metadata_Plate", "metadata_Well", "Prediction"], ["Prediction"])
    assert names == [
        "Metadata_Plate_2",
        "Metadata_Plate",
        "Metadata_Well",
        "Metadata_Prediction",
        "Metadata_Prediction_2",
    ]


def test_a_failure_leaves_the_earlier_file_whole(run, tmp_path, plate):
    table, manifest = plate
    embed(run, manifest, out := tmp_path / "e.csv")
    earlier = out.read_text()
    (tmp_path / "images/r17_DNA.tif").write_bytes(b"II*\0")
    with pytest.raises(InputError, match=r"row 18 .*r17_DNA.tif: it is truncated"):
        embed(run, manifest, out, batch_size=4)
    with pytest.raises(InputError, match="is the manifest itself"):
        embed(run, manifest, manifest)
    with pytest.raises(InputError, match="unknown channel 'Golgi'; the model has DNA, ER, Mito"):
        embed(run, manifest, out, channels="Golgi")
    extra = write_table(tmp_path / "m.csv", [table[0] | {"FileName_Golgi": "images/r1_ER.tif"}])
    with pytest.raises(InputError, match=r"row 1 .*r1_ER.tif has the unknown channel 'Golgi'.*--channels"):
        embed(run, extra, out)
    assert out.read_text() == earlier and not list(tmp_path.glob(".*partial*"))
    assert embed(run, extra, out, channels=CHANNELS) == 1


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_ten_times_the_cells_take_the_same_memory_and_no_more_decoding(run, tmp_path, monkeypatch, suffix):
    table, _ = make_plate(tmp_path, 2, size=32)
    decoded, read_image, peaks = [], store.read_image, []
    monkeypatch.setattr(store, "read_image", lambda *request: decoded.append(request) or read_image(*request))
    monkeypatch.setattr(writers, "_ROW_GROUP_ROWS", 32)
    monkeypatch.setattr(pieces, "_MOST_BYTES", 30_000)
    model = chvit.load(run)
    for count in (2, 70, 700):  # the first only warms up
        cells = [table[i % 2] | {"x": i % 32, "y": 9, "note": f"{i:01500d}"} for i in range(count)]
        manifest = write_table(tmp_path / "cells.csv", cells)
        tracemalloc.start()
        assert embed(model, manifest, tmp_path / f"e{suffix}", batch_size=32, workers=0) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert len(decoded) == 3 * 6
    assert peaks[2] - peaks[1] < 300_000  # the 630 more rows hold 945,000 bytes of text, and as much in pixels


def test_predict_and_eval_agree_with_the_model(run, tmp_path, plate):
    table, manifest = plate
    expected = chvit.load(run).head(by_hand(run, range(20))).softmax(1).detach().numpy()
    predict(run, manifest, tmp_path / "p.csv", **CPU)
    np.testing.assert_allclose(features(tmp_path / "p.csv"), expected, atol=1e-4)
    assert [row["Metadata_Prediction"] for row in read_table(tmp_path / "p.csv")] == ["007", "NA"] * 10
    for row in table[:6:2]:
        row["label"] = "NA"
    result = evaluate(run, write_table(manifest, table), tmp_path / "scores", split="all")
    assert (result["split"], result["accuracy"], result["confusion"]) == ("all", 0.85, [[7, 0], [3, 10]])
    assert result["classes"]["NA"] == {"images": 13, "accuracy": 10 / 13}
    assert (tmp_path / "scores/confusion.png").read_bytes().startswith(b"\x89PNG")
    table[4]["label"] = "7"
    with pytest.raises(InputError, match=r"row 5 .*'7' of .*r4_DNA.tif is not among the model's classes"):
        evaluate(run, write_table(manifest, table), split="all")


def test_eval_scores_held_out_rows_unless_told_otherwise(run, tmp_path, plate):
    def scored(manifest, **options):
        result = evaluate(run, manifest, tmp_path, **options)
        return result["split"], result["images"]

    assert scored(plate[1]) == ("val", 4)  # the run's own split, for a copy of its manifest
    assert scored(plate[1], split="train") == ("train", 16)
    held, own = iter(["val", "Test", "Test", "Test"]), [row["split"] for row in read_table(run / "splits.csv")]
    rows = [row | {"split": next(held) if was == "val" else was} for row, was in zip(plate[0], own, strict=True)]
    assert scored(write_table(tmp_path / "m.csv", rows)) == ("test", 3)
    with pytest.raises(InputError, match="no row whose split is test"):
        scored(plate[1], split="test")


def test_subsets_in_ragged_batches_equal_one_eval_each(run, plate, caplog):
    command = [
        "eval",
        str(run),
        str(plate[1]),
        "--split",
        "all",
        "--subsets",
        "--batch-size",
        "9",
        "--accelerator",
        "cpu",
    ]
    subsets = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)["subsets"]
    model, each = chvit.load(run), {}
    for row in subsets["combinations"]:
        each[tuple(row["channels"])] = evaluate(model, plate[1], channels=row["channels"], **CPU)["accuracy"]
        assert row["accuracy"] == each[tuple(row["channels"])]
    assert len(each) == 7 and each["ER",] == 1 > each["DNA", "Mito"] and not subsets["sampled"]
    singles = [each[name,] for name in CHANNELS]
    assert subsets["by_count"][-1] == {
        "channels": 1,
        "mean": np.mean(singles),
        "std": np.std(singles),
        "scored": 3,
        "of": 3,
    }
    with caplog.at_level(logging.WARNING):
        assert "a sample of the combinations" in CliRunner().invoke(app, [*command, "--max-subsets", "4"]).stdout
    assert "7 combinations; a sample of 4" in caplog.text


@given(st.integers(1, 40), st.integers(1, 300))
def test_subsets_are_distinct_and_cover_every_count(channels, limit):
    subsets = choose_subsets(range(channels), limit)
    assert len(set(subsets)) == len(subsets) == min(2**channels - 1, limit)
    counts = {len(subset) for subset in subsets}
    assert len(counts) == min(limit, channels) and max(counts) == channels


def test_bare_weights_embed_with_statistics_of_the_manifest(tmp_path, plate, caplog):
    model = chvit.hcs_channelvit_tiny(patch_size=8, img_size=16, **TINY["model_args"])
    embed(model, plate[1], tmp_path / "e.csv", **CPU)
    assert model.training and "measured on this manifest" in caplog.text
    pixels = torch.from_numpy(np.stack([plate_pixels(row) for row in range(20)])).float()
    pixels = (pixels - pixels.mean((0, 2, 3), keepdim=True)) / pixels.std((0, 2, 3), keepdim=True, correction=0)
    np.testing.assert_allclose(features(tmp_path / "e.csv"), model.eval()(pixels).detach(), atol=1e-4)
    with pytest.raises(InputError, match="can only embed"):
        predict(model, plate[1], tmp_path / "p.csv")
    model = chvit.channelvit_tiny(patch_size=8, img_size=16, num_classes=4, **TINY["model_args"]).eval()
    predict(model, write_table(plate[1], [row | {"split": ""} for row in plate[0]]), tmp_path / "p.csv", **CPU)
    np.testing.assert_allclose(features(tmp_path / "p.csv"), model.head(model(pixels)).softmax(1).detach(), atol=1e-4)


@needs_real_files
def test_real_cells_from_a_cellprofiler_table_to_well_profiles(tmp_path):
    fly = REAL / "cellprofiler/ExampleFly"
    spots = [{"x": x, "y": y} for x in range(100, 1000, 200) for y in (200, 500, 800)]
    fields = read_table(fly / "ExampleFly.csv")
    manifest = write_table(
        tmp_path / "m.csv", [row | spot | {"Well": i} for i, row in enumerate(fields) for spot in spots]
    )
    train(
        manifest, tmp_path / "run", **TINY, label="Well", image_root=fly, img_size=16, crop_size=64, split_by_row=True
    )
    assert evaluate(tmp_path / "run", manifest, image_root=fly)["images"] == 9
    embed(tmp_path / "run", manifest, tmp_path / "e.parquet", image_root=fly)
    wells = pycytominer.aggregate(pycytominer.normalize(str(tmp_path / "e.parquet")), strata=["Metadata_Well"])
    assert wells.shape == (3, 17) and math.isfinite(wells.iloc[:, 1:].to_numpy().sum())


def test_other_bit_depths_are_refused_or_evened_out(run, tmp_path, plate):
    table, manifest = plate
    narrow = (plate_pixels(0)[1] >> 7).astype(np.uint8)
    tifffile.imwrite(tmp_path / "images/r0_ER.tif", narrow)
    tifffile.imwrite(tmp_path / "wide.tif", narrow.astype(np.uint16) * 257)
    table[2] = table[0] | {"FileName_ER": "wide.tif"}
    with pytest.raises(InputError, match=r"row 102 .*in ER, the uint16 and uint8 images of this row"):
        embed(run, write_table(manifest, table[1:2] * 101 + table[:1]), tmp_path / "e.csv")
    with pytest.raises(InputError, match=r"ER is .* as bright.*--normalize image"):
        train(write_table(manifest, table), tmp_path / "plain", **TINY | {"epochs": 1, "val_fraction": 0})
    model = train(manifest, tmp_path / "run", **TINY, normalize="image")
    embed(tmp_path / "run", manifest, tmp_path / "e.csv", **CPU)
    np.testing.assert_allclose(*features(tmp_path / "e.csv")[[0, 2]], atol=1e-3)
    planes = model.normalize(torch.from_numpy(plate_pixels(1)))
    np.testing.assert_allclose([planes.mean((1, 2)), planes.std((1, 2), correction=0)], [[0] * 3, [1] * 3], atol=1e-4)
