"""Every other model of the project through the same commands, and segmentation in tiles."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import chvit
from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline
from chvit.errors import InputError
from chvit.inference.evaluation import evaluate
from chvit.inference.outputs import embed, predict
from chvit.inference.tiles import segmented
from chvit.models.base import Backbone
from chvit.trained.model import TrainedModel
from chvit.training.supervised import train
from tests.data.plates import make_blobs, make_plate, read_table, write_table

SMALL_ATTENTION = {"embed_dim": 16, "depth": 1, "num_heads": 1}
SMALL_CNN = {"backbone_options": {"channels": (8, 8, 8, 8), "layers": (1, 1, 1, 1)}}


class Threshold(Backbone):
    """Class 1 where a pixel is positive; with `rim`, wrong along the edge of whatever it is shown."""

    gives = "masks"

    def __init__(self, rim=0):
        super().__init__(1)
        self.gain, self.rim = nn.Parameter(torch.tensor(100.0)), rim

    def forward(self, x, plan):
        sign = -torch.ones(x.shape[-2:])
        sign[self.rim : x.shape[-2] - self.rim, self.rim : x.shape[-1] - self.rim] = 1
        return torch.cat([-x, x], 1) * sign * self.gain


def tiled(backbone, image, overlap):
    model = TrainedModel(backbone, ["a"], {"mean": [0.0], "std": [1.0]}, {"img_size": 16}, ["0", "1"])
    found = np.full(image.shape, 9)

    def run(windows):
        return model(Pipeline(model.statistics.table(), 16).images(Batch(windows, 1))).softmax(1).detach()

    for top, left, ids, _ in segmented(run, [(0, image, None)], 16, 2, overlap, 3):
        found[top : top + ids.shape[1], left : left + ids.shape[2]] = ids[0]
    return found


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([0, 0.25, 0.6]))
def test_tiles_cover_an_image_of_any_size(height, width, overlap):
    image = np.random.default_rng(0).choice(np.float32([-1, 1]), (height, width))
    np.testing.assert_array_equal(tiled(Threshold(), image, overlap), image > 0)


def test_overlap_hides_the_seams():
    image = np.ones((52, 52), np.float32)
    assert tiled(Threshold(rim=1), image, 0.25)[1:-1, 1:-1].all()
    assert not tiled(Threshold(rim=1), image, 0)[1:-1, 1:-1].all()


def test_a_unet_learns_masks_and_predicts_large_images(tmp_path):
    table, manifest = make_blobs(tmp_path, [(64, 64)] * 4 + [(100, 75), (24, 40)])
    write_table(manifest, [row | {"split": "train" if i < 4 else "val"} for i, row in enumerate(table)])
    options = {"img_size": 32, "epochs": 15, "batch_size": 8, "lr": 0.02, "accelerator": "cpu"}
    train(manifest, tmp_path / "run", model="unet", model_args={"width": 4}, **options)
    assert read_table(tmp_path / "run/metrics.csv")[0]["step"] == "2"  # four crops fit in each of four images
    for _ in range(2):  # the second replaces the first
        predict(tmp_path / "run", manifest, tmp_path / "p.csv")
    rows = read_table(tmp_path / "p.csv")[4:]
    found = [tifffile.imread(tmp_path / row["Metadata_PredictedMask"]) for row in rows]
    assert [mask.shape for mask in found] == [(100, 75), (24, 40)]
    assert float(rows[0]["Cells_AreaFraction_255"]) == pytest.approx((found[0] == 255).mean())
    guess = np.concatenate([mask.ravel() for mask in found]) == 255
    truth = np.concatenate([tifffile.imread(tmp_path / row["Metadata_mask"]).ravel() for row in rows]) == 255
    result = evaluate(tmp_path / "run", manifest, subsets=True)
    scores = result["classes"]["255"]
    assert scores["dice"] == pytest.approx(2 * (guess & truth).sum() / (guess.sum() + truth.sum()))
    assert scores["iou"] == pytest.approx((guess & truth).sum() / (guess | truth).sum())
    assert scores["dice"] > 0.85 and result["subsets"]["by_count"][0]["mean"] == pytest.approx(result["dice"])

    (tmp_path / "mine_masks").mkdir()
    (tmp_path / "mine_masks/000001_mine.tif").touch()
    with pytest.raises(InputError, match="did not write"):
        predict(tmp_path / "run", manifest, tmp_path / "mine.csv")
    with pytest.raises(InputError, match="no feature vector"):
        embed(tmp_path / "run", manifest, tmp_path / "e.csv")


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("hierarchical_transformer", SMALL_ATTENTION | SMALL_CNN | {"scales": 2}),
        ("hybrid_vit", SMALL_ATTENTION | SMALL_CNN),
        ("resnet18", SMALL_CNN),
    ],
)
def test_the_cnn_classifiers_train_save_and_embed(tmp_path, name, keywords):
    _, manifest = make_plate(tmp_path, 10, size=40)
    options = {"epochs": 1, "hcs": "sample", "accelerator": "cpu"}
    model = train(manifest, tmp_path / "run", model=name, model_args=keywords, **options)
    x = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(chvit.load(tmp_path / "run")(x), model.backbone(x))
    torch.testing.assert_close(model(x[:, 2:], channels=["mito"]), model(x * torch.tensor([0, 0, 3.0])[:, None, None]))
    embed(tmp_path / "run", manifest, tmp_path / "e.csv")
    assert len(read_table(tmp_path / "e.csv")[0]) == 5 + model.backbone.num_features
    again = train(manifest, tmp_path / "again", init=tmp_path / "run", lr=0, **options)
    torch.testing.assert_close(dict(again.named_parameters()), dict(model.named_parameters()))


def test_the_hierarchical_unet_trains_on_masks_with_ignored_pixels(tmp_path):
    _, manifest = make_blobs(tmp_path, [(32, 32)] * 5)
    for row in range(5):
        mask = tifffile.imread(tmp_path / f"m{row}.tif") // 255 * (row + 1)
        mask[:8] = 255
        tifffile.imwrite(tmp_path / f"m{row}.tif", mask)
    options = {"model": "hierarchical_unet", "model_args": SMALL_ATTENTION | {"width": 2}, "accelerator": "cpu"}
    train(manifest, tmp_path / "run", epochs=1, binary_masks=True, ignore_value=255, **options)
    result = evaluate(tmp_path / "run", manifest, split="all")
    assert list(result["classes"]) == ["0", "1"] and np.sum(result["confusion"]) == 5 * 24 * 32
    with pytest.raises(InputError, match="needs two images at a time"):
        train(manifest, tmp_path / "single", epochs=1, batch_size=1, **options)
