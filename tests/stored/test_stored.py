"""Model files and run folders that earlier releases wrote open, give the numbers that they gave, and resume."""

import csv
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import tifffile
import torch

import chvit
from chvit.inference import embed
from chvit.training import pretrain, train
from tests.data.plates import write_table
from tests.data.test_declared import write_raster
from tests.inference.screens import read
from tests.stored.outputs import embedded, outputs

ARCHIVES = {path.name.removesuffix(".tar.xz"): path for path in sorted(Path(__file__).parent.glob("format_*.tar.xz"))}
COMMANDS = {"TrainConfig": train, "PretrainConfig": pretrain}


def stored(matches):
    """The format and the path of each file of the archives whose path `matches`."""
    found = []
    for name, path in ARCHIVES.items():
        with tarfile.open(path) as archive:
            found += [(name, Path(entry.name)) for entry in archive if Path(entry.name).match(matches)]
    return found


models = pytest.mark.parametrize(("release", "model"), stored("models/*.safetensors"), ids=str)
runs = pytest.mark.parametrize(("release", "run"), [(name, at.parent.name) for name, at in stored("*/run.json")])


@pytest.fixture
def expected(release, tmp_path, monkeypatch):
    """Unpacks the archive into the working folder. `expected(name)` gives what its release found under that name."""
    with tarfile.open(ARCHIVES[release]) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    numbers = safetensors.torch.load_file("expected.safetensors")
    return lambda name: {key.split("/")[1]: value for key, value in numbers.items() if key.startswith(f"{name}/")}


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def losses(run):
    with open(f"{run}/metrics.csv", newline="") as file:
        return [float(row["train_loss"]) for row in csv.DictReader(file)]


def test_there_is_an_archive_of_each_released_format():
    assert list(ARCHIVES) == ["format_1", "format_2"]


@models
def test_a_model_opens_and_is_the_same_once_saved_again(expected, release, model):
    wanted = expected(model.stem if release == "format_1" else f"model {model.stem}")
    opened = chvit.load(model)
    assert_same(outputs(opened), wanted)
    opened.save("again.safetensors")
    again = chvit.load("again.safetensors")
    assert_same(outputs(again), wanted)
    assert getattr(again, "reading", None) == getattr(opened, "reading", None)


@runs
def test_a_run_opens_and_resumes(expected, release, run):
    record, wanted = json.loads(Path(run, "run.json").read_text()), expected(run)
    found = outputs(chvit.load(run))
    if "embedded" in wanted:
        found["embedded"] = embedded(run, record["manifest"], "features.parquet")
    assert_same(found, wanted)

    class Epochs(list):
        def on_train_epoch_end(self, objective, metrics):
            self.append(metrics["epoch"])

    before, epochs, reading = losses(run), Epochs(), chvit.load(run).reading
    COMMANDS[record["options"]](record["manifest"], run, resume=True, callbacks=[epochs])
    assert epochs == list(range(len(before) + 1, 4)) and epochs and losses(run)[: len(before)] == before
    assert json.loads(Path(run, "run.json").read_text())["status"] == "finished"
    assert chvit.load(run).reading.stored().items() >= reading.stored().items()
    if (release, run) != ("format_1", "pretrain"):  # Its crops were drawn in another way.
        assert_same(outputs(chvit.load(run)), expected("finished" if release == "format_1" else f"{run} finished"))


@pytest.mark.parametrize("release", ["format_1"])
def test_a_run_that_was_killed_before_it_wrote_its_model_keeps_its_settings(expected):
    Path("train/model.safetensors").unlink()
    model = train("plate.csv", "train", resume=True)
    assert model.backbone.resample_native is True
    assert_same(outputs(model.eval()), expected("finished"))


@pytest.mark.parametrize("release", ["format_1"])
def test_the_changelogs_flags_repeat_a_run_of_format_1(expected):
    model = train(
        "plate.csv", "again", config="train/config.yaml", as_stored=True, model_args={"resample_native": True}
    )
    assert_same(outputs(model.eval()), expected("finished"))


@pytest.mark.parametrize("release", ["format_1"])
def test_a_run_that_starts_from_format_1_takes_its_clipping_and_reads_files_in_todays_way(expected):
    config = Path("train/config.yaml")
    config.write_text(config.read_text().replace("\nclip: null", "\nclip: 2.0"))
    reading = train("plate.csv", "later", init="train", epochs=1, accelerator="cpu").reading
    assert reading.clip == 2 and not reading.is_literal


def paletted(stored):
    tifffile.imwrite(
        "a.tif",
        stored,
        photometric="palette",
        colormap=np.random.default_rng(0).integers(0, 65536, (3, 256), np.uint16),
    )
    return "a.tif"


def calibrated(stored):
    tifffile.imwrite("a.tif", stored, imagej=True, metadata={"cf": 0, "c0": 200.0, "c1": -0.5})
    return "a.tif"


def of_sentinel_2(stored):
    Path("MTD_MSIL2A.xml").write_text('<Product><BOA_ADD_OFFSET band_id="1">-50</BOA_ADD_OFFSET></Product>')
    return write_raster("T33TWL_20220601T100031_B02.jp2", stored[None], "JP2OpenJPEG", quality=100, reversible=True)


@pytest.mark.parametrize("release", ["format_2"])
@pytest.mark.parametrize("write", [paletted, calibrated, of_sentinel_2])
def test_a_model_of_format_2_still_gets_the_stored_numbers(expected, write):
    def features(path, **options):
        manifest = write_table("new.csv", [{"path": path}])
        names = "DNA,ER,Mito" if options and write is paletted else "DNA"
        embed("classifier", manifest, "e.parquet", channel_names=names, check_input=False, **options)
        return read("e.parquet")[1]

    stored = np.arange(256, dtype=np.uint8).reshape(16, 16)
    np.save("plain.npy", stored)
    wanted, path = features("plain.npy"), write(stored)
    np.testing.assert_array_equal(features(path), wanted)
    assert np.abs(features(path, literal=False) - wanted).max() > 1e-3
