"""The examples run as a user runs them, and the models learn their real images."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

from chvit.segmentation import confusion_counts, dice
from tests.models.hierarchical.small import Disjoint, small

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "score", "models"), [("classify_digits.py", "accuracy", 3), ("segment_tissue.py", "IoU", 2)]
)
def test_it_reports_each_model(script, score, models, monkeypatch, capsys, tmp_path):
    picture = ["--picture", str(tmp_path / "new" / "strip.png")] if score == "IoU" else []
    monkeypatch.setattr(sys, "argv", [script, "--steps", "1", "--scales", "2", *picture])
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")
    assert capsys.readouterr().out.count(score) == models
    assert not picture or Path(picture[1]).stat().st_size > 0


def test_the_transformer_learns_digits():
    example = runpy.run_path(str(EXAMPLES / "classify_digits.py"))
    train_images, test_images, train_labels, test_labels = example["digits"]()
    model = small(
        backbone=Disjoint(1), backbone_options=None, in_chans=1, num_classes=10, img_size=32, zoom=2, scales=3, depth=1
    )
    example["fit"](model, train_images, train_labels, steps=120, seed=0)
    with torch.no_grad():
        assert (model.eval()(test_images).argmax(1) == test_labels).float().mean() > 0.7  # Chance is 0.1.


@pytest.mark.slow
def test_the_unet_learns_tissue():
    example = runpy.run_path(str(EXAMPLES / "segment_tissue.py"))
    (train_image, test_image), (train_mask, test_mask) = (x.split(384, -1) for x in example["tissue"]())
    model = small("hierarchical_unet", in_chans=3, num_classes=2, width=4, scales=2, depth=1)
    example["fit"](model, train_image, train_mask, steps=30, seed=0)
    with torch.no_grad():
        counts = confusion_counts(model.eval()(test_image[None]), test_mask[None])
    assert dice(counts)[1] > 0.8  # A constant mask reaches 0.43.
