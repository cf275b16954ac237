"""A model gets what it was trained on, or the command says why it cannot."""

import anndata
import numpy as np
import pycytominer
import pytest
import rasterio
import tifffile
import torch

import chvit
from chvit.analysis import probe
from chvit.errors import InputError
from chvit.inference import embed, evaluate, predict
from chvit.training import train
from tests.data.plates import TINY, read_table, write_table
from tests.inference.screens import bare, read
from tests.inference.test_scenes import write

IMAGES = np.random.default_rng(0).normal(1000, 50, (32, 2, 16, 16))
IMAGES[1::2, 1] += 400
FIELD = np.kron(np.random.default_rng(1).integers(100, 2000, (12, 12)), np.ones((4, 4))).astype(np.uint16)
POINTS = [{"x": x, "y": y, "label": "ab"[x < 24]} for x in range(12, 40, 4) for y in range(12, 40, 8)]
close = np.testing.assert_allclose


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def plate(name, gains=(1, 1), dtype=np.uint16, names=("DNA", "ER"), order=slice(None)):
    """The rows of a plate whose odd images are brighter in their second channel."""
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": list(names[order])}} if names else {})
    for i, image in enumerate(IMAGES * np.array(gains)[:, None, None]):
        tifffile.imwrite(f"{name}{i}.tif", image[order].astype(dtype), ome=True, metadata=metadata)
    return [{"path": f"{name}{i}.tif", "plate": name, "label": "ab"[i % 2]} for i in range(len(IMAGES))]


def trained(rows, out="run", **options):
    return train(write_table(f"{out}.csv", rows), out, **TINY | {"epochs": 1} | options)


def features(rows, model="run", **options):
    embed(model, write_table("new.csv", rows), "out.parquet", **options)
    return read("out.parquet")[1]


def test_another_range_is_refused_and_ordinary_plates_pass():
    trained(usual := plate("usual"))
    for gains in (2.5, 2), (0.4, 0.5), (1, 0.01):
        features(plate("ordinary", gains))
    for rows in plate("deep", (16, 16)), plate("one", (1, 16)), plate("byte", (1 / 16, 1 / 16), np.uint8):
        with pytest.raises(InputError, match=rf"plate {rows[0]['plate']} .*times as bright.*--normalize-by"):
            features(usual * 20 + rows)
        assert len(features(rows, check_input=False)) == len(rows)
    close(*np.split(features(usual + plate("deep", (16, 16)), normalize_by="plate"), 2), atol=0.02)


def test_what_training_saw_passes_however_dim_it_is():
    trained(plate("bright") * 2 + (dim := plate("dim", (0.05, 0.05))), split_by_row=True)
    assert len(features(dim)) == len(dim)


def test_training_by_plate_normalises_as_inference_does():
    rows = plate("a") + plate("b", (1 / 16, 1 / 16), np.float32)
    with pytest.raises(InputError, match=r"16 times as bright.*row 1,.*row 33.*--normalize-by"):
        trained(rows)
    trained(rows, normalize_by="plate", epochs=3)
    reported = read_table("run/metrics.csv")[-1]
    assert float(reported["val_accuracy"]) == evaluate("run", "run.csv")["accuracy"] == 1
    predict("run", write_table("new.csv", plate("d", (8, 8))), "out.csv")
    assert [row["Metadata_Prediction"] for row in read_table("out.csv")] == ["a", "b"] * 16
    close(features(rows[:32:2]), features(rows)[:32:2], atol=1e-5)  # one class of a plate that it knows
    close(features(plate("a", (16, 16))), features(plate("a")), atol=0.05)  # another plate of that name
    assert train("run.csv", "tuned", init="run", epochs=1).reading.normalize_by == "plate"


@pytest.mark.parametrize(
    ("training", "later"),
    [({}, {"normalize": "image"}), ({"normalize": "image"}, {"normalize": "dataset"}), ({}, {"clip": 1})],
)
def test_another_normalisation_is_refused(training, later):
    trained(rows := plate("a"), **training)
    with pytest.raises(InputError, match=f"--{next(iter(later))}"):
        features(rows, **later)


