import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import tifffile
import torch
import yaml
from filelock import FileLock
from lightning.pytorch.loggers import Logger
from PIL import Image
from safetensors.torch import load_file
from typer.testing import CliRunner

import chvit
from chvit.cli.app import app
from chvit.data.pipeline import Pipeline
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.inference.evaluation import evaluate
from chvit.inference.outputs import embed
from chvit.options import read_config
from chvit.runs import schedules
from chvit.runs.schedules import default_batch_size
from chvit.training.backbones import BackboneChoice
from chvit.training.config import RunConfig, TrainConfig
from chvit.training.loop import fit
from chvit.training.objectives.base import Objective
from chvit.training.prepare import prepare
from chvit.training.resuming import open_run
from chvit.training.supervised import train
from tests.data.plates import TINY, TINY_FLAGS, make_plate, plate_pixels, read_table, write_table


@pytest.fixture
def plate(tmp_path):
    return make_plate(tmp_path)


def weights(run):
    return load_file(run / "model.safetensors")


class Stop(Exception):
    pass


class At:
    """A callback that acts on the objective once `step` steps are done."""

    def __init__(self, step, action=None):
        self.step, self.action = step, action

    def on_train_batch_end(self, objective, progress):
        if progress.step == self.step:
            if self.action is None:
                raise Stop
            self.action(objective)


def test_the_command_learns_and_leaves_a_whole_run(tmp_path, plate):
    run = tmp_path / "run"
    flags = [
        "train",
        str(plate[1]),
        "--out",
        str(run),
        *TINY_FLAGS,
        "--epochs",
        "10",
        "--lr",
        "3e-3",
        "--group",
        "well",
    ]
    assert CliRunner().invoke(app, flags, catch_exceptions=False).exit_code == 0
    metrics = read_table(run / "metrics.csv")
    assert len(metrics) == 10 and metrics[-1]["val_accuracy"] == "1" and float(metrics[-1]["lr"]) == 1e-6
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")
    splits = [row["split"] for row in read_table(run / "splits.csv")]
    assert splits[:10] == splits[10:] and splits.count("val") == 4  # rows r and r + 10 share a well
    model = chvit.load(run)
    assert (model.channel_names, model.class_names) == (["DNA", "ER", "Mito"], ["007", "NA"])
    pixels = np.stack([plate_pixels(row) for row in range(20) if splits[row] == "train"])
    np.testing.assert_allclose(model.statistics.mean, pixels.mean((0, 2, 3)))
    np.testing.assert_allclose(model.statistics.std, pixels.std((0, 2, 3)))


def test_the_resolved_config_repeats_the_run_and_other_seeds_do_not(tmp_path, plate):
    train(plate[1], tmp_path / "a", **TINY, nodata=math.nan)
    train(plate[1], tmp_path / "b", config=tmp_path / "a/config.yaml", workers=2)
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), rtol=0, atol=0)
    train(plate[1], tmp_path / "c", config=tmp_path / "a/config.yaml", seed=1)
    assert not torch.equal(weights(tmp_path / "c")["head.weight"], weights(tmp_path / "a")["head.weight"])
    resolved = yaml.safe_load((tmp_path / "a/config.yaml").read_text())
    assert (resolved["hcs"], resolved["img_size"], resolved["drop_path"]) == ("balanced", 16, 0.1)


def test_a_table_saved_by_a_spreadsheet_trains_the_same_model(tmp_path, plate):
    text = plate[1].read_text().replace(",", " ; ").replace("images/", "images\\").replace("label", "Label")
    (tmp_path / "saved.csv").write_bytes(("Plate 1\n\n" + text + "\n;;;;\n").replace("\n", "\r\n").encode("utf-16"))
    train(plate[1], tmp_path / "a", **TINY)
    train(tmp_path / "saved.csv", tmp_path / "b", **TINY, cache=False)
    torch.testing.assert_close(weights(tmp_path / "b"), weights(tmp_path / "a"), rtol=0, atol=0)


