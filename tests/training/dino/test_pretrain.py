import pytest
import torch
import yaml
from safetensors.torch import load_file

import chvit
from chvit.runs import report
from chvit.training import pretrain, train
from tests.data.plates import TINY, make_plate, read_table
from tests.training.test_processes import finish, python, scores

SMALL = TINY | {
    "model": "channelvit_tiny", "prototypes": 32, "head_width": 16, "bottleneck": 8, "local_crops": 2, "lr": 0.001,
    "drop_path": 0.5, "batch_size": 7, "val_fraction": 0.2,
}  # fmt: skip


@pytest.fixture(autouse=True)
def _no_curves(monkeypatch):
    """Drawing them takes longer than these runs."""
    monkeypatch.setattr(report, "plot_curves", lambda *_: None)


@pytest.fixture
def manifest(tmp_path):
    return make_plate(tmp_path, 27)[1]


def state(run):
    return load_file(run / "checkpoint.safetensors")


def test_the_run_keeps_the_teacher_and_can_be_fine_tuned(tmp_path, manifest):
    returned = pretrain(manifest, run := tmp_path / "run", **SMALL)
    saved = chvit.load(run).state_dict()
    torch.testing.assert_close(saved, returned.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(saved, {name: state(run)[f"module.teacher.{name}"] for name in saved}, rtol=0, atol=0)
    assert not torch.equal(saved["backbone.cls_token"], state(run)["module.student.backbone.cls_token"])
    chosen = yaml.safe_load((run / "config.yaml").read_text())
    assert (chosen["hcs"], chosen["local_size"], chosen["clip_grad"]) == ("none", 8, 3.0)
    assert {"train_loss", "train_teacher_entropy", "val_loss"} <= read_table(run / "metrics.csv")[0].keys()
    tuned = train(manifest, tmp_path / "tuned", init=run, epochs=1, lr=0, min_lr=0)
    assert tuned.class_names == ["007", "NA"] and torch.equal(tuned.backbone.cls_token, saved["backbone.cls_token"])
    with pytest.raises(chvit.InputError, match="another command"):
        train(manifest, run, resume=True)


@pytest.mark.parametrize("stop", [2, 5])  # while the prototypes are frozen, and after
def test_a_stopped_run_resumes_to_the_same_bits(tmp_path, manifest, stop):
    class Stop:
        def on_train_batch_end(self, objective, progress):
            if progress.step == stop:
                raise KeyboardInterrupt

    pretrain(manifest, tmp_path / "whole", **SMALL)
    with pytest.raises(KeyboardInterrupt):
        pretrain(manifest, tmp_path / "cut", **SMALL, checkpoint_seconds=0, callbacks=[Stop()])
    assert state(tmp_path / "cut")["optimizer.0.step"] == stop - 1
    pretrain(manifest, tmp_path / "cut", resume=True)
    torch.testing.assert_close(state(tmp_path / "cut"), state(tmp_path / "whole"), rtol=0, atol=0)
    assert scores(tmp_path / "cut") == scores(tmp_path / "whole")


@pytest.mark.slow
def test_two_processes_with_accumulation_train_to_the_result_of_one(tmp_path, manifest):
    pretrain(manifest, one := tmp_path / "one", **SMALL, hcs="sample")
    command = ["-m", "chvit", "pretrain", manifest, "--out", two := tmp_path / "two", "--config", one / "config.yaml"]
    assert finish(python(*command, "--devices", 2, "--accumulate", 2)).count("epoch 2/2") == 1
    weights = [{k: v for k, v in state(run).items() if k.startswith("module.")} for run in (two, one)]
    torch.testing.assert_close(*weights, rtol=0, atol=2e-5)  # a step moves a weight by about 1e-3
    for own, expected in zip(scores(two), scores(one), strict=True):
        assert own == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "vit_tiny"},
        {"model": "multivit_tiny", "local_crops": 0},
        {"precision": "bf16"},
        {
            "model": "resnet18",
            "model_args": {"backbone_options": {"channels": [8, 8, 8, 8]}},
            "patch_size": None,
            "drop_path": None,
        },
    ],
    ids=["vit", "multivit", "bf16", "resnet"],
)
def test_other_models_pretrain(tmp_path, options):
    model = pretrain(make_plate(tmp_path, 8)[1], tmp_path / "run", **SMALL | {"batch_size": 6} | options)
    size = model.framing.img_size
    assert model(torch.randn(2, 3, size, size)).shape == (2, model.backbone.num_features)
    assert all(0 < row["train_loss"] < 20 for row in scores(tmp_path / "run"))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"local_size": 4}, "--local-size is 4; it must be from one patch, 8,"),
        ({"local_size": 24}, "up to --img-size, 16"),
        ({"local_min_area": 0.5}, "above --min-area"),
        ({"teacher_momentum": 1}, "must be below 1"),
        ({"model": "unet", "patch_size": None}, "this model segments"),
        ({"label": "label"}, "not an option"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(chvit.InputError, match=message):
        pretrain(make_plate(tmp_path, 4)[1], tmp_path / "run", **SMALL | options)
    assert not (tmp_path / "run").exists()
