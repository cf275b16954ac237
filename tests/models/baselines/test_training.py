"""Every baseline trains by name, and under DDP."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import chvit
from chvit.cli.app import app
from chvit.inference.evaluation import evaluate
from chvit.training.supervised import train
from tests.data.plates import TINY, TINY_FLAGS, make_plate
from tests.models.baselines.small import NARROW
from tests.training.test_processes import ENVIRONMENT

MODELS = {
    "vit_small": {"input_drop": 0.0},
    "hcs_vit_tiny": {},
    "hcs_multivit_tiny": {"pooling": "mean"},
    "fan_small_12_p16_224": {"stem": "conv"},
    "hcs_fan_small_12_p16_224_linear": {"stem": "linear"},
    "hcs_channelvit_tiny_untied": {"untied": True},
    "hcs_channelvit_tiny_mean_embedding": {"mean_embedding": True},
    "hcs_channelvit_tiny_separate_heads": {"classifier": "separate"},
    "hcs_channelvit_tiny_embedding_head": {"classifier": "embedding"},
    "hcs_vit_tiny_one_hot_head": {"classifier": "one_hot"},
}


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return make_plate(tmp_path_factory.mktemp("plate"))[1]


@pytest.mark.parametrize("name", MODELS)
def test_it_learns_by_name(tmp_path, manifest, name):
    options = {"model": name, "epochs": 12, "lr": 1e-2, "batch_size": 16, "workers": 0, "clip_grad": 1}
    trained = train(manifest, tmp_path / "run", **TINY | options)
    model, x = chvit.load(tmp_path / "run"), torch.randn(2, 3, 16, 16)
    assert MODELS[name].items() <= (model.backbone.config | model.config).items()
    assert model(x).equal(trained(x))
    subset = model(x[:, [2, 0]], channels=["Mito", "DNA"])
    torch.testing.assert_close(model(x, torch.tensor([[True, False, True]] * 2)), subset)
    assert evaluate(model, manifest, workers=0)["accuracy"] >= 0.9


@pytest.mark.parametrize("name", ["resnet50", "resnet152"])
def test_resnets_train_with_hcs_and_input_drop(tmp_path, manifest, name):
    keywords = {"backbone_options": NARROW, "zoom": 1, "input_drop": 0.1}
    model = train(manifest, tmp_path / "run", model=name, model_args=keywords, hcs="sample", epochs=1, workers=0)
    assert (model.backbone.config["backbone"], model.backbone.input_drop) == (name, 0.1)
    x, keep = torch.randn(1, 3, 32, 32), torch.tensor([[True, False, True]])
    torch.testing.assert_close(model(x, keep), chvit.load(tmp_path / "run").backbone(x, mask=keep))


@pytest.mark.parametrize("name", ["hcs_vit_tiny", "hcs_fan_small_12_p16_224_linear"])
def test_drop_path_does_not_depend_on_how_a_batch_is_split(tmp_path, manifest, name):
    options = TINY | {"model": name, "drop_path": 0.5, "lr": 1e-3, "epochs": 1, "workers": 0}
    whole, parts = (train(manifest, tmp_path / str(n), accumulate=n, **options) for n in (1, 2))
    torch.testing.assert_close(parts.state_dict(), whole.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.slow
def test_multivit_on_two_processes_trains_as_on_one(tmp_path, manifest):
    """With one image per rank, most steps leave some ViT idle on one rank and not on the other."""
    flags = ["train", str(manifest), *TINY_FLAGS, "--model", "hcs_multivit_tiny", "--hcs", "sample", "--epochs", "1"]
    flags += ["--batch-size", "2", "--lr", "1e-3", "--drop-path", "0.5", "--workers", "0"]
    assert CliRunner().invoke(app, [*flags, "--out", str(tmp_path / "one")]).exit_code == 0
    command = [sys.executable, "-m", "chvit", *flags, "--out", str(tmp_path / "two"), "--devices", "2"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    one, two = (load_file(tmp_path / name / "model.safetensors") for name in ("one", "two"))
    torch.testing.assert_close(two, one, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "vit_tiny_untied"}, "is unknown.*channelvit_tiny_untied"),
        ({"model_args": {"classifier": "mlp"}}, "classifier is 'mlp'"),
        ({"model": "resnet50", "model_args": {"classifier": "separate"}}, "its own classifier"),
        ({"model_args": {"start_from": {"ER": "DNA"}}}, "give --init too"),
    ],
)
def test_bad_choices(tmp_path, manifest, options, message):
    with pytest.raises(chvit.InputError, match=message):
        train(manifest, tmp_path / "run", **TINY | options)