def test_config_files(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "lr: 1e-3\nbatch-size: 4\nchannels: [007, NO]\nhcs: none\nimage_root: raw\ncache: no\nout: runs/a\n"
        "model_args: {depth: 2, qk_scale: 1e-1}\n"
    )
    run, config = open_run(TrainConfig, None, tmp_path / "c.yaml", {"batch_size": 6, "model_args": ["num_heads=2"]})
    assert (config.lr, config.batch_size, config.channels, config.hcs) == (1e-3, 6, ["007", "NO"], "none")
    assert (run.path, config.image_root, config.cache) == (tmp_path / "runs/a", str(tmp_path / "raw"), False)
    assert config.model_args == {"depth": 2, "qk_scale": 0.1, "num_heads": 2}
    (tmp_path / "c.toml").write_text("epochs = 3\n[model_args]\ndepth = 2\n")
    (tmp_path / "c.json").write_text('{"epochs": 3, "model_args": {"depth": 2}}')
    for name in ("c.toml", "c.json"):
        assert TrainConfig.build(read_config(tmp_path / name, TrainConfig)) == TrainConfig(
            epochs=3, model_args={"depth": 2}
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "did you mean `epochs`"),
        ({"epochs": 0}, "--epochs is 0; it must be at least 1"),
        ({"epochs": 2.5}, "a whole number"),
        ({"lr": math.nan}, "--lr is nan"),
        ({"hcs": "yes"}, "one of balanced"),
        ({"model": "chanelvit_tiny"}, "is it channelvit_tiny"),
        ({"model_args": {"dept": 2}}, "cannot be built.*dept"),
        ({"channels": "DNA,Golgi"}, "unknown channel 'Golgi'; .* has DNA, ER, Mito"),
        ({"img_size": 4096, "patch_size": 8}, "tokens per image, past the limit"),
        ({"img_size": 2048, "patch_size": 8}, "3 channel.s. of 2048 px"),
        ({"accumulate": 9}, "cannot be shared"),
        ({"group": "plate"}, "no column `plate`"),
        ({"logger": "os.system"}, "a Lightning logger's import path"),
    ],
)
def test_bad_options_stop_before_anything_is_written(tmp_path, plate, options, message):
    with pytest.raises(InputError, match=message):
        train(plate[1], tmp_path / "run", **TINY | options)
    assert not (tmp_path / "run").exists()