def test_names_that_were_replaced_in_training_are_known_in_any_order():
    trained(rows := plate("a", names=("C1", "C2")), channel_names=["DNA", "ER"])
    wanted = features(rows)
    close(features(plate("swapped", names=("C1", "C2"), order=slice(None, None, -1))), wanted, atol=1e-5)
    close(features(plate("unnamed", names=None)), wanted, atol=1e-5)
    with pytest.raises(InputError, match=r"unknown channel 'Tubulin'.*DNA or ER.*--rename Tubulin=THAT_NAME"):
        features(plate("other", names=("Tubulin", "Hoechst")))


def test_unnamed_planes_are_not_guessed():
    trained(rows := plate("a"))
    with pytest.raises(InputError, match="--channel-names DNA,ER"):
        features(unnamed := plate("unnamed", names=None))
    close(features(unnamed, channel_names="DNA,ER"), features(rows))


def test_a_flat_field_must_be_in_both_or_in_neither():
    tifffile.imwrite("field.tif", FIELD)
    np.save("flat.npy", np.full(FIELD.shape, 1.5, np.float32))
    trained(rows := [point | {"FileName_DNA": "field.tif"} for point in POINTS], crop_size=8, split_by_row=True)
    with pytest.raises(InputError, match="has a flat field for DNA"):
        features([row | {"FileName_IllumDNA": "flat.npy"} for row in rows])


def test_a_model_of_crops_gets_crops():
    tifffile.imwrite("field.tif", FIELD)
    tifffile.imwrite("crop.tif", FIELD[4:20, 4:20])
    trained(rows := [point | {"path": "field.tif"} for point in POINTS], crop_size=16, img_size=8, split_by_row=True)
    with pytest.raises(InputError, match=r"crops of 16 px.*--fit tiles"):
        features([{"path": "field.tif"}])
    features([{"path": "field.tif"}], fit="tiles")
    close(features([{"path": "crop.tif"}]), features(rows[:1]), atol=1e-5)
    assert train("run.csv", "tuned", init="run", epochs=1).framing == chvit.load("run").framing


def test_a_crop_covers_the_same_part_of_a_cell_at_another_magnification():
    for name, zoom in ("20x", 1), ("40x", 2):
        pixels = np.kron(FIELD, np.ones((zoom, zoom), np.uint16))
        tifffile.imwrite(f"{name}.ome.tif", pixels, metadata={"axes": "YX", "PhysicalSizeX": 0.6 / zoom})
    trained(rows := [point | {"path": "20x.ome.tif"} for point in POINTS], crop_size=8, split_by_row=True)
    larger = [{"path": "40x.ome.tif", "x": 2 * row["x"], "y": 2 * row["y"]} for row in rows]
    close(features(larger), features(larger, crop_size=16))
    assert np.abs(features(larger) - features(larger, check_input=False)).max() > 0.01
    with pytest.raises(InputError, match=r"0\.3 µm wide.*0\.6 µm"):
        features([{"path": "40x.ome.tif"}], fit="tiles")
    larger = [row | own for row, own in zip(rows, larger, strict=True)]
    tuned = train(write_table("40x.csv", larger), "tuned", init="run", epochs=1, split_by_row=True)
    assert tuned.framing.crop_size == 16
    with pytest.raises(InputError, match="2 times as wide"):
        trained(rows + larger, "mixed", split_by_row=True)


def test_a_field_that_is_resized_must_cover_the_same_ground():
    def field(name, pixels, size):
        tifffile.imwrite(f"{name}.ome.tif", pixels.astype(np.uint16), metadata={"axes": "YX", "PhysicalSizeX": size})
        return {"path": f"{name}.ome.tif"}

    trained([field(i, image, 0.6) | {"label": i % 2} for i, image in enumerate(IMAGES[:, 1])])
    features([field("finer", np.kron(IMAGES[0, 1], np.ones((3, 3))), 0.2)])
    with pytest.raises(InputError, match="--fit tiles --crop-size 16"):
        features(wide := [field("wide", np.tile(IMAGES[0, 1], (3, 3)), 0.6)])
    close(features(wide, fit="tiles", crop_size=16), features([{"path": "0.ome.tif"}]), atol=1e-5)


