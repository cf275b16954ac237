"""DINO (Caron et al., 2021): a student learns to predict, from any view, what its own moving average sees."""

import copy
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.data.augment import Augmentation, floats
from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline, Prepared
from chvit.models.layers.encoder import init_linear
from chvit.runs.schedules import Progress, cosine
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.config import PretrainConfig
from chvit.training.objectives.base import Objective, count_tokens
from chvit.training.objectives.multicrop import GLOBAL_CROPS, Crop, MultiCrop, crop_features, views_plan
from chvit.training.objectives.patches import check_share

_STUDENT_TEMPERATURE = 0.1
_CENTRE_MOMENTUM = 0.9


class PrototypeHead(nn.Module):
    """Features [N, D] -> the cosine of their projection with each prototype, float32 [N, K]."""

    def __init__(self, dim: int, config: PretrainConfig) -> None:
        super().__init__()
        hidden, bottleneck = config.head_width, config.bottleneck
        layers = nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        self.mlp = nn.Sequential(*layers).apply(init_linear)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(config.prototypes, bottleneck), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        projected = F.normalize(self.mlp(features).float(), dim=1)
        with torch.autocast(features.device.type, enabled=False):  # a temperature of 0.04 magnifies rounding 25 times
            return F.linear(projected, F.normalize(self.prototypes, dim=1))


def cross_view_loss(targets: Tensor, log_student: Tensor) -> Tensor:
    """The mean cross-entropy of the teacher's [2, B, K] with the student's [V, B, K], over pairs of unlike views."""
    every_pair = (targets.sum(0) * log_student.sum(0)).sum(1)
    same_view = (targets * log_student[: len(targets)]).sum((0, 2))
    return (same_view - every_pair).mean() / (len(targets) * (len(log_student) - 1))


def teacher_schedule(config: PretrainConfig, progress: Progress) -> tuple[float, float]:
    """The teacher's temperature, which rises on a line, and its momentum, which rises on a cosine to 1."""
    assert config.teacher_momentum is not None
    start, warmup = config.start_teacher_temperature, config.teacher_warmup_epochs
    done = min(1.0, progress.epoch / warmup) if warmup else 1.0
    return start + done * (config.teacher_temperature - start), cosine(config.teacher_momentum, 1.0, progress.fraction)


class Inputs(NamedTuple):
    batch: Prepared
    crops: list[Crop]
    plans: list[RunPlan]
    teacher_plan: RunPlan
    drop_path: Tensor | None
    temperature: Tensor


class Dino(Objective):
    """The teacher is the model that is saved. The prototypes stay as they are for `freeze_epochs`."""

    centre: Tensor

    def __init__(self, model: TrainedModel, pipeline: Pipeline, augment: Augmentation, config: PretrainConfig) -> None:
        super().__init__()
        check_share(model.backbone, pipeline.size, config.keep_patches)
        self.student, self.student_head = model, PrototypeHead(model.backbone.num_features, config)
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.teacher_head = copy.deepcopy(self.student_head).requires_grad_(False)
        self.pipeline, self.crop, self.config = pipeline, MultiCrop(augment, config), config
        self.register_buffer("centre", torch.zeros(config.prototypes))
        self._temperature = config.start_teacher_temperature

    @property
    def model(self) -> TrainedModel:  # type: ignore[override]
        return self.teacher

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def tokens(self, batch: Batch) -> int:
        backbone, groups = self.student.backbone, self.crop.groups(self.student.framing.img_size)
        return sum(
            len(own) * count_tokens(backbone, batch.keep, size, self.config.keep_patches) for own, size in groups
        )

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Inputs:
        if progress is not None:
            self._temperature, _ = teacher_schedule(self.config, progress)
        prepared = self.pipeline.prepare(batch, self.training)
        planes = len(prepared.pixels)
        return Inputs(
            prepared,
            self.crop.draw(batch.seeds, batch.keep.shape[1], batch.device),
            self.crop.plans(self.student, batch, planes, self.pipeline.size),
            # The teacher has a plan of its own, since the student's may lack channels that input dropout took.
            views_plan(self.teacher, batch.keep, planes, GLOBAL_CROPS, self.pipeline.size),
            self.crop.drop_path(self.student, batch.seeds),
            floats(self._temperature, batch.device),
        )

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        with torch.no_grad():
            planes = self.pipeline(inputs.batch)[0][0]
            stacks = self.crop.apply(inputs.crops, planes, inputs.batch.slots, self.pipeline.size)
            cosines = self.teacher_head(crop_features(self.teacher, stacks[:1], [inputs.teacher_plan]))
            targets = ((cosines - self.centre) / inputs.temperature).softmax(1).unflatten(0, (GLOBAL_CROPS, -1))
        student = self.student_head(crop_features(self.student, stacks, inputs.plans, inputs.drop_path))
        log_student = (student / _STUDENT_TEMPERATURE).log_softmax(1).unflatten(0, (len(inputs.crops), -1))
        entropy = torch.special.entr(targets).sum(2).mean()
        return {"loss": cross_view_loss(targets, log_student), "teacher_entropy": entropy, "cosines": cosines.mean(0)}

    def frozen(self, progress: Progress) -> list[nn.Parameter]:
        return [self.student_head.prototypes] if progress.epoch < self.config.freeze_epochs else []

    @torch.no_grad()
    def after_step(self, outputs: dict[str, Tensor], progress: Progress) -> None:
        """The centre moves once per step, however the batch was shared out."""
        mean = outputs["cosines"]
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(mean)
        self.centre.lerp_(mean, 1 - _CENTRE_MOMENTUM)
        teacher, student = _floats(self.teacher, self.teacher_head), _floats(self.student, self.student_head)
        torch._foreach_lerp_(teacher, student, 1 - teacher_schedule(self.config, progress)[1])


def _floats(*modules: nn.Module) -> list[Tensor]:
    """Weights, and the running statistics of batch norms."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return [tensor for tensor in tensors if tensor.is_floating_point()]