FAULTS = {
    "missing": (lambda file, row: file.unlink(), "is missing"),
    "truncated": (lambda file, row: file.write_bytes(file.read_bytes()[:400]), "truncated"),
    "not an image": (lambda file, row: file.write_text("<html>"), "not a TIFF"),
    "other size": (lambda file, row: tifffile.imwrite(file, np.ones((16, 17), "u2")), "is 17 x 16 pixels"),
    "colour": (lambda file, row: tifffile.imwrite(file, plate_pixels(0).T.astype("u1")), "has 3 planes"),
    "NaN": (lambda file, row: tifffile.imwrite(file, np.full((16, 16), np.nan, "f4")), "256 NaN pixel"),
    "no label": (lambda file, row: row.update(label=" ", FileName_DNA=""), "`label` is empty"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_row_is_named_with_its_file_and_cause(tmp_path, plate, fault):
    (table, manifest), (spoil, cause) = plate, FAULTS[fault]
    spoil(tmp_path / "images/r6_ER.tif", table[6])
    with pytest.raises(InputError, match=r"plate.csv, row 7 \(line 8\)") as caught:
        train(write_table(manifest, table), tmp_path / "run", **TINY)
    assert "r6_ER.tif" in str(caught.value) and cause in str(caught.value)
    assert not (tmp_path / "run").exists()


def test_a_run_is_never_overwritten_unasked(tmp_path, plate):
    (table, manifest), run = plate, tmp_path / "run"
    train(manifest, run, **TINY)
    (run / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in run.glob("[!.]*")}
    for options, message in (
        ({}, "already holds a run.*--resume.*--overwrite"),
        ({"resume": True, "seed": 5}, "started with --seed 0, not 5"),
        ({"resume": True, "epochs": 1}, "started with --epochs 2, not 1"),
        ({"overwrite": True, "init": run}, "would be replaced"),
        ({"overwrite": True, "label": "dose"}, "no column `dose`"),
    ):
        with pytest.raises(InputError, match=message):
            train(manifest, run, **TINY | options)
    with FileLock(run / ".lock"), pytest.raises(InputError, match="another process"):
        train(manifest, run, overwrite=True, **TINY)
    tifffile.imwrite(tmp_path / table[0]["FileName_ER"], np.ones((16, 16), "u2"))
    with pytest.raises(InputError, match="differ from those"):
        train(manifest, run, resume=True)
    assert {file: file.read_bytes() for file in run.glob("[!.]*")} == before
    train(manifest, run, overwrite=True, **TINY | {"epochs": 1})
    assert len(read_table(run / "metrics.csv")) == 1 and (run / "notes.txt").read_text() == "mine"


def test_resume_needs_no_other_option_and_survives_a_move(tmp_path):
    _, manifest = make_plate(tmp_path / "old")
    train(manifest, tmp_path / "whole", **TINY)
    with pytest.raises(Stop):
        train(manifest, tmp_path / "old/run", callbacks=[At(3)], **TINY)
    (tmp_path / "old").rename(tmp_path / "new")
    train(tmp_path / "new/plate.csv", tmp_path / "new/run", resume=True)
    torch.testing.assert_close(weights(tmp_path / "new/run"), weights(tmp_path / "whole"), rtol=0, atol=0)
    train(tmp_path / "new/plate.csv", tmp_path / "new/run", resume=True, epochs=3)
    assert [row["epoch"] for row in read_table(tmp_path / "new/run/metrics.csv")] == ["1", "2", "3"]


@pytest.mark.parametrize(("step", "what"), [(3, "the loss"), (4, "a weight")])
def test_nan_stops_the_run_and_keeps_the_last_good_checkpoint(tmp_path, plate, step, what):
    options = TINY | {"val_fraction": 0}
    with pytest.raises(Stop):
        train(plate[1], tmp_path / "good", callbacks=[At(3)], **options)
    poison = At(step, lambda objective: objective.model.head.bias.data.fill_(math.nan))
    with pytest.raises(InputError, match=f"{what} turned NaN.*checkpoint of step 2 is kept"):
        train(plate[1], tmp_path / "run", callbacks=[poison], **options)
    for name in ("model.safetensors", "checkpoint.safetensors"):
        torch.testing.assert_close(
            load_file(tmp_path / "run" / name), load_file(tmp_path / "good" / name), rtol=0, atol=0
        )
    train(plate[1], tmp_path / "run", resume=True, lr=1e-5)
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "finished"


def test_accumulation_trains_to_the_same_result(tmp_path, plate):
    for parts in (1, 3):
        train(plate[1], tmp_path / str(parts), **TINY, lr=1e-3, accumulate=parts, drop_path=0.5, clip_grad=0.1)
    torch.testing.assert_close(weights(tmp_path / "3"), weights(tmp_path / "1"), rtol=0, atol=2e-5)


def test_sets_with_different_channels_train_together(tmp_path, plate):
    table, manifest = plate
    for i, row in enumerate(table):
        row["FileName_DNA" if i < 10 else "FileName_Mito"] = ""
    train(write_table(manifest, table), tmp_path / "run", **TINY | {"epochs": 12, "lr": 3e-3, "precision": "bf16"})
    result = evaluate(tmp_path / "run", manifest, split="all", subsets=True)
    assert result["accuracy"] == 1
    counts = {"+".join(row["channels"]): row["images"] for row in result["subsets"]["combinations"]}
    assert counts == {"ER+Mito": 10, "ER+DNA": 10, "ER": 20, "Mito": 10, "DNA": 10}


def test_init_matches_channels_by_name(tmp_path, plate, caplog):
    first = train(plate[1], tmp_path / "a", **TINY)
    second = train(plate[1], tmp_path / "b", init=tmp_path / "a", channels="mito,dna", epochs=1, lr=0)
    x = torch.randn(2, 2, 16, 16)
    torch.testing.assert_close(second(x), first(x, channels=["Mito", "DNA"]))
    assert train(plate[1], tmp_path / "c", init=tmp_path / "b", epochs=1).channel_names == ["DNA", "ER", "Mito"]
    assert "ER will start from their mean" in caplog.text


def test_any_lightning_logger(tmp_path, plate):
    class Recorder(Logger):
        name = version = "recorder"

        def log_hyperparams(self, params):
            self.calls = [params["epochs"]]

        def log_metrics(self, metrics, step=None):
            self.calls.append((step, "val_accuracy" in metrics))

    train(plate[1], tmp_path / "run", loggers=[recorder := Recorder()], logger="csv", **TINY)
    assert recorder.calls == [2, (2, True), (4, True)]
    assert len(read_table(tmp_path / "run/lightning_logs/version_0/metrics.csv")) == 2


def test_another_objective_runs_on_the_same_loop(tmp_path, plate):
    class MeanOfPixels(Objective):
        def __init__(self):
            super().__init__()
            self.pipeline = Pipeline(data.statistics.table(), 16)
            self.guess = torch.nn.Parameter(torch.ones(3))
            self.register_buffer("steps", torch.zeros(()))

        def prepare(self, batch, progress=None):
            return self.pipeline.images(batch)

        def forward(self, images):
            return {"loss": (images.mean((2, 3)) - self.guess).square().mean()}

        def after_step(self, outputs, progress):
            self.steps += 1

        @property
        def model(self):
            return SimpleNamespace(backbone=SimpleNamespace(untraceable=None), save=Path.touch)

    options = {"epochs": 5, "batch_size": 8, "lr": 0.2, "resume": True, "accelerator": "cpu"}
    run, config = open_run(RunConfig, tmp_path / "run", None, options)
    data = prepare(Manifest(plate[1], config), config, BackboneChoice(config, run))
    with pytest.raises(Stop):
        fit(MeanOfPixels(), data, callbacks=[At(5)])
    fit(objective := MeanOfPixels(), data)
    assert objective.steps == 10 and objective.guess.abs().max() < 0.2
    with pytest.raises(InputError, match="another command"):
        train(plate[1], tmp_path / "run", resume=True)


def test_the_papers_schedule_and_its_scaling():
    def rate(step):
        return schedules.learning_rate(schedules.Progress(step, 11, 100), 5e-4, 1e-6, 10)

    assert [rate(54), rate(110), rate(1099)] == pytest.approx([2.5e-4, 5e-4, 1e-6])
    assert rate(604) > (5e-4 + 1e-6) / 2 > rate(605)
    assert [default_batch_size(n) for n in (5, 100, 1000, 4096, 10**6)] == [5, 16, 32, 256, 256]
    assert [schedules.default_learning_rate(n) for n in (16, 256, 1024)] == pytest.approx([1.25e-4, 5e-4, 2e-3])


def test_a_run_folder_of_format_1_still_opens_and_resumes(tmp_path, plate):
    """`format_1` was stopped after its first epoch on this plate. Never write it again: later formats get their own."""
    run = shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "run")
    embed(run, plate[1], tmp_path / "e.csv", accelerator="cpu")
    found = [float(value) for name, value in read_table(tmp_path / "e.csv")[0].items() if name.startswith("Cells_")]
    assert found == pytest.approx(json.loads((run / "first_embedding.json").read_text()), abs=1e-4)
    train(plate[1], run, resume=True)
    assert len(read_table(run / "metrics.csv")) == 2
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"version 99.*upgrade"):
        train(plate[1], run, resume=True)


