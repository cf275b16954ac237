"""Slips that would give a wrong result in silence, or cost a user a file."""

import shutil

import numpy as np
import pytest
import tifffile
import yaml

import chvit
from chvit.analysis import probe
from chvit.errors import InputError
from chvit.inference import embed, evaluate, measure, predict
from chvit.training import train
from chvit.training.config import TrainConfig
from tests.data.plates import TINY, make_blobs, make_plate, plate_pixels, read_table, write_table
from tests.inference.screens import bare, make_screen, read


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


def test_a_copy_of_a_model_and_its_probe_pass_on_what_its_run_does(trained, tmp_path):
    _, manifest, run = trained
    probe(run, manifest, tmp_path / "probe", epochs=1, accelerator="cpu")
    sources = {"a": shutil.copy(run / "model.safetensors", tmp_path / "copy.safetensors"), "b": tmp_path / "probe"}
    for name, source in sources.items():
        model = train(manifest, tmp_path / name, init=str(source), epochs=1, accelerator="cpu")
        assert (model.reading.clip, model.statistics.per_image) == (1, True)
    plain = train(manifest, tmp_path / "c", init=str(sources["a"]), normalize="dataset", clip=0, epochs=1).statistics
    assert plain.low is None and not plain.per_image


def test_a_runs_config_is_repeated_without_taking_more_from_its_init(trained, tmp_path):
    _, manifest, run = trained
    first = train(manifest, tmp_path / "a", init=str(run), clip=0, epochs=1, accelerator="cpu")
    config = tmp_path / "a/config.yaml"
    config.write_text(config.read_text().replace("\nclip: 0.0", "\nclip: null"))  # as format 2 wrote it from a copy
    assert yaml.safe_load(config.read_text())["clip"] is None
    assert train(manifest, tmp_path / "b", config=config).statistics == first.statistics


def test_eval_refuses_where_it_cannot_tell_the_training_rows(trained, tmp_path):
    table, manifest, run = trained
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("splits.npz"))  # as format 2 has it
    assert evaluate(run, manifest, tmp_path)["images"] < len(table)
    with pytest.raises(InputError, match="pass --split all if none"):
        evaluate(run, other := write_table(manifest.with_name("sorted.csv"), table[::-1]), tmp_path)
    assert evaluate(run, other, tmp_path, split="all")["images"] == len(table)


@pytest.mark.parametrize("command", ["probe", "train"])
def test_a_new_split_is_refused_where_it_could_hold_out_training_rows(trained, tmp_path, command):
    table, manifest, run = trained
    run = shutil.copytree(run, tmp_path / "run", ignore=shutil.ignore_patterns("splits.npz"))

    def start(model, rows, name):
        path, options = write_table(manifest.with_name(f"{name}.csv"), rows), {"epochs": 1, "accelerator": "cpu"}
        if command == "probe":
            probe(model, path, tmp_path / name, **options)
        else:
            train(path, tmp_path / name, init=str(model), **options)
        return [row["split"] for row in read_table(tmp_path / name / "splits.csv")]

    with pytest.raises(InputError, match="name a copy of its model"):
        start(run, table[::-1], "sorted")
    assert "val" in start(shutil.copy(run / "model.safetensors", tmp_path), table[::-1], "copied")
    assert "val" in start(run, [row | {"label": f"other {row['label']}"} for row in table], "relabelled")


@pytest.mark.parametrize("option", [{"stack": "max"}, {"channel_axis": "first"}])
def test_an_option_for_axes_that_no_file_has_is_refused(trained, tmp_path, option):
    _, manifest, run = trained
    with pytest.raises(InputError, match=r"has no effect, since no file of .* has such an axis"):
        train(manifest, tmp_path / "run", **TINY, **option)
    with pytest.raises(InputError, match="has no effect"):
        embed(run, manifest, tmp_path / "e.csv", **option)
    with pytest.raises(InputError, match="has no effect"):
        measure(manifest, tmp_path / "s.json", **option)


def test_one_stack_among_plain_files_is_enough_and_the_model_then_takes_plain_ones(tmp_path):
    table, manifest = make_plate(tmp_path, rows=70)
    stack = np.stack([plate_pixels(67)[0]] * 2)
    tifffile.imwrite(tmp_path / table[67]["FileName_DNA"], stack, imagej=True, metadata={"axes": "ZYX"})
    train(manifest, tmp_path / "run", stack="max", **TINY | {"epochs": 1})
    assert embed(tmp_path / "run", manifest, tmp_path / "a.csv", stack="max", shard="0/7") == 10
    assert embed(tmp_path / "run", write_table(tmp_path / "plain.csv", table[:8]), tmp_path / "b.csv") == 8


def test_a_stack_of_labels_is_a_use_for_the_option(tmp_path):
    _, manifest = make_screen(tmp_path, 1)
    labels = np.stack([tifffile.imread(tmp_path / "objects.tif")] * 2)
    tifffile.imwrite(tmp_path / "objects.tif", labels, imagej=True, metadata={"axes": "ZYX"})
    assert embed(bare(), manifest, tmp_path / "e.csv", stack="max") == 3


def test_a_channel_axis_or_a_new_name_must_fit_some_file(tmp_path):
    for name, stains in ("a", ["DNA", "ER"]), ("b", ["Hoechst", "ER"]):
        metadata = {"axes": "CYX", "Channel": {"Name": stains}}
        tifffile.imwrite(tmp_path / f"{name}.ome.tif", plate_pixels(0)[:2], metadata=metadata)
    manifest = write_table(tmp_path / "m.csv", [{"path": "a.ome.tif"}, {"path": "b.ome.tif"}])
    assert embed(bare(), manifest, tmp_path / "e.csv", rename="hoechst=DNA", channel_axis="first") == 2
    with pytest.raises(InputError, match="--channel-axis has no effect"):
        embed(bare(), manifest, tmp_path / "e.csv", rename="hoechst=DNA", channel_axis="last")
    with pytest.raises(InputError, match=r"--rename names the unknown channel 'DAPI'.* has DNA, ER, Hoechst"):
        embed(bare(), manifest, tmp_path / "e.csv", rename="hoechst=DNA,DAPI=DNA")


def test_channels_sets_the_order_for_weights_that_name_none(trained, tmp_path):
    table, manifest, _ = trained
    model = chvit.channelvit_tiny(img_size=16, patch_size=8, **TINY["model_args"])
    turned = write_table(manifest.with_name("turned.csv"), [dict(reversed(row.items())) for row in table])
    embed(model, manifest, tmp_path / "a.parquet")
    embed(model, turned, tmp_path / "b.parquet", channels="DNA,ER,Mito")
    np.testing.assert_array_equal(read(tmp_path / "a.parquet")[1], read(tmp_path / "b.parquet")[1])


def test_a_model_that_cannot_be_compiled_is_refused_the_flag(trained, tmp_path):
    model = chvit.multivit_tiny(img_size=16, patch_size=8, **TINY["model_args"])
    with pytest.raises(InputError, match="--compile has no effect, since a MultiViT"):
        embed(model, trained[1], tmp_path / "e.csv", compile=True)


def test_a_region_that_cannot_be_held_out_is_refused(tmp_path):
    with pytest.raises(InputError, match="lower --region"):
        train(make_blobs(tmp_path, [(32, 32)])[1], tmp_path / "run", region=32, img_size=16, **TINY)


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
