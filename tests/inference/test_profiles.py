"""From fields to features: cells, tiles, readouts, statistics and AnnData, against the model called by hand."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import tifffile
import torch

import chvit
from chvit.data.images.objects import Cell, number_at
from chvit.data.tables import readers
from chvit.errors import InputError
from chvit.inference import embed, measure
from chvit.training import train
from tests.data.plates import TINY, write_table
from tests.inference.screens import CENTRES, STAINS, bare, make_screen, pixels, read, without

MEAN, STD = 500.0, 200.0


@pytest.fixture
def screen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_screen(tmp_path)


def model(**keywords):
    return bare(pixel_mean=[MEAN] * 2, pixel_std=[STD] * 2, **keywords)


def embedded(module, manifest, **options):
    embed(module, manifest, "out.parquet", accelerator="cpu", **options)
    return read("out.parquet")


def crops(image):
    return torch.stack([image[:, y - 8 : y + 8, x - 8 : x + 8] for _, (x, y) in sorted(CENTRES.items())])


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach() if torch.is_tensor(expected) else expected, atol=2e-5)


def test_a_label_image_gives_a_row_per_cell_in_rising_order(screen, tmp_path):
    texts, found = embedded(model(), screen[1])
    assert texts["Metadata_ObjectNumber"].tolist() == [3, 7, 40] * 4
    assert texts[["Metadata_x", "Metadata_y"]].to_numpy()[:3].tolist() == [[9, 30], [20, 11], [33, 24]]
    assert texts["Metadata_plate"].tolist() == (["00"] * 3 + ["01"] * 3) * 2
    assert_close(found, model()(torch.cat([crops(pixels(tmp_path, field)) for field in range(4)])))


@pytest.mark.parametrize("start", ["", "Nuclei_", "cells_"])
def test_cellprofilers_locations_are_centres(screen, tmp_path, start):
    row = without(screen[0], "objects")[0]
    cells = [{f"{start}Location_Center_X": x + 0.3, f"{start}Location_Center_Y": y - 0.3} for x, y in CENTRES.values()]
    found = embedded(model(), write_table("cells.csv", [row | cell for cell in cells]))[1]
    assert_close(found[[1, 0, 2]], model()(crops(pixels(tmp_path, 0))))


def test_the_locations_of_several_unknown_objects_are_ambiguous(screen):
    places = {f"{name}_Location_Center_{axis}": 20 for name in ("Spots", "Worms") for axis in "XY"}
    with pytest.raises(InputError, match=r"several objects.*--x-column"):
        embedded(model(), write_table("cells.csv", [without(screen[0], "objects")[0] | places]))


@pytest.mark.parametrize("with_centres", [False, True])
def test_blanking_leaves_only_the_cell_itself(screen, tmp_path, with_centres):
    rows = [screen[0][0] | {"x": x, "y": y} for _, (x, y) in sorted(CENTRES.items())] if with_centres else screen[0][:1]
    labels = crops(torch.from_numpy(tifffile.imread("objects.tif").astype(int))[None])
    alone = crops(pixels(tmp_path, 0)) * (labels == torch.tensor(sorted(CENTRES))[:, None, None, None])
    assert_close(embedded(model(), write_table("one.csv", rows), blank_outside=True)[1], model()(alone))


def test_a_run_remembers_that_it_blanked(screen):
    write_table("fields.csv", [row | {"label": row["plate"]} for row in screen[0]])
    trained = train("fields.csv", "run", blank_outside=True, img_size=16, **TINY | {"epochs": 1})
    remembered = embedded("run", "fields.csv")[1]
    assert_close(embedded(trained, "fields.csv", blank_outside=True)[1], remembered)
    assert np.abs(embedded(trained, "fields.csv", blank_outside=False)[1] - remembered).max() > 0.01


def test_a_label_image_of_another_size_is_refused(screen):
    tifffile.imwrite("objects.tif", np.ones((20, 24), np.uint8))
    with pytest.raises(InputError, match=r"row 1.*objects\.tif"):
        embedded(model(), screen[1])


@pytest.mark.parametrize("batch_size", [1, 4, 64])
def test_a_field_is_the_mean_of_its_tiles(tmp_path, monkeypatch, batch_size):
    monkeypatch.chdir(tmp_path)
    rows, _ = make_screen(tmp_path, 2, (48, 48))
    found = embedded(model(), write_table("t.csv", without(rows, "objects")), fit="tiles", batch_size=batch_size)[1]
    tiles = [pixels(tmp_path, field).unfold(1, 16, 16).unfold(2, 16, 16).flatten(1, 2) for field in range(2)]
    assert_close(found, torch.stack([model()(own.transpose(0, 1)).mean(0) for own in tiles]))


@pytest.mark.parametrize("attention", ["full", "axial"])
def test_each_readout_is_what_its_name_says(screen, tmp_path, attention):
    module, x = model(attention=attention), crops(pixels(tmp_path, 0))
    tokens = module.get_intermediate_layers(x, n=1)[0][:, 1:].unflatten(1, (2, 4))
    alone = [module(x[:, [c]], channels=[c]) for c in range(2)]
    expected = {"mean": tokens.mean((1, 2)), "channels": tokens.mean(2).flatten(1), "isolated": torch.cat(alone, 1)}
    for readout, features in expected.items():
        assert_close(embedded(module, screen[1], readout=readout)[1][:3], features)


@pytest.mark.parametrize("readout", ["channels", "isolated"])
def test_a_channel_that_a_row_lacks_gets_nan(screen, readout):
    screen[0][1]["FileName_DNA"] = ""
    found = embedded(model(), write_table("gap.csv", screen[0]), readout=readout)[1]
    lacking = np.zeros((12, 16), bool)
    lacking[3:6, :8] = True
    assert np.array_equal(np.isnan(found), lacking)
    assert embedded(model(), "gap.csv", readout=readout, channels=["ER"])[1].shape == (12, 8)


def test_anndata_holds_what_parquet_does(screen):
    texts, found = embedded(model(), screen[1], readout="isolated")
    for _ in range(2):  # The second replaces the first.
        embed(model(), screen[1], "out.h5ad", readout="isolated", accelerator="cpu")
    data = anndata.read_h5ad("out.h5ad")
    assert np.array_equal(data.X, found) and data.var_names[8] == "Cells_ER_Embedding_0000"
    assert data.obs.astype(str).to_numpy().tolist() == texts.astype(str).to_numpy().tolist()
    assert list(data.obs) == list(texts)


def test_measured_statistics_make_two_manifests_alike(screen, tmp_path, caplog):
    whole = embedded(bare(), screen[1])[1]
    assert "chvit measure" in caplog.text
    part = write_table("part.csv", screen[0][:1])
    assert np.abs(embedded(bare(), part)[1] - whole[:3]).max() > 0.01
    measured = measure(screen[1], "pixels.json", crop_size=16)[""]
    values = torch.cat([crops(pixels(tmp_path, field)) for field in range(4)])
    assert [measured[stain]["mean"] for stain in STAINS] == pytest.approx(values.mean((0, 2, 3)).tolist())
    assert [measured[stain]["std"] for stain in STAINS] == pytest.approx(values.std((0, 2, 3)).tolist(), rel=1e-3)
    assert_close(embedded(bare(), part, statistics="pixels.json")[1], whole[:3])


def test_statistics_per_plate_take_a_plates_gain_out(screen):
    for stain in STAINS:
        tifffile.imwrite(f"1_{stain}.tif", 3 * tifffile.imread(f"0_{stain}.tif"))
    manifest = write_table("two.csv", screen[0][:2])
    found = embedded(bare(), manifest, normalize_by="plate")[1]
    assert_close(found[3:], found[:3])
    measure(manifest, "plates.json", crop_size=16, normalize_by="plate")
    assert_close(embedded(bare(), manifest, statistics="plates.json")[1], found)
    assert_close(embedded(bare(), manifest, normalize_by="plate", shard="1/2")[1], found[3:])
    per_image = embedded(bare(), manifest, normalize="image")[1]
    assert_close(per_image[3:], per_image[:3])
    with pytest.raises(InputError, match="has no plate '07'"):
        embedded(bare(), write_table("new.csv", [screen[0][0] | {"plate": "07"}]), statistics="plates.json")


def test_clipping_tames_a_hot_pixel(screen):
    found = []
    for value in 5000, 60000:
        image = tifffile.imread("0_DNA.tif")
        image[30, 9] = value
        tifffile.imwrite("0_DNA.tif", image)
        found.append([embedded(bare(), screen[1], clip=clip)[1] for clip in (1, None)])
    assert_close(found[0][0], found[1][0])
    assert np.abs(found[0][1] - found[1][1]).max() > 0.01


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"groups": {"": {"DNA": {"mean": 1, "std": 1}}}}, "nothing for the channel ER"),
        ({"groups": {"": {"DNA": {"mean": 1, "std": 0}}}}, "is damaged"),
        ({"chvit_statistics": 2}, "upgrade"),
    ],
)
def test_bad_statistics_are_refused(screen, tmp_path, content, message):
    (tmp_path / "s.json").write_text(json.dumps({"chvit_statistics": 1, "by": None} | content))
    with pytest.raises(InputError, match=message):
        embedded(bare(), screen[1], statistics="s.json")


def test_measure_replaces_only_its_own_file(screen):
    with pytest.raises(InputError, match="was not written by `chvit measure`"):
        measure(screen[1], screen[1], crop_size=16)


def test_a_renamed_channel_is_the_models(screen):
    expected = embedded(model(), screen[1])[1]
    rows = [{name.replace("DNA", "Hoechst"): cell for name, cell in row.items()} for row in screen[0]]
    assert_close(embedded(model(), write_table("h.csv", rows), rename={"hoechst": "DNA"})[1], expected)
    with pytest.raises(InputError, match="DAPI"):
        embedded(model(), "h.csv", rename={"DAPI": "DNA"})


def test_cells_that_were_numbered_anew_are_found_by_their_centres(screen):
    rows = [screen[0][0] | {"x": x, "y": y} for x, y in CENTRES.values()]
    expected = embedded(model(), write_table("a.csv", rows), blank_outside=True)[1]
    renumbered = [row | {"ObjectNumber": number} for row, number in zip(rows, (3, 2, 7), strict=True)]
    assert_close(embedded(model(), write_table("b.csv", renumbered), blank_outside=True)[1], expected)
    with pytest.raises(InputError, match="no cell at x=2, y=2"):
        embedded(model(), write_table("c.csv", [renumbered[0] | {"x": 2, "y": 2}]), blank_outside=True)


@pytest.mark.parametrize("inside", [0, 9])
def test_a_ring_is_found_by_its_number(inside):
    labels = np.zeros((20, 20), int)
    labels[3:16, 3:16], labels[5:14, 5:14], labels[9:14, 9:14] = 4, 0, inside
    assert number_at(labels, (9, 9), Cell("file", None, 4)) == 4
    assert not inside or number_at(labels, (11, 11), Cell("file", None, 4)) == inside


def test_a_label_image_that_gives_no_row_is_mentioned(screen, caplog):
    tifffile.imwrite("odd.tif", np.zeros((40, 48), np.uint8))
    screen[0][1]["objects"] = "odd.tif"
    embedded(model(), write_table("odd.csv", screen[0]))
    assert caplog.text.count("has no cell") == 1


@pytest.mark.parametrize("name", ["wells.csv", "wells.parquet", "more.csv", "more.parquet"])
def test_a_table_that_was_made_of_a_result_is_not_replaced(screen, name):
    embedded(model(), screen[1])
    table = pd.read_parquet("out.parquet")
    wells = table.filter(regex="plate|Embedding").groupby("Metadata_plate", as_index=False).mean()
    table = wells if name.startswith("wells") else table.assign(cluster=1)
    getattr(table, f"to_{name.split('.')[1]}")(name, index=False)
    with pytest.raises(InputError, match="was not written by `chvit embed`"):
        embed(model(), screen[1], name)


def test_shards_of_anndata_join_into_the_whole(screen):
    for name, shard in ("whole", None), ("a", "0/2"), ("b", "1/2"):
        embed(model(), screen[1], f"{name}.h5ad", shard=shard)
    whole, *parts = (anndata.read_h5ad(f"{name}.h5ad") for name in ("whole", "a", "b"))
    assert anndata.concat(parts).obs_names.tolist() == whole.obs_names.tolist() and whole.obs_names.is_unique


def test_the_advice_to_rename_names_the_channel_that_is_absent(screen):
    rows = [{name.replace("_ER", "_ConA"): cell for name, cell in row.items()} for row in screen[0]]
    with pytest.raises(InputError, match="If it is ER under another name, pass --rename ConA="):
        embedded(model(), write_table("c.csv", rows))


@pytest.mark.parametrize("factory", [chvit.channelvit_tiny, chvit.vit_tiny, chvit.multivit_tiny])
@pytest.mark.parametrize("names", [["DNA", "ER", "Mito"], ["DNA", "Mito"]], ids="+".join)
def test_a_model_with_its_own_statistics_gets_no_data_as_the_mean(tmp_path, factory, names):
    channels, mean = ["DNA", "ER", "Mito"], [1000.0, 300.0, 50.0]
    model = factory(8, 3, img_size=16, depth=1, channel_names=channels, pixel_mean=mean, pixel_std=[50.0, 20.0, 5.0])
    filled = torch.tensor(mean)[:, None, None] * (1 + 0.1 * torch.randn(3, 16, 16))
    filled[:, :, 12:] = torch.tensor(mean)[:, None, None]
    np.save(tmp_path / "a.npy", filled.index_fill(2, torch.arange(12, 16), torch.nan).numpy())
    manifest = write_table(tmp_path / "m.csv", [{"path": "a.npy", "channels": "|".join(channels)}])
    embed(model, manifest, tmp_path / "e.parquet", channels=names, nodata=float("nan"), accelerator="cpu")
    expected = model.eval()(filled[None, [channels.index(name) for name in names]], channels=names)
    np.testing.assert_allclose(read(tmp_path / "e.parquet")[1], expected.detach(), atol=1e-4)


def test_the_table_is_read_as_often_for_many_plates_as_for_two(screen, monkeypatch):
    passes, rows = [], readers._TextTable.rows
    monkeypatch.setattr("chvit.inference.normalising._BYTES_HELD", 100)  # The sample goes to disk.
    monkeypatch.setattr(readers._TextTable, "rows", lambda table: passes.append(table) or rows(table))

    def passes_for(plates):
        manifest = write_table("plates.csv", [screen[0][i % 4] | {"plate": i % plates} for i in range(12)])
        passes.clear()
        assert len(measure(manifest, "plates.json", crop_size=16, normalize_by="plate")) == plates
        embedded(bare(), manifest, normalize_by="plate")
        return len(passes)

    assert passes_for(12) == passes_for(2) > 0
