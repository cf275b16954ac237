from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from chvit.data.augment import Augmentation
from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline
from chvit.data.windows import Window
from chvit.models.baselines.vit import VisionTransformer
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.runs.schedules import Progress
from chvit.step import Part, Step, adamw
from chvit.trained.model import TrainedModel
from chvit.training.config import PretrainConfig
from chvit.training.objectives.dino import Dino, cross_view_loss, teacher_schedule
from chvit.training.objectives.multicrop import MultiCrop, crop_features, views_plan

CONFIG = PretrainConfig(local_crops=3, local_size=8, blur=1.0, head_width=8, bottleneck=4, prototypes=10)
CROP = MultiCrop(Augmentation(area=(0.4, 1)), CONFIG)
SEEDS = np.array([11, 22, 33], np.uint64)
KEEP = torch.tensor([[False, True, False], [True, True, True], [True, False, True]])


def small(kind=ChannelVisionTransformer, **keywords):
    backbone = kind(16, 4, 3, embed_dim=16, depth=2, num_heads=2, **keywords)
    return TrainedModel(backbone, list("abc"), {"mean": [0.0] * 3, "std": [1.0] * 3}, {"img_size": 16})


def views(crop, images, seeds):
    """Images [B, C, S, S] as a batch for each size of view."""
    planes, channels = images.flatten(0, 1), images.shape[1]
    stacks = crop.apply(crop.draw(seeds, channels, images.device), planes, torch.arange(len(planes)), images.shape[2])
    return [stack.unflatten(0, (-1, channels)) for stack in stacks]


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("kind", [ChannelVisionTransformer, VisionTransformer])
def test_the_packed_pass_equals_one_pass_per_crop_size(kind, padding):
    model, passes = small(kind).double(), []
    crops = [batch.double() for batch in views(CROP, torch.randn(3, 3, 16, 16), SEEDS)]
    assert [tuple(batch.shape) for batch in crops] == [(6, 3, 16, 16), (9, 3, 8, 8)]
    model.backbone.blocks.register_forward_hook(lambda *_: passes.append(1))
    kept = [batch.unflatten(0, (-1, 3))[:, KEEP] for batch in crops]
    stacks = [F.pad(planes, (0, 0, 0, 0, 0, padding), value=torch.nan).flatten(0, 1) for planes in kept]
    packed = crop_features(model, stacks, [views_plan(model, KEEP, 6 + padding, *own) for own in ((2, 16), (3, 8))])
    assert len(passes) == 1
    apart = torch.cat([model(crops[0], KEEP.repeat(2, 1)), model(crops[1], KEEP.repeat(3, 1))])
    torch.testing.assert_close(packed, apart, rtol=0, atol=1e-12)
    direction, weights = torch.randn_like(packed), list(model.parameters())
    gradients = [torch.autograd.grad(features, weights, direction) for features in (packed, apart)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-10)


def test_views_differ_and_depend_on_their_own_seed_alone():
    images = torch.randn(3, 3, 16, 16)
    for whole, alone in zip(views(CROP, images, SEEDS), views(CROP, images[2:], SEEDS[2:]), strict=True):
        torch.testing.assert_close(whole[2::3], alone)
        assert not torch.allclose(alone[0], alone[1])


def test_local_views_cover_less_than_global_ones():
    plain = MultiCrop(Augmentation("none", "none", (0.4, 1), 0), replace(CONFIG, blur=0, brightness=0, local_size=64))
    ramp, seeds = torch.linspace(0, 1, 64).expand(50, 1, 64, 64), np.arange(50, dtype=np.uint64)
    wide, near = (v.amax((1, 2, 3)) - v.amin((1, 2, 3)) for v in views(plain, ramp, seeds))
    assert 0.05**0.5 - 0.02 < near.min() < near.max() < 0.4**0.5 + 1e-3 < wide.min() + 0.02 < wide.max()


