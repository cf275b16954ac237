"""The defaults that depend on the run, the best model, and the cap on a draw's channels."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import torch

import chvit
from chvit.errors import InputError
from chvit.inference import evaluate
from chvit.training import train
from chvit.training.config import TrainConfig
from chvit.training.recipe import with_recipe
from tests.data.plates import TINY, make_plate, read_table, write_table
from tests.training.test_fast_run import Stop, how

CONFIG = TrainConfig.build({"batch_size": 256, "repeats": 1, "epochs": 1})


def chosen(steps, width=64, **given):
    backbone = chvit.channelvit_tiny(8, 3, img_size=64, embed_dim=width, depth=1, num_heads=1)
    config = with_recipe(replace(CONFIG, **given), backbone, 256 * steps, is_new=True)
    deviations = [
        own.std().item()
        for own in (backbone.pos_embed, backbone.patch_embed.channel_embed, backbone.blocks[0].mlp.fc1.weight)
    ]
    assert deviations == pytest.approx([config.embedding_std] * 2 + [config.weight_std], rel=0.2)
    return config.lr, config.embedding_std, config.weight_std


def test_a_long_run_gets_the_papers_values_and_a_short_one_faster_ones():
    assert chosen(20_000) == pytest.approx((5e-4, 0.02, 0.02))
    assert chosen(5000) == chosen(10) == pytest.approx((2e-3, 0.5, 0.08))
    assert chosen(10_000) == pytest.approx((1e-3, 0.1, 0.04))
    assert chosen(10, width=256) == pytest.approx((5e-4, 0.5, 0.04))


def test_what_is_given_stays():
    assert chosen(10, lr=1e-5, embedding_std=0.1, weight_std=0.01) == (1e-5, 0.1, 0.01)
    assert chosen(10, init="weights.pth") == pytest.approx((5e-4, 0.02, 0.02))


def test_the_best_model_is_kept_across_a_resume(tmp_path, caplog):
    """The validation labels are swapped, so the run gets worse as it learns."""
    caplog.set_level(logging.INFO, "chvit")
    rows, manifest = make_plate(tmp_path, 30)
    swapped = [row | {"split": "val", "label": ["NA", "007"][i % 2]} for i, row in enumerate(rows[:5])]
    write_table(manifest, swapped + [row | {"split": "train"} for row in rows[5:]])
    options = TINY | {"epochs": 8, "hcs": "none", "lr": 1e-3, "warmup_epochs": 4}
    with pytest.raises(Stop):
        train(manifest, run := tmp_path / "run", callbacks=[Stop(20)], **options)
    train(manifest, run, resume=True)
    scores, best = (
        [float(row["val_accuracy"]) for row in read_table(run / "metrics.csv")],
        json.loads((run / "run.json").read_text())["best"],
    )
    assert evaluate(run / "best.safetensors", manifest)["accuracy"] == pytest.approx(max(scores))
    assert evaluate(run, manifest)["accuracy"] == scores[-1] < max(scores) == pytest.approx(scores[best["epoch"] - 1])
    assert "commonest class gets 0.6000" in caplog.text


def test_a_run_that_learns_nothing_says_so(tmp_path, caplog):
    train(make_plate(tmp_path)[1], tmp_path / "run", **TINY | {"lr": 0.0, "channels": ["DNA"], "val_fraction": 0.5})
    assert "no better than that constant answer" in caplog.text


@pytest.mark.parametrize("mode", ["balanced", "sample", "batch"])
def test_a_capped_draw_is_even_over_counts_and_channels(mode):
    generator, available = torch.Generator().manual_seed(0), torch.ones(8, 12, dtype=torch.bool)
    draws = torch.stack([chvit.sample_channels(available, mode, generator, max_channels=4) for _ in range(600)])
    counts = np.bincount(draws.sum(2).flatten()) / 4800
    assert counts == pytest.approx([0] + [0.25] * 4, abs=0.06)
    assert draws.float().mean((0, 1)).tolist() == pytest.approx([2.5 / 12] * 12, abs=0.06)
    assert mode != "balanced" or (draws.sum((1, 2)) == 20).all()


def test_a_cube_trains_on_a_range_of_its_bands_with_a_cap(tmp_path):
    for row in range(8):
        np.save(tmp_path / f"{row}.npy", np.random.default_rng(row).random((40, 8, 8)))
    manifest = write_table(tmp_path / "m.csv", [{"path": f"{row}.npy", "label": row % 2} for row in range(8)])
    options = TINY | {"channel_axis": "first", "val_fraction": 0.0, "max_channels": 3}
    model = train(manifest, tmp_path / "run", channels=["2-5", "10-30:10", "39"], **options)
    assert model.channel_names == ["2", "3", "4", "5", "10", "20", "30", "39"]
    assert how(tmp_path / "run")["tokens"] == 8 + 8 * 2
    assert evaluate(model, manifest, channels="4-20", split="all")["channels"] == ["4", "5", "10", "20"]
    with pytest.raises(InputError, match="30-50"):
        train(manifest, tmp_path / "other", channels="30-50", **options)