def test_a_scene_is_resampled_to_the_pixel_size_of_training():
    noise = np.tile([[3, -3], [-1, 1]], FIELD.shape)  # which a mean removes, and the nearest pixel keeps
    write("10.tif", FIELD)
    write("5.tif", (np.kron(FIELD, np.ones((2, 2), int)) + 20 * noise).astype(np.uint16), 5)
    write("classes.tif", (FIELD > 1000).astype(np.uint8))
    trained(rows := [point | {"path": "10.tif"} for point in POINTS], crop_size=8, split_by_row=True)
    close(
        features([{"path": "5.tif", "x": 2 * row["x"], "y": 2 * row["y"]} for row in rows]), features(rows), atol=1e-5
    )
    trained([{"path": "10.tif", "mask": "classes.tif"}], "segmenter", img_size=8, region=16, batch_size=None)
    for model in "run", "segmenter":
        maps = []
        for scene in "10.tif", "5.tif":
            predict(model, scene, "map.tif")
            with rasterio.open("map.tif") as file:
                maps.append((file.transform, file.read().tolist()))
        assert maps[0] == maps[1]


def test_every_pixel_of_a_field_counts():
    wide = np.pad(IMAGES[:, 0], ((0, 0), (0, 0), (8, 8)), mode="reflect").astype(np.uint16)
    wide[1::2, :, :4] += 500
    for i, image in enumerate(wide):
        tifffile.imwrite(f"{i}.tif", image)
    trained([{"path": f"{i}.tif", "label": i % 2} for i in range(len(wide))], epochs=12)
    assert evaluate("run", "run.csv", split="all")["accuracy"] == 1
    tifffile.imwrite("strip.tif", np.tile(wide[0], 20))
    with pytest.raises(InputError, match="mostly padding"):
        features([{"path": "strip.tif"}])


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (np.arange(32) / 7, "--task regress"),
        (["DMSO", "dmso"] * 16, "letter case"),
        (["DMSO.", "\uff24MSO"] * 16, "or the like"),
        (["a|b", "a"] * 16, "multilabel"),
    ],
)
def test_odd_labels_need_a_task(labels, cause):
    rows = [row | {"label": label} for row, label in zip(plate("a"), labels, strict=True)]
    with pytest.raises(InputError, match=cause):
        trained(rows)
    assert len(trained(rows, task="classify").class_names) == len(set(labels))


def test_an_option_without_effect_is_refused_unless_a_run_s_own_config_has_it():
    rows = plate("a")
    trained(rows, group="label,path")
    split = write_table("split.csv", [row | {"split": "train"} for row in rows])
    with pytest.raises(InputError, match="--group has no effect"):
        train(split, "other", **TINY, group="plate")
    train(split, "again", config="run/config.yaml")
    with pytest.raises(InputError, match="--val-fraction has no effect"):
        train(split, "other", config="run/config.yaml", val_fraction=0.5)
    with pytest.raises(InputError, match="--split all"):
        evaluate("again", split)


def ordinary_vit():
    model = bare(["red", "green", "blue"], img_size=64)
    torch.nn.init.zeros_(model.patch_embed.channel_embed)
    return chvit.with_channels(model, ["DNA", "ER"])


def test_an_ordinary_vit_tells_stains_apart_at_the_images_own_size():
    rows = plate("a")
    close(features(rows, ordinary_vit()), features(rows, ordinary_vit(), readout="isolated", img_size=16))


@pytest.mark.parametrize("readout", ["mean", "channels", None])
def test_a_probe_keeps_its_readout(readout):
    model, manifest = bare() if readout else ordinary_vit(), write_table("m.csv", plate("a"))
    scores = probe(model, manifest, "probe", readout=readout, epochs=20)["val"]
    assert evaluate("probe", manifest)["accuracy"] == scores["linear"] > scores["majority"]
    probed = chvit.load("probe")
    assert probed.readout == (readout or "isolated")
    x = probed.normalize(torch.from_numpy(IMAGES.astype(np.uint16).astype(np.float32))).detach()
    for channels, planes in (["DNA", "ER"], x), (["ER"], x[:, 1:]):
        predict("probe", manifest, "out.parquet", channels=channels)
        close(read("out.parquet")[1], probed(planes, channels=channels).softmax(1).detach(), atol=1e-4)
    close(chvit.with_channels(probed, ["ER", "DNA"])(x.flip(1)).detach(), probed(x).detach(), atol=1e-4)


def test_pycytominer_reads_the_rows_of_an_h5ad():
    manifest = write_table("m.csv", plate("a"))
    for out in "a.parquet", "a.h5ad":
        embed(bare(), manifest, out)
    profiles = [pycytominer.normalize(out).filter(like="Embedding").to_numpy() for out in ("a.parquet", "a.h5ad")]
    close(*profiles, atol=1e-4)
    assert anndata.read_h5ad("a.h5ad").obs_names.is_unique
