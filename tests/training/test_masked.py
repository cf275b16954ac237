"""Masked training: its loss against the formula, and that it compiles, replays, resumes and splits as the rest do."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import chvit
from chvit.errors import InputError
from chvit.step import Step
from chvit.training import pretrain, train
from chvit_kernels.patch_embed.reference import as_patches
from tests.data.plates import read_table
from tests.training.test_fast_run import SMALL, Stop, assert_same, compiler, how, plate  # noqa: F401

OPTIONS = SMALL | {"patch_size": 2, "hcs": "balanced", "reconstruct": 0.75, "weight_std": 0.02}
EXTRAS = {"model_args": SMALL["model_args"] | {"memory_tokens": 4, "gated_pool": True}}
AXIAL = {"model_args": SMALL["model_args"] | {"attention": "axial", "memory_tokens": 2}}
MAE = {"method": "mae"}


def first_step(monkeypatch, manifest, **options):
    """The objective of a run, and its first inputs."""
    taken = []

    def take(step, parts, frozen):
        taken.extend([step._objective, parts[0].inputs])
        raise Stop

    monkeypatch.setattr(Step, "run", take)
    with suppress(Stop):
        pretrain(
            manifest, manifest.parent / "run", **OPTIONS | MAE | {"accelerator": "cpu", "compile": False} | options
        )
    return taken


@pytest.mark.parametrize("mixed", [False, True])
def test_the_loss_is_the_formula_on_the_hidden_patches(tmp_path, monkeypatch, mixed):
    objective, inputs = first_step(monkeypatch, plate(tmp_path, mixed))
    _, true, guessed = objective.eval()._reconstruct(inputs)
    image, channel = inputs.batch.slots // 3, inputs.batch.slots % 3
    hidden = torch.ones(true.shape[:2], dtype=torch.bool).scatter(1, inputs.visible, False)
    hidden[~inputs.plan.keep[image, channel]] = True
    true = (true - true.mean(2, keepdim=True)) / (true.var(2, correction=0, keepdim=True) + 1e-6).sqrt()
    spectra = [torch.fft.fft2(own.unflatten(2, (2, 2)), norm="ortho").abs().flatten(2) for own in (true, guessed)]
    errors = (guessed - true).square().mean(2) + 0.01 * (spectra[0] - spectra[1]).abs().mean(2)
    expected = torch.stack([errors[hidden & (image == i)[:, None]].mean() for i in range(8)]).mean()
    assert hidden.all(1).any() and (hidden.sum(1) == 12).any()
    torch.testing.assert_close(objective(inputs)["loss"], expected)


@pytest.mark.parametrize("model", [EXTRAS, AXIAL])
def test_the_guess_depends_on_every_visible_patch_and_on_no_hidden_one(tmp_path, monkeypatch, model):
    objective, inputs = first_step(monkeypatch, plate(tmp_path), **model)
    pixels = torch.randn(len(inputs.batch.pixels), 8, 8, requires_grad=True)
    encoded = objective.eval().model.backbone.forward_tokens(pixels[None], plan=inputs.plan.backbone)
    guessed = objective.decoder(encoded, inputs.visible, inputs.decoder_plan, model is AXIAL)
    guessed[:3].square().sum().backward()  # the first image's planes
    used = as_patches(pixels.grad, 2).abs().sum(2) > 0
    assert torch.equal(used[:3], inputs.weights[:3] == 0) and not used[3:].any()


@pytest.mark.slow
@pytest.mark.parametrize(("command", "options"), [(pretrain, MAE | AXIAL), (train, EXTRAS)])
def test_it_compiles_once(tmp_path, compiler, command, options):  # noqa: F811
    manifest, options = plate(tmp_path, rows=16), OPTIONS | options
    compiled = command(manifest, tmp_path / "compiled", compile=True, **options)
    extra = 1 + options["model_args"]["memory_tokens"]
    assert compiler.frame_count == 1 and how(tmp_path / "compiled")["tokens"] == 8 * extra + 16 * 4
    assert_same(compiled, command(manifest, tmp_path / "eager", compile=False, **options), atol=1e-4)


@pytest.mark.parametrize(("command", "options"), [(pretrain, MAE), (train, EXTRAS | {"accumulate": 2})])
def test_it_is_captured_and_resumes(tmp_path, captures, command, options):
    manifest, options = plate(tmp_path, mixed=True), OPTIONS | options | {"compile": False}
    plain = command(manifest, tmp_path / "plain", cuda_graph=False, **options)
    assert_same(command(manifest, tmp_path / "replayed", **options), plain, atol=1e-4)
    assert captures == ["record"]
    with pytest.raises(Stop):
        command(manifest, tmp_path / "run", cuda_graph=False, checkpoint_seconds=0, callbacks=[Stop(5)], **options)
    assert_same(command(manifest, tmp_path / "run", resume=True), plain, atol=0)
    assert (tmp_path / "run/reconstructions.png").read_bytes().startswith(b"\x89PNG")


def test_a_batch_in_parts_ends_as_a_whole_one(tmp_path):
    manifest = plate(tmp_path)
    whole, parts = (train(manifest, tmp_path / str(n), **OPTIONS | EXTRAS | {"accumulate": n}) for n in (1, 2))
    assert_same(parts, whole)


def test_it_learns_to_fill_in_and_its_model_can_be_tuned(tmp_path):
    """All patches of an image show one of four patterns, so a visible one gives the hidden ones away."""
    rng = np.random.default_rng(0)
    patterns, lines = rng.normal(size=(4, 4, 4)), ["path,label"]
    for row in range(64):
        np.save(tmp_path / f"{row}.npy", np.tile(patterns[row % 4], (2, 2)))
        lines.append(f"{row}.npy,{row % 4}")
    (manifest := tmp_path / "m.csv").write_text("\n".join(lines))
    still = {"flips": "none", "rotations": "none", "min_area": 1, "intensity": 0, "drop_path": 0}
    pretrain(
        manifest,
        tmp_path / "run",
        **SMALL | MAE | still | {"epochs": 5, "repeats": 5, "lr": 0.01, "val_fraction": 0.25},
    )
    assert float(read_table(tmp_path / "run/metrics.csv")[-1]["val_loss"]) < 0.3  # The mean pattern gets about 0.75.
    assert not any("decoder" in name for name in chvit.load(tmp_path / "run").state_dict())
    assert train(manifest, tmp_path / "tuned", init=tmp_path / "run", epochs=1).class_names == list("0123")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "vit_tiny"}, "ChannelViT"),
        ({"reconstruct": 0.0, "hcs": "none"}, "hides none"),
        ({"reconstruct": 1}, "below 1"),
    ],
)
def test_what_cannot_be_masked_is_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        train(plate(tmp_path, rows=8), tmp_path / "run", **OPTIONS | options)
