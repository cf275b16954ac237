from dataclasses import replace

import numpy as np
import pytest
import torch

from chvit.data.augment import Augmentation
from chvit.data.batch import Batch
from chvit.data.windows import Window
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.runs.trained import TrainedModel
from chvit.training.objectives.dino import Dino, PrototypeHead, TeacherSchedule, cross_view_loss
from chvit.training.objectives.multicrop import MultiCrop, crop_features
from chvit.training.schedules import Progress

CROP = MultiCrop(
    Augmentation(area=(0.4, 1)), local_crops=3, local_size=8, local_min_area=0.05, blur=1.0, brightness=0.4
)
SEEDS = np.array([11, 22, 33], np.uint64)
KEEP = torch.tensor([[False, True, False], [True, True, True], [True, False, True]])


def small(kind=ChannelVisionTransformer, **keywords):
    backbone = kind(16, 4, 3, embed_dim=16, depth=2, num_heads=2, **keywords)
    return TrainedModel(backbone, list("abc"), {"mean": [0.0] * 3, "std": [1.0] * 3}, {"img_size": 16})


@pytest.mark.parametrize("kind", [ChannelVisionTransformer, VisionTransformer])
def test_the_packed_pass_equals_one_pass_per_crop_size(kind):
    model, passes = small(kind).double(), []
    crops = [batch.double() for batch in CROP(torch.randn(3, 3, 16, 16), SEEDS, KEEP)]
    assert [tuple(batch.shape) for batch in crops] == [(6, 3, 16, 16), (9, 3, 8, 8)]
    model.backbone.blocks.register_forward_hook(lambda *_: passes.append(1))
    packed = crop_features(model, crops, SEEDS, KEEP)
    assert len(passes) == 1
    apart = torch.cat([model(crops[0], KEEP.repeat(2, 1)), model(crops[1], KEEP.repeat(3, 1))])
    torch.testing.assert_close(packed, apart, rtol=0, atol=1e-12)
    direction, weights = torch.randn_like(packed), list(model.parameters())
    gradients = [torch.autograd.grad(features, weights, direction) for features in (packed, apart)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


def test_views_differ_and_depend_on_their_own_seed_alone():
    images = torch.randn(3, 3, 16, 16) * KEEP[..., None, None]
    for whole, alone in zip(CROP(images, SEEDS, KEEP), CROP(images[2:], SEEDS[2:], KEEP[2:]), strict=True):
        torch.testing.assert_close(whole[2::3], alone)
        assert not torch.allclose(alone[0], alone[1]) and not alone[:, 1].any()


def test_local_views_cover_less_than_global_ones():
    plain = replace(CROP, augment=Augmentation("none", "none", (0.4, 1), 0), blur=0, brightness=0, local_size=64)
    ramp, seeds = torch.linspace(0, 1, 64).expand(50, 1, 64, 64), np.arange(50, dtype=np.uint64)
    wide, near = (v.amax((1, 2, 3)) - v.amin((1, 2, 3)) for v in plain(ramp, seeds, torch.ones(50, 1, dtype=bool)))
    assert 0.05**0.5 - 0.02 < near.min() < near.max() < 0.4**0.5 + 1e-3 < wide.min() + 0.02 < wide.max()


def test_blur_smooths_and_keeps_the_level():
    still = replace(CROP, augment=Augmentation("none", "none", (1, 1), 0), local_crops=0, blur=2.0, brightness=0)
    images = 5 + torch.randn(40, 2, 16, 16)
    (views,) = still(images, np.arange(40, dtype=np.uint64), torch.ones(40, 2, dtype=bool))
    assert views[:40].std() < 0.7 and 0.9 < views[40:].std() < 1.05  # the second view is seldom blurred
    assert views.mean().item() == pytest.approx(5, abs=0.05)


def test_brightness_changes_all_channels_alike():
    lit = replace(CROP, augment=Augmentation("none", "none", (1, 1), 0), local_crops=0, blur=0)
    ramp = torch.tensor([0.0, 1.0]).expand(50, 3, 2, 2)
    (views,) = lit(ramp, np.arange(50, dtype=np.uint64), torch.ones(50, 3, dtype=bool))
    assert torch.equal(views[:, 0], views[:, 2])
    for change in views[..., 0], views.diff() - 1:
        assert -0.4 <= change.min() < -0.3 and 0.3 < change.max() <= 0.4


def test_the_loss_is_the_mean_over_pairs_of_unlike_views():
    targets, log_student = torch.randn(2, 3, 7).softmax(2), torch.randn(5, 3, 7).log_softmax(2)
    pairs = [-(targets[t] * log_student[s]).sum(1).mean() for t in range(2) for s in range(5) if s != t]
    torch.testing.assert_close(cross_view_loss(targets, log_student), torch.stack(pairs).mean())


def test_the_schedules_are_the_papers():
    schedule = TeacherSchedule(0.04, 0.07, 30, 0.996)
    temperatures = [schedule.temperature_at(Progress(10 * epoch, 10, 100)) for epoch in (0, 15, 30, 99)]
    assert temperatures == pytest.approx([0.04, 0.055, 0.07, 0.07])
    assert [schedule.momentum_at(Progress(step, 1, 101)) for step in (0, 50, 100)] == pytest.approx([0.996, 0.998, 1])


@pytest.mark.parametrize("step, frozen", [(0, True), (5, False)])
def test_a_step_moves_the_centre_and_the_teacher_by_their_averages(step, frozen):
    schedule, progress = TeacherSchedule(0.04, 0.07, 3, 0.8), Progress(step, 5, 4)
    dino = Dino(small(drop_path_rate=0.5), PrototypeHead(16, 8, 4, 10), CROP, schedule, 1).train()
    pixels = np.random.default_rng(0).normal(size=(3, 3, 16, 16)).astype(np.float32)
    batch = Batch([Window([(c, p, None) for c, p in enumerate(image)], 0, 0, 16) for image in pixels], 3, seeds=SEEDS)
    cosines = dino.teacher_head(dino.teacher(CROP(torch.from_numpy(pixels), SEEDS, batch.keep)[0]))
    before = {name: value.clone() for name, value in dino.state_dict().items()}

    metrics = dino(batch, progress)
    entropy = torch.special.entr((cosines / schedule.temperature_at(progress)).softmax(1)).sum(1).mean()
    torch.testing.assert_close(metrics["teacher_entropy"], entropy)
    metrics["loss"].backward()
    dino.before_step(progress)
    dino.make_optimizer().step()
    dino.after_step(progress)

    after, momentum = dino.state_dict(), schedule.momentum_at(progress)
    torch.testing.assert_close(dino.centre, 0.1 * cosines.mean(0))
    for name in (name for name in after if name.startswith("teacher")):
        student = name.replace("teacher", "student")
        torch.testing.assert_close(
            after[name], momentum * before[name] + (1 - momentum) * after[student], atol=2e-7, rtol=1e-6
        )
        assert torch.equal(after[student], before[student]) == (frozen and name.endswith("prototypes")), name
