"""The comparison's script, rehearsed."""

import json
import sys

import paper_comparison
import pytest
import torch

from chvit.cli.demo import experiment, scene


def test_it_runs_and_carries_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    def main(*flags):
        monkeypatch.setattr(sys, "argv", ["paper_comparison.py", "--toy", "--out", str(tmp_path), *flags])
        paper_comparison.main()
        return capsys.readouterr().out

    assert "Stopped after 0 of 18" in main("--minutes", "-1")
    assert main().count("with all channels") == 18
    table = (tmp_path / "paper_comparison.md").read_text(encoding="utf-8")
    rows = json.loads((tmp_path / "paper_comparison.json").read_text())["rows"]
    assert [row["model"] for row in rows] == 2 * list(paper_comparison.VARIANTS)
    assert (tmp_path / "paper_comparison.png").read_bytes().startswith(b"\x89PNG")
    next((tmp_path / "paper_comparison_runs").glob("vit_hcs-seed1-*")).unlink()
    again = main()
    assert again.count("with all channels") == 1 and table in again


def test_half_of_the_mixed_crops_lack_the_later_channels(monkeypatch):
    crops = scene.Crops(torch.randn(10, scene.CHANNELS, scene.CROP, scene.CROP), torch.zeros(10).long(), None)
    masks = []

    def train(subject, crops, steps, seed, kind):
        subject.model.register_forward_pre_hook(lambda _, x, given: masks.append(given["mask"]), with_kwargs=True)
        assert subject(crops.images).isfinite().all()

    monkeypatch.setattr(experiment, "train", train)
    paper_comparison.run(paper_comparison.VARIANTS["ViT, HCS, mixed"], 0, 1, crops, crops)
    assert sorted(masks[0].sum(1).tolist()) == 5 * [paper_comparison.SHARED] + 5 * [scene.CHANNELS]
    assert crops.images.isfinite().all()


@pytest.mark.parametrize(("leads", "verdict"), [([1, 2], "agrees"), ([-1, -2], "disagrees"), ([9, -1], "seeds differ")])
def test_verdicts(leads, verdict):
    assert paper_comparison.verdict(leads) == verdict
