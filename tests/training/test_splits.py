"""By default, the rows that validate share nothing with those that a model has trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from chvit.analysis import explain, probe
from chvit.data.tables.manifest import Manifest
from chvit.data.targets import LabelledRows
from chvit.errors import InputError
from chvit.inference import evaluate
from chvit.training import train
from tests.data.plates import TINY, make_blobs, make_plate, read_table, write_table

SIDE = 8
QUICK = {"model_args": {"embed_dim": 16, "depth": 1, "num_heads": 1}, "epochs": 1, "accelerator": "cpu"}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def image(name, size=32):
    np.save(name, np.random.default_rng(list(name.encode())).normal(size=(size, size)).astype(np.float32))
    return f"{name}.npy"


def cells(fields, **columns):
    """Four in each field, with the field's label."""
    return [
        {"path": image(f"f{field}"), "x": x, "y": y, "label": "ab"[field // 2 % 2]}
        | {name: of(field) for name, of in columns.items()}
        for field in fields
        for x in (8, 24)
        for y in (8, 24)
    ]


def splits(run):
    return np.array([row["split"] for row in read_table(f"{run}/splits.csv")])


def trained(rows, run="run", **options):
    train(write_table(f"{run}.csv", rows), run, **{"crop_size": SIDE} | QUICK | options)
    return splits(run)


def on_both_sides(rows, split, *columns):
    keys = [{tuple(rows[i][name] for name in columns) for i in np.flatnonzero(split == s)} for s in ("train", "val")]
    assert all(keys)
    return keys[0] & keys[1]


def test_the_cells_of_a_field_stay_together_unless_rows_are_asked_for(caplog):
    caplog.set_level("INFO", "chvit")
    rows = cells(range(20))
    assert not on_both_sides(rows, trained(rows), "path") and "whole groups by field" in caplog.text
    assert on_both_sides(rows, trained(rows, "by_row", split_by_row=True), "path")


def test_so_do_the_fields_of_a_well_on_its_plate():
    rows = cells(range(40), Metadata_Well=lambda field: f"A{field // 2 % 2}", Plate=lambda field: field // 4)
    assert not on_both_sides(rows, split := trained(rows), "Plate", "Metadata_Well") and (split == "val").sum() == 32


def test_so_do_images_that_share_a_mask():
    rows = [{"path": image(f"date{date}_{tile}", 16), "mask": f"m{tile}.npy"} for tile in range(5) for date in range(4)]
    for tile in range(5):
        np.save(f"m{tile}", np.tri(16, k=tile, dtype=np.uint8))
    assert not on_both_sides(rows, trained(rows, crop_size=None), "mask")


def test_wells_that_masks_link_in_a_chain_are_one_group():
    links = [("A1", "a"), ("A2", "b"), ("B1", "c"), ("A3", "b"), ("A3", "a"), ("B2", "d")]
    rows = [{"path": image(f"f{i}"), "well": well, "mask": image(mask)} for i, (well, mask) in enumerate(links)]
    assert LabelledRows(Manifest(write_table("rows.csv", rows))).groups.tolist() == [0, 0, 1, 0, 0, 2]


def test_one_well_for_each_class_is_refused():
    with pytest.raises(InputError, match=r"whole groups by well.*--split-by-row"):
        trained(cells(range(8), well=lambda field: field // 2 % 2))


@pytest.mark.parametrize(("scenes", "size"), [(1, 128), (2, 128), (1, 60)])
def test_no_crop_of_a_point_overlaps_one_on_the_other_side(scenes, size):
    rng, files = np.random.default_rng(0), [image(f"scene{i}", size) for i in range(scenes)]
    (x, y), scene, label = rng.integers(size, size=(2, 300)), rng.integers(scenes, size=300), rng.integers(2, size=300)
    split = trained([{"path": files[scene[i]], "x": x[i], "y": y[i], "label": label[i]} for i in range(300)])
    near = (abs(x - x[:, None]) < SIDE) & (abs(y - y[:, None]) < SIDE) & (scene == scene[:, None])
    assert not near[split == "val"][:, split == "train"].any()
    assert (split == "train").sum() > 2 * (split == "val").sum() > 60


@pytest.mark.parametrize("by_row", [False, True])
def test_eval_knows_its_rows_after_the_table_is_edited_and_the_files_are_renamed(by_row):
    rows = cells(range(12))
    trained(rows, split_by_row=by_row)
    before = evaluate("run", "run.csv")
    for row in rows:
        row |= {"path": shutil.copy(row["path"], f"renamed_{row['path']}"), "note": "checked"}
    write_table("edited.csv", rows[::-1] + cells([12, 14], note=str))
    assert evaluate("run", "edited.csv") == before and before["split"] == "val"
    assert evaluate("run", "edited.csv", split="test")["images"] == 8
    assert evaluate("run", write_table("other.csv", cells([16, 18])))["split"] == "all"


@pytest.mark.parametrize("held", ["val", "test"])
def test_a_split_column_is_remembered_for_a_table_without_one(held):
    trained(cells(range(12), split=lambda field: "train" if field < 8 else held))
    scores = evaluate("run", write_table("plain.csv", cells(range(11, -1, -1))))
    assert (scores["split"], scores["images"]) == (held, 16)
    probe("run", "plain.csv", "probe", epochs=1)
    assert splits("probe").tolist() == [held] * 16 + ["train"] * 32


def test_a_probe_and_a_new_run_keep_the_split_and_so_does_its_resume():
    rows = cells(range(20))
    first = trained(rows, seed=5)
    more = rows + [row | {"x": 16} for row in rows[::4]] + cells(range(20, 40))
    tuned = trained(more, "tuned", init="run", model_args=None)
    probe("run", "tuned.csv", "probe", epochs=1)
    for split in tuned, splits("probe"):
        assert (split[:80] == first).all() and "val" in split[100:] and not on_both_sides(more, split, "path")
    assert (trained(rows, "afresh") != first).any()
    shutil.rmtree("run")
    Path("tuned/splits.csv").unlink()
    train("tuned.csv", "tuned", resume=True, epochs=2)
    assert (splits("tuned") == tuned).all()


def test_a_scene_keeps_its_regions_on_resume_and_under_init(tmp_path):
    _, manifest = make_blobs(tmp_path, [(96, 96)])
    train(manifest, "run", img_size=16, seed=5, **QUICK)
    first = splits("run")
    train(manifest, "run", resume=True, epochs=2)
    train(manifest, "tuned", init="run", epochs=1)
    train(manifest, "afresh", img_size=16, **QUICK)
    assert "val" in first and first.tolist() == splits("run").tolist() == splits("tuned").tolist()
    assert (splits("afresh") != first).any()


def test_a_model_that_has_learnt_every_label_cannot_be_scored():
    trained(cells(range(12)), val_fraction=0)
    with pytest.raises(InputError, match="trained on every row"):
        probe("run", "run.csv", "probe", epochs=1)


def test_a_coarser_group_is_not_validated_on_where_the_model_has_learnt_a_part():
    trained(cells(range(20), batch=lambda field: field // 10))
    with pytest.raises(InputError, match="trained on every row or group"):
        probe("run", "run.csv", "probe", epochs=1, group="batch")


def test_a_point_added_beside_a_held_out_one_is_not_trained_on():
    rows = [
        {"path": image("s", 128), "x": x, "y": y, "label": x % 3} for x in range(4, 128, 8) for y in range(4, 128, 8)
    ]
    first = trained(rows)
    split = trained(rows + [row | {"x": row["x"] + 1} for row in rows], "tuned", init="run", model_args=None)
    assert (split[:256] == first).all() and set(split[256:][first == "val"]) == {"unused"} and "train" in split[256:]


def test_rows_of_one_well_train_without_a_validation_score(tmp_path, caplog):
    table, manifest = make_plate(tmp_path)
    train(write_table(manifest, [row | {"Metadata_Well": "A01"} for row in table]), tmp_path / "run", **TINY)
    assert {row["split"] for row in read_table(tmp_path / "run/splits.csv")} == {"train"}
    assert "All rows share one well" in caplog.text


def test_the_default_crop_leaves_room_to_hold_out_regions_of_a_small_scene(tmp_path):
    rng = np.random.default_rng(0)
    tifffile.imwrite(tmp_path / "scene.tif", rng.integers(0, 999, (100, 100), np.uint16))
    rows = [{"path": "scene.tif", "x": x, "y": y, "label": x % 2} for x, y in rng.integers(0, 100, (200, 2))]
    model = train(write_table(tmp_path / "m.csv", rows), tmp_path / "run", epochs=1, model_args=TINY["model_args"])
    assert model.framing.img_size == 8
    assert {"train", "val"} <= {row["split"] for row in read_table(tmp_path / "run/splits.csv")}


def test_classes_of_one_row_each_all_train(tmp_path):
    table, manifest = make_plate(tmp_path)
    train(write_table(manifest, [row | {"label": f"c{i}"} for i, row in enumerate(table)]), tmp_path / "run", **TINY)
    assert {row["split"] for row in read_table(tmp_path / "run/splits.csv")} == {"train"}


def outline(field, count):
    labels = np.zeros((32, 32), np.uint16)
    for cell in range(count):
        labels[2:6, 2 + 5 * cell : 6 + 5 * cell] = 1 + cell
    np.save(f"cells{field}.npy", labels)
    return f"cells{field}.npy"


@pytest.mark.parametrize("counts", [[2] * 20, [6] * 20, [2] * 10 + [6] * 10], ids=["fewer", "more", "as many"])
def test_fields_stay_held_out_when_their_cells_are_outlined_again(counts):
    rows = [{"path": image(f"f{i}"), "objects": outline(i, 4), "label": "ab"[i % 2]} for i in range(20)]
    held = np.flatnonzero(trained(rows)[::4] == "val")
    for field, count in enumerate(counts):
        outline(field, count)
    wanted = np.flatnonzero(np.isin(np.repeat(range(20), counts), held))
    assert explain("run", "run.csv", "out", images=len(wanted) + 1)["rows"].tolist() == (wanted + 1).tolist()
    probe("run", "run.csv", "probe", epochs=1)
    assert np.flatnonzero(splits("probe") == "val").tolist() == wanted.tolist()

    Path("run/splits.npz").unlink()
    if sum(counts) != 80:
        with pytest.raises(InputError, match=f"has 80 rows, and run.csv gives {sum(counts)}"):
            evaluate("run", "run.csv")


def test_a_cell_whose_centre_has_moved_is_not_held_out_from_the_run_that_trained_on_it():
    rows = cells(range(20))
    first = trained(rows, split_by_row=True)
    moved = [row | {"x": row["x"] + 1} for row in rows]
    scored = explain("run", write_table("moved.csv", moved), "out", images=80)["rows"]
    assert (scored - 1).tolist() == np.flatnonzero(first == "val").tolist()
    with pytest.raises(InputError, match="was held out"):  # Crops this large overlap their neighbours.
        evaluate("run", "moved.csv", crop_size=3 * SIDE)

    probe("run", write_table("grown.csv", moved + cells(range(20, 40))), "probe", epochs=1)
    assert "val" in splits("probe") and "val" not in splits("probe")[:80][first == "train"]


def test_a_split_column_cannot_hold_out_what_the_model_has_learnt():
    rows = cells(range(20))
    first = trained(rows)
    same = write_table("same.csv", [row | {"split": split} for row, split in zip(rows, first, strict=True)])
    assert evaluate("run", same)["images"] == (first == "val").sum()
    other = [row | {"split": "val" if i < 40 else "train"} for i, row in enumerate(rows)]
    learnt = f"holds out {(first[:40] == 'train').sum()} row"
    with pytest.raises(InputError, match=learnt):
        evaluate("run", write_table("other.csv", other))
    with pytest.raises(InputError, match=learnt):
        probe("run", "other.csv", "probe")
    with pytest.raises(InputError, match=learnt):
        trained(other, "tuned", init="run", model_args=None)

    assert evaluate("run", "other.csv", split="val")["images"] == 40
    assert evaluate(shutil.copy("run/model.safetensors", "copy.safetensors"), "other.csv")["images"] == 40
    relabelled = write_table("relabelled.csv", [row | {"label": row["label"] + "2"} for row in other])
    assert probe("run", relabelled, "probe", epochs=1)["val"]["images"] == 40
