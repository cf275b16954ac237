"""Slips that would give a wrong result in silence, or cost a user a file."""

import shutil

import pytest
import yaml

import chvit
from chvit.errors import InputError
from chvit.inference import embed, evaluate, predict
from chvit.training import train
from chvit.training.config import TrainConfig
from tests.data.plates import TINY, make_blobs, make_plate, read_table, write_table


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plate")
    table, manifest = make_plate(folder)
    train(manifest, folder / "run", **TINY, clip=1, normalize="image", group="Metadata_Well")
    return table, manifest, folder / "run"


def test_a_crop_size_needs_centres(trained, tmp_path):
    _, manifest, run = trained
    with pytest.raises(InputError, match="--x-column"):
        train(manifest, tmp_path / "run", **TINY, crop_size=8)
    with pytest.raises(InputError, match="--x-column"):
        embed(run, manifest, tmp_path / "e.csv", crop_size=8)


def test_a_run_that_starts_from_another_treats_pixels_alike(trained, tmp_path):
    _, manifest, run = trained
    train(manifest, tmp_path / "a", init=str(run), epochs=1, accelerator="cpu")
    train(manifest, tmp_path / "b", init=str(run), epochs=1, accelerator="cpu", normalize="dataset")
    configs = [yaml.safe_load((tmp_path / name / "config.yaml").read_text()) for name in "ab"]
    assert [(config["clip"], config["normalize"]) for config in configs] == [(1, "image"), (1, "dataset")]
    assert read_table(tmp_path / "a/splits.csv") == read_table(run / "splits.csv")


def test_eval_says_when_it_cannot_tell_the_training_rows(trained, tmp_path, caplog):
    table, manifest, run = trained
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("splits.npz"))  # as format 2 has it
    assert evaluate(run, manifest, tmp_path)["images"] < len(table)
    assert "training rows" not in caplog.text
    assert evaluate(run, write_table(manifest.with_name("sorted.csv"), table[::-1]), tmp_path)["images"] == len(table)
    assert "any training rows among them" in caplog.text


@pytest.mark.parametrize("write", [embed, predict])
def test_only_a_result_is_replaced(trained, tmp_path, write):
    table, manifest, run = trained
    with pytest.raises(InputError, match="was not written by"):
        write(run, manifest, write_table(tmp_path / "other.csv", table))
    assert read_table(tmp_path / "other.csv") == table
    assert [write(run, manifest, tmp_path / name) for name in ("a.csv", "a.parquet") * 2] == [len(table)] * 4


def test_the_advice_for_an_unknown_channel_fits_the_table(trained, tmp_path):
    table, manifest, run = trained
    renamed = write_table(manifest.with_name("blue.csv"), [{"FileName_Blue": row["FileName_DNA"]} for row in table])
    with pytest.raises(InputError, match="--rename Blue=THAT_NAME"):
        embed(run, renamed, tmp_path / "e.csv")
    with pytest.raises(InputError, match="MODEL first"):
        chvit.load(manifest)


def test_model_arguments_may_be_joined_by_commas():
    config = TrainConfig.build({"model_args": ["depth=1,embed_dim=32", "sizes=[1,2]"]})
    assert config.model_args == {"depth": 1, "embed_dim": 32, "sizes": [1, 2]}


def test_validation_counts_every_pixel_of_a_mask(tmp_path):
    table, manifest = make_blobs(tmp_path, [(32, 32)] * 4 + [(64, 96)])
    write_table(manifest, [row | {"split": "train" if i < 4 else "val"} for i, row in enumerate(table)])
    with pytest.raises(InputError, match="--task segment"):
        train(manifest, tmp_path / "run", task="classify", **TINY)
    options = {"model": "unet", "model_args": {"width": 4}, "img_size": 32, "epochs": 4, "accelerator": "cpu"}
    train(manifest, tmp_path / "run", lr=0.02, **options)
    reported = float(read_table(tmp_path / "run/metrics.csv")[-1]["val_dice"])
    assert reported == pytest.approx(evaluate(tmp_path / "run", manifest, overlap=0)["dice"], abs=1e-4)


def test_an_interrupted_run_says_how_to_go_on(trained, tmp_path, caplog):
    class Interrupt:
        def on_train_epoch_end(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(trained[1], tmp_path / "run", callbacks=[Interrupt()], **TINY)
    assert "--resume" in caplog.text
