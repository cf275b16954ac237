"""On images of noise whose label is a patterned patch in one channel."""

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import chvit
from chvit.analysis import explain, figures, relevance
from chvit.cli.app import app
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.runs import report
from chvit.runs.report import plot_confusion
from chvit.training import train
from tests.data.plates import TINY, make_plate, read_table, write_table

NAMES = ["DNA", "ER", "Mito"]
LABELS = ["in DNA", "in ER", "in $Mito$"]
WAVE = np.array([1, -1, 1, -1])
PATTERNS = [np.outer(WAVE, WAVE**2), np.outer(WAVE**2, WAVE), np.outer(WAVE, WAVE)]


def planted(count):
    """Image i has a patch in channel i % 3, and one as strong that says nothing, in a random channel and place."""
    rng = np.random.default_rng(0)
    images, places = rng.normal(0, 0.5, (count, 3, 12, 12)).astype(np.float32), []
    for i, image in enumerate(images):
        telling, dark = (divmod(int(cell), 3) for cell in rng.choice(9, 2, replace=False))
        image.reshape(3, 3, 4, 3, 4)[i % 3, telling[0], :, telling[1]] += 3 * PATTERNS[i % 3]
        image.reshape(3, 3, 4, 3, 4)[rng.integers(3), dark[0], :, dark[1]] -= 3
        places.append((i % 3, *telling))
    return images, places