def test_a_folder_of_grey_and_colour_pictures_of_many_sizes(tmp_path):
    for i in range(10):
        (folder := tmp_path / "pictures" / ["dark", "light"][i % 2]).mkdir(parents=True, exist_ok=True)
        picture = Image.new("L", (20 + i, 30 - i), 200 * (i % 2) + i).convert(["RGB", "L", "RGBA"][i % 3])
        picture.save(folder / f"{i}.{'jpg' if i % 3 == 0 else 'png'}")
    with pytest.raises(InputError, match=r"row 3: .*4.png has 1 unnamed plane.*--rgb"):
        train(tmp_path / "pictures", tmp_path / "run", **TINY)
    model = train(tmp_path / "pictures", tmp_path / "run", **TINY | {"epochs": 8, "lr": 3e-3}, rgb=True)
    assert (model.channel_names, model.class_names) == (["red", "green", "blue"], ["dark", "light"])
    assert evaluate(tmp_path / "run", tmp_path / "pictures", split="all")["accuracy"] == 1  # it remembers --rgb


def test_some_bands_of_so2sat(tmp_path):
    for name, count in (("training", 16), ("validation", 4), ("testing", 6)):
        zones = np.arange(count) % 2 * 9 + 1
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["sen1"], file["label"] = np.zeros((count, 32, 32, 8)), np.eye(17)[zones]
            file["sen2"] = np.random.default_rng(0).normal(zones[:, None, None, None], 1, (count, 32, 32, 10))
    model = train(tmp_path, tmp_path / "run", **TINY | {"epochs": 6, "lr": 3e-3}, channels="b4,B8a", workers=2)
    assert model.class_names == ["2", "11"]
    result = evaluate(tmp_path / "run", tmp_path)
    assert (result["split"], result["images"], result["accuracy"]) == ("test", 6, 1)
