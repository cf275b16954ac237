"""`--keep-patches`: training steps encode a share of each plane's patches, and everything else all of them."""

from contextlib import suppress

import numpy as np
import pytest
import torch

import chvit
from chvit.errors import InputError
from chvit.models.channelvit.patch_embed import PatchEmbedPerChannel
from chvit.training import pretrain, train
from chvit.training.objectives.patches import draw_patches
from tests.data.plates import make_blobs
from tests.training.test_fast_run import SMALL, Stop, assert_same, how, plate

OPTIONS = SMALL | {"patch_size": 2, "hcs": "balanced", "keep_patches": 0.5}
PLAIN = {"accelerator": "cpu", "compile": False}
DINO = {"local_crops": 1, "local_size": 4, "prototypes": 8, "head_width": 8, "bottleneck": 4}


def attending(kind):
    return {"model_args": SMALL["model_args"] | {"attention": kind}}


@pytest.fixture
def embedded(monkeypatch):
    """For each call of the embedding: whether it trains, the patches that a plane gives, and the tokens' shape."""
    calls, real = [], PatchEmbedPerChannel.packed

    def packed(self, x, plan, positions, *rest, **keywords):
        tokens = real(self, x, plan, positions, *rest, **keywords)
        calls.append((self.training, positions.shape[-2] if plan.chosen is None else plan.chosen.shape[1], len(tokens)))
        return tokens

    monkeypatch.setattr(PatchEmbedPerChannel, "packed", packed)
    return calls


def test_each_channel_draws_its_own_patches_evenly():
    model, keep = chvit.channelvit_tiny(2, 2, img_size=8, depth=1), torch.ones(2000, 2, dtype=torch.bool)
    drawn = draw_patches(model, np.arange(2000, dtype=np.uint64), keep, 4000, 8, 0.25).numpy()
    assert drawn.shape == (4000, 4) and (np.diff(drawn) > 0).all() and (drawn[::2] == drawn[1::2]).all(1).mean() < 0.01
    assert np.abs(np.bincount(drawn.ravel()) / len(drawn) - 0.25).max() < 0.03


@pytest.mark.parametrize("kind", ["full", "axial", "isolated"])
def test_steps_have_one_total_and_validation_sees_every_patch(tmp_path, embedded, kind):
    train(plate(tmp_path), tmp_path / "run", **OPTIONS | PLAIN | attending(kind) | {"val_fraction": 0.25})
    assert {call[:2] for call in embedded} == {(True, 8), (False, 16)}
    assert len({call for call in embedded if call[0]}) == 1


def test_dinos_student_keeps_a_share_of_each_view_and_its_teacher_all(tmp_path, embedded):
    pretrain(plate(tmp_path), tmp_path / "run", **OPTIONS | PLAIN | DINO)
    assert {call[:2] for call in embedded} == {(True, 8), (True, 2), (False, 16)}


@pytest.mark.parametrize("kind", ["full", "isolated"])
def test_a_replayed_run_and_a_resumed_one_equal_the_plain_one(tmp_path, captures, kind):
    class Stopping:
        def on_train_epoch_end(self, objective, metrics):
            raise Stop

    manifest, options = plate(tmp_path), OPTIONS | attending(kind) | {"compile": False}
    plain = train(manifest, tmp_path / "plain", **options | {"cuda_graph": False})
    assert_same(train(manifest, tmp_path / "replayed", **options), plain)
    assert how(tmp_path / "replayed")["captured"]
    with suppress(Stop):
        train(manifest, tmp_path / "stopped", **options, callbacks=[Stopping()])
    assert_same(train(manifest, tmp_path / "stopped", resume=True), plain)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        (train, {"model": "vit_tiny"}, "needs a ChannelViT"),
        (pretrain, {"model": "vit_tiny"} | DINO, "needs a ChannelViT"),
        (train, {"patch_size": 8}, "has one patch"),
        (train, {"reconstruct": 0.5}, "hides patches itself"),
        (pretrain, {"method": "mae"}, "--method is mae"),
        (train, {"keep_patches": 50}, "--keep-patches is 50"),
    ],
)
def test_where_it_cannot_take_effect_it_is_refused(tmp_path, command, options, message):
    with pytest.raises(InputError, match=message):
        command(plate(tmp_path), tmp_path / "run", **OPTIONS | PLAIN | options)


def test_segmentation_refuses_it(tmp_path):
    with pytest.raises(InputError, match="segmentation needs every patch"):
        train(make_blobs(tmp_path, [(16, 16)] * 4)[1], tmp_path / "run", binary_masks=True, keep_patches=0.5)