@pytest.fixture(scope="module")
def plate(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("planted"), []
    for i, image in enumerate(planted(240)[0]):
        np.save(folder / f"{i}.npy", image)
        split = "train" if i < 192 else "test"
        rows.append({"path": f"{i}.npy", "channels": "|".join(NAMES), "label": LABELS[i % 3], "split": split})
    return rows, write_table(folder / "plate.csv", rows)


@pytest.fixture(scope="module")
def run(plate):
    model = {"model": "channelvit_tiny", "model_args": {"embed_dim": 32, "depth": 2, "num_heads": 2}, "patch_size": 4}
    options = {"epochs": 1, "repeats": 10, "batch_size": 16, "lr": 0.003, "drop_path": 0, "accelerator": "cpu"}
    options |= {"min_area": 1, "flips": "none", "rotations": "none"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "plot_curves", lambda *_: None)
        train(plate[1], plate[1].parent / "run", **model, **options)
    return plate[1].parent / "run"


@pytest.fixture
def no_figures(monkeypatch):
    """They are laid out, but not rendered."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, path, dpi: path.touch())


def test_relevance_finds_the_planted_channel_and_place(run):
    model, (images, places) = chvit.load(run), planted(240)
    x, labels = model.normalize(torch.from_numpy(images[192:])), [LABELS[place[0]] for place in places[192:]]
    assert [model.class_names[i] for i in model(x).argmax(1)] == labels
    assert [np.unravel_index(one.argmax(), one.shape) for one in relevance(model, x, labels).numpy()] == places[192:]


def test_the_command_writes_pictures_tables_and_arrays(tmp_path, plate, run):
    result = CliRunner().invoke(app, ["explain", str(run), str(plate[1]), "--out", str(tmp_path), "--images", "2"])
    assert result.exit_code == 0, result.exception
    arrays = np.load(tmp_path / "arrays.npz")
    pictures = {"correlations", "filters", "relevance_by_label", *(f"row_{row:06d}" for row in arrays["rows"])}
    assert {path.stem for path in tmp_path.glob("*.png")} == pictures and len(set(arrays["predicted"])) == 2
    assert arrays["rows"].min() > 192 and (arrays["images_by_label"] == 16).all()
    for row, own in zip(arrays["rows"], arrays["relevance"], strict=True):
        assert np.unravel_index(own.argmax(), own.shape) == planted(240)[1][row - 1]
    table = {row.pop("label"): row for row in read_table(tmp_path / "relevance_by_label.csv")}
    assert [max(NAMES, key=lambda name: float(table[label][name])) for label in LABELS] == NAMES
    np.testing.assert_allclose(arrays["input_correlation"], np.eye(3), atol=0.1)


def test_rows_a_target_and_channels_can_be_chosen(tmp_path, plate, run, no_figures):
    arrays = explain(run, plate[1], tmp_path, rows="2,1", target="in ER", channels="Mito,ER", per_label=2)
    assert arrays["rows"].tolist() == [1, 2] and set(arrays["classes"][arrays["target"]]) == {"in ER"}
    assert not arrays["relevance"][:, 0].any() and np.isnan(arrays["relevance_by_label"][:, 0]).all()
    assert arrays["images_by_label"].tolist() == [[0, 2, 2]] * 3


def test_without_labels_the_table_goes_by_the_prediction(tmp_path, plate, run, no_figures, caplog):
    manifest = write_table(plate[1].with_name("new.csv"), [row | {"label": ""} for row in plate[0][192:198]])
    assert explain(run, manifest, tmp_path, images=0)["images_by_label"].tolist() == [[2, 2, 2]] * 3
    assert "predicted class" in caplog.text


@pytest.mark.parametrize("kind, classes", [(ChannelVisionTransformer, 0), (VisionTransformer, 2)])
def test_a_model_gets_what_applies_to_it(tmp_path, plate, no_figures, kind, classes):
    model = kind(12, 4, 3, classes, embed_dim=8, depth=1, num_heads=2, channel_names=NAMES)
    arrays = explain(model, plate[1], tmp_path, images=1, per_label=1)
    assert arrays["attention"].shape == (1, 2, 1 if classes else 3, 3, 3)
    assert ("relevance" in arrays) == (tmp_path / "relevance_by_label.csv").exists() == bool(classes)
    assert (tmp_path / "embedding_correlation.csv").exists() != bool(classes)


def test_files_are_replaced_only_when_asked_and_only_on_success(tmp_path, plate, run, no_figures):
    (tmp_path / "notes.txt").write_text("mine")
    explain(run, plate[1], tmp_path, rows="7", per_label=1)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for options, message in [
        ({}, "--overwrite"),
        ({"overwrite": True, "rows": "241"}, "numbered from 1 to 240"),
        ({"overwrite": True, "target": "ER"}, "no class 'ER'"),
        ({"overwrite": True, "label": "gene"}, "no column `gene`"),
    ]:
        with pytest.raises(chvit.InputError, match=message):
            explain(run, plate[1], tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    explain(run, plate[1], tmp_path, overwrite=True, images=0, per_label=1)
    assert (tmp_path / "notes.txt").exists() and not (tmp_path / "row_000007.png").exists()
    (tmp_path / "row_000008.png").write_text("mine")
    with pytest.raises(chvit.InputError, match=r"row_000008\.png was not written by `chvit explain`"):
        explain(run, plate[1], tmp_path, overwrite=True)


def test_an_empty_plane_stays_dark_and_the_title_has_the_true_label(tmp_path, monkeypatch):
    _, manifest = make_plate(tmp_path)
    train(manifest, tmp_path / "run", **TINY | {"epochs": 1})
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda own, path, dpi: (drawn.append(own), path.touch()))
    assert explain(tmp_path / "run", manifest, tmp_path / "out", rows="2")["label"].tolist() == ["NA"]
    assert drawn[-1].get_suptitle().startswith("row 2, labelled NA: predicted")
    noise = np.random.default_rng(0).normal(-1, 0.02, (1, 16, 16))
    figures.draw_maps(tmp_path / "empty.png", "", noise, ["GFP"], {"attention": np.ones((1, 2, 2))}, 8)
    assert drawn[-1].axes[0].images[0].norm(noise).max() < 0.1


def test_a_label_that_is_no_valid_formula_is_drawn_as_text(tmp_path):
    figures.draw_table(tmp_path / "table.png", np.ones((1, 1)), [r"$\cost$"], [r"$\of$"])
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")


def test_a_long_title_fits_and_many_classes_are_numbered(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda own, path, dpi: (drawn.append(own), path.touch()))
    name = "DMSO control at 24 hours, no dye"
    title = f"row 12, labelled {name}: predicted {name}, relevance for {name}"
    figures.draw_maps(tmp_path / "row.png", title, np.zeros((1, 8, 8)), ["DNA"], {"attention": np.ones((1, 1, 1))}, 8)
    assert drawn[0].texts[0].get_window_extent().width < drawn[0].bbox.width
    plot_confusion(tmp_path / "confusion.png", np.eye(62, dtype=int), [f"class {i}" for i in range(62)])
    assert {0, 30, 60} <= set(drawn[1].axes[0].get_xticks())
