"""The benchmarks on real cells and of large jobs, rehearsed."""

import json
import sys

import comparison
import large_jobs
import pytest
import recipe
import small_sets

from chvit.training.config import TrainConfig
from chvit.training.prepare import open_manifest, prepare


@pytest.fixture
def rehearse(tmp_path, monkeypatch):
    def run(script, name, *flags):
        monkeypatch.setattr(sys, "argv", ["script", "--toy", "--out", str(tmp_path), *flags])
        script.main()
        return json.loads((tmp_path / f"{name}.json").read_text())

    return run


def test_the_comparison_carries_on_where_it_stopped(rehearse, tmp_path, capsys):
    saved = rehearse(comparison, "comparison")
    assert [row["model"] for row in saved["rows"]] == 2 * list(comparison.VARIANTS)
    (tmp_path / "comparison.json").write_text(json.dumps(saved | {"rows": saved["rows"][:-1]}))
    capsys.readouterr()
    assert rehearse(comparison, "comparison")["rows"][-1]["without DNA"] == saved["rows"][-1]["without DNA"]
    assert capsys.readouterr().out.count("with all channels") == 1


def test_each_model_gets_the_epochs_that_fit_the_time(tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "run", lambda _, name, *__: {"seconds_per_epoch": len(name), "all channels": 1})
    comparison.compare(report := comparison.Report("c", tmp_path), None, 300, 1)
    assert {row["model"]: row["epochs"] for row in report.rows}.items() >= {"ViT": 100, "ChannelViT": 30}.items()


def test_the_recipe(rehearse):
    assert [row["recipe"] for row in rehearse(recipe, "recipe")["rows"]] == list(recipe.recipes(1))


@pytest.mark.parametrize("make", [small_sets.digits, small_sets.pines])
def test_a_small_set_can_be_trained_on(tmp_path, make):
    config = TrainConfig.build({"img_size": 3, "patch_size": 3})
    assert len(prepare(open_manifest(make(tmp_path), config), config).images.classes) >= 10


def test_large_jobs(rehearse, tmp_path):
    assert rehearse(large_jobs, "large_jobs_cells")["rows"][0]["rows"] == 8
    assert len(json.loads((tmp_path / "large_jobs_scene.json").read_text())["targets"]) == 2