def test_blur_smooths_and_keeps_the_level():
    still = MultiCrop(Augmentation("none", "none", (1, 1), 0), replace(CONFIG, local_crops=0, blur=2.0, brightness=0))
    images = 5 + torch.randn(40, 2, 16, 16)
    (out,) = views(still, images, np.arange(40, dtype=np.uint64))
    assert out[:40].std() < 0.7 and 0.9 < out[40:].std() < 1.05  # the second view is seldom blurred
    assert out.mean().item() == pytest.approx(5, abs=0.05)


def test_brightness_changes_all_channels_alike():
    lit = MultiCrop(Augmentation("none", "none", (1, 1), 0), replace(CONFIG, local_crops=0, blur=0))
    ramp = torch.tensor([0.0, 1.0]).expand(50, 3, 2, 2)
    (out,) = views(lit, ramp, np.arange(50, dtype=np.uint64))
    assert torch.equal(out[:, 0], out[:, 2])
    for change in out[..., 0], out.diff() - 1:
        assert -0.4 <= change.min() < -0.3 and 0.3 < change.max() <= 0.4


def test_the_loss_is_the_mean_over_pairs_of_unlike_views():
    targets, log_student = torch.randn(2, 3, 7).softmax(2), torch.randn(5, 3, 7).log_softmax(2)
    pairs = [-(targets[t] * log_student[s]).sum(1).mean() for t in range(2) for s in range(5) if s != t]
    torch.testing.assert_close(cross_view_loss(targets, log_student), torch.stack(pairs).mean())


def test_the_schedules_are_the_papers():
    config = replace(CONFIG, teacher_warmup_epochs=30, teacher_momentum=0.996)
    temperatures = [teacher_schedule(config, Progress(10 * epoch, 10, 100))[0] for epoch in (0, 15, 30, 99)]
    assert temperatures == pytest.approx([0.04, 0.055, 0.07, 0.07])
    momenta = [teacher_schedule(config, Progress(step, 1, 101))[1] for step in (0, 50, 100)]
    assert momenta == pytest.approx([0.996, 0.998, 1])


@pytest.mark.parametrize("step, frozen", [(0, True), (5, False)])
def test_a_step_moves_the_centre_and_the_teacher_by_their_averages(step, frozen):
    config, progress = replace(CONFIG, teacher_warmup_epochs=3, teacher_momentum=0.8), Progress(step, 5, 4)
    model, (temperature, momentum) = small(drop_path_rate=0.5), teacher_schedule(config, progress)
    dino = Dino(model, Pipeline(model.statistics.table(), 16), CROP.augment, config).train()
    pixels = np.random.default_rng(0).normal(size=(3, 3, 16, 16)).astype(np.float32)
    batch = Batch([Window([(c, p, None) for c, p in enumerate(image)], 0, 0, 16) for image in pixels], 3, seeds=SEEDS)
    cosines = dino.teacher_head(dino.teacher(views(CROP, torch.from_numpy(pixels), SEEDS)[0]))
    before = {name: value.clone() for name, value in dino.state_dict().items()}

    step = Step(dino, adamw(dino), autocast=None, max_grad_norm=None, compile=False, cuda_graph=False)
    metrics = step.run([Part(1.0, dino.prepare(batch, progress))], dino.frozen(progress))
    entropy = torch.special.entr((cosines / temperature).softmax(1)).sum(1).mean()
    torch.testing.assert_close(metrics["teacher_entropy"], entropy)
    dino.after_step(metrics, progress)

    after = dino.state_dict()
    torch.testing.assert_close(dino.centre, 0.1 * cosines.mean(0))
    for name in (name for name in after if name.startswith("teacher")):
        student = name.replace("teacher", "student")
        torch.testing.assert_close(
            after[name], momentum * before[name] + (1 - momentum) * after[student], atol=2e-7, rtol=1e-6
        )
        assert torch.equal(after[student], before[student]) == (frozen and name.endswith("prototypes")), name
