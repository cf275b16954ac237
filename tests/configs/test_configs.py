"""Each recipe, from a folder in the layout of its download to two steps of a narrow model."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from chvit.analysis import probe
from chvit.data.images.reading import ReadOptions, read_image
from chvit.data.tables.manifest import Manifest
from chvit.training import pretrain, train
from tests.configs import downloads
from tests.data.plates import read_table

CONFIGS = Path(__file__).resolve().parents[2] / "configs"
NARROW = {"embed_dim": 8, "depth": 1, "num_heads": 1}
RESNET = {"pretrained": False, "backbone_options": {"channels": [8, 8, 8, 8]}}
# The keywords of the model, then the channels and the classes that it must end with.
RECIPES = {
    "jump_cp": (NARROW, 8, ["control", "KCNH7", "KRAS"]),
    "cell_cycle": (NARROW, 3, ["G1", "G2", "M", "S"]),
    "so2sat": (NARROW, 18, ["1", "17"]),
    "camelyon17": (NARROW, 3, ["normal", "tumour"]),
    "imagenet": (NARROW, 3, ["n00", "n01"]),
    "svhn": (NARROW | RESNET, 3, ["0", "7"]),
    "monuseg": (NARROW | {"width": 4}, 3, ["0", "1"]),
}


@pytest.fixture
def convert(monkeypatch):
    def run(name, *arguments):
        script = CONFIGS / "manifests" / f"{name}.py"
        monkeypatch.syspath_prepend(script.parent)
        monkeypatch.setattr(sys, "argv", [str(script), *map(str, arguments)])
        runpy.run_path(str(script), run_name="__main__")

    yield run
    sys.modules.pop("common", None)


@pytest.fixture
def manifest_of(tmp_path, convert):
    def make(name):
        getattr(downloads, name)(folder := tmp_path / "download")
        if name == "so2sat":
            return folder
        convert(name, folder)
        return folder / "manifest.csv"

    return make


def two_steps(command, manifest, out, name, **options):
    rows = sum(row.split == "train" for row in Manifest(manifest))
    model = command(manifest, out, config=CONFIGS / f"{name}.yaml", epochs=1, batch_size=rows // 2, **options)
    (metrics,) = read_table(out / "metrics.csv")
    assert metrics["step"] == "2" and float(metrics["train_loss"]) > 0 and float(metrics["val_loss"]) > 0
    assert model.framing.img_size == yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())["img_size"]
    return model


def test_every_config_is_run_here():
    assert {path.stem for path in CONFIGS.glob("*.yaml")} == {*RECIPES, "imagenet_dino", "imagenet_probe"}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_for_two_steps(tmp_path, manifest_of, name):
    keywords, channels, classes = RECIPES[name]
    model = two_steps(train, manifest_of(name), tmp_path / "run", name, model_args=keywords)
    assert (len(model.channel_names), model.class_names) == (channels, classes)


def test_dino_and_its_probe_run_on_imagenet(tmp_path, manifest_of):
    manifest, small = manifest_of("imagenet"), {"head_width": 8, "bottleneck": 4}
    two_steps(pretrain, manifest, tmp_path / "dino", "imagenet_dino", model_args=NARROW | {"depth": 4}, **small)
    scores = probe(tmp_path / "dino", manifest, tmp_path / "probe", config=CONFIGS / "imagenet_probe.yaml", epochs=2)
    assert scores["val"]["images"] == 2
    assert yaml.safe_load((tmp_path / "probe/config.yaml").read_text())["standardize"] is False


def column(manifest, name):
    return [row[name] for row in read_table(manifest)]


def test_jump_cp_cells_are_labelled_by_their_well(manifest_of):
    manifest = manifest_of("jump_cp")
    assert column(manifest, "label") == ["KRAS"] * 4 + ["control"] * 3 + ["KCNH7"] * 3
    assert sorted(column(manifest, "split")) == ["test"] * 2 + ["train"] * 6 + ["val"] * 2


def test_each_cell_of_the_cell_cycle_lies_round_its_centre(manifest_of):
    for row, cell in zip(Manifest(manifest_of("cell_cycle")), downloads.noise(20, 3, 40, 40), strict=True):
        x, y = map(int, row.centre)
        assert np.array_equal(
            read_image(row.files[0].source, ReadOptions())[1][:, y - 20 : y + 20, x - 20 : x + 20], cell
        )


def test_camelyon17_tests_on_an_unseen_hospital(manifest_of):
    manifest = manifest_of("camelyon17")
    assert column(manifest, "hospital") == list("0340322")
    assert column(manifest, "split") == ["train"] * 4 + ["val", "test", "test"]


def test_imagenet_takes_its_validation_labels_from_the_solution(manifest_of):
    assert column(manifest_of("imagenet"), "label") == ["n00", "n00", "n01", "n01", "n01", "n00"]


def test_svhn_keeps_its_pixels_upright(manifest_of):
    last = list(Manifest(manifest := manifest_of("svhn")))[-1]
    pixels = read_image(last.files[0].source, ReadOptions("first"))[1]
    assert np.array_equal(pixels.transpose(1, 2, 0), downloads.noise(32, 32, 3, 2)[..., 1])
    assert column(manifest, "label") == list("0707070")


def test_monuseg_outlines_become_masks(manifest_of):
    manifest, expected = manifest_of("monuseg"), np.zeros((224, 230))
    expected[20:41, 10:61] = 255
    assert np.array_equal(Image.open(manifest.parent / column(manifest, "mask")[0]), expected)
    assert sorted(column(manifest, "split")) == ["test"] + ["train"] * 4 + ["val"]


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"so2sat"}))
def test_a_wrong_folder_is_one_message(tmp_path, convert, name):
    with pytest.raises(SystemExit, match=r"error: .* has no .*--help"):
        convert(name, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_manifest_is_replaced_only_when_asked(manifest_of, convert):
    (manifest := manifest_of("camelyon17")).write_text("mine")
    with pytest.raises(SystemExit, match="--overwrite"):
        convert("camelyon17", manifest.parent)
    assert manifest.read_text() == "mine"
    convert("camelyon17", manifest.parent, "--overwrite")
    assert len(read_table(manifest)) == 7
