import json

import pytest
import torch
from typer.testing import CliRunner

from chvit.cli.app import app
from chvit.cli.demo import scene
from chvit_kernels.chain.choices import NORM
from chvit_kernels.patch_embed.op import OP as PATCH_EMBED


def test_no_test_crop_shares_a_pixel_with_a_training_crop():
    train, test = scene.load()
    assert torch.cdist(train.places.float(), test.places.float(), p=torch.inf).min() >= scene.CROP
    assert train.images.shape[1:] == (12, scene.CROP, scene.CROP)
    assert len(train.labels) > 2 * len(test.labels) > 2000
    centres = train.images[:, :, scene.CROP // 2, scene.CROP // 2]  # The statistics are those of these pixels.
    torch.testing.assert_close(centres.mean(0), torch.zeros(12), atol=1e-3, rtol=0)


def test_a_short_demo_learns_and_checks_the_kernels(tmp_path):
    result = CliRunner().invoke(app, ["demo", "--out", str(tmp_path), "--seed", "1", "--steps", "200"])
    assert result.exit_code == 0, result.output
    results = json.loads((tmp_path / "results.json").read_text())
    assert list(results) == ["hcs", "no_hcs", "majority"]
    assert list(results["hcs"]) == list(results["no_hcs"]) == [str(kept) for kept in range(1, 13)]
    assert min(results["hcs"]["12"], results["no_hcs"]["12"]) > results["majority"] + 0.1
    assert results["hcs"]["1"] > results["no_hcs"]["1"]
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    words = result.output.split("features differ by ")[1].replace(",", "").split()
    assert 0 < float(words[0]) < 1e-4 and 0 < float(words[4]) < 1e-4


def test_doctor_checks_every_backend_that_can_run():
    result = CliRunner().invoke(app, ["doctor", "--json"])
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], len(report["ops"])) == (0, True, 9)
    for op in report["ops"].values():
        assert op["backends"][op["takes"]]["status"] == op["backends"]["triton"]["status"] == "ok"
        assert all(entry["status"] == "ok" or entry["reason"] for entry in op["backends"].values())


@pytest.mark.filterwarnings("ignore:chvit dropped")
def test_doctor_fails_on_a_wrong_backend(monkeypatch):
    right = NORM.backends["torch"]
    wrong = right._replace(forward=lambda x, *rest: right.forward(1.1 * x, *rest))
    monkeypatch.setitem(NORM.backends, "triton", wrong)
    monkeypatch.setattr("chvit.cli.doctor.dispatchers", [NORM])
    result = CliRunner().invoke(app, ["doctor"])
    assert result.exit_code == 1
    assert "failed" in result.output


def test_doctor_fails_on_a_backend_that_is_wrong_for_raw_pixels_alone(monkeypatch):
    right = PATCH_EMBED.backends["torch"]

    def forward(images, *rest):
        return right.forward(images.to(torch.int32) + 9 if images.dtype == torch.uint16 else images, *rest)

    monkeypatch.setitem(PATCH_EMBED.backends, "triton", right._replace(forward=forward))
    monkeypatch.setattr("chvit.cli.doctor.dispatchers", [PATCH_EMBED])
    result = CliRunner().invoke(app, ["doctor", "--json"])
    assert result.exit_code == 1
    assert "relative error" in json.loads(result.stdout)["ops"]["patch_embed"]["backends"]["triton"]["reason"]
