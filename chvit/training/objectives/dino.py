"""DINO (Caron et al., 2021): a student learns to predict, from any view, what its own moving average sees."""

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.data.augment import floats
from chvit.data.batch import Batch
from chvit.data.pipeline import Pipeline, Prepared
from chvit.models.layers.encoder import init_linear
from chvit.runs.schedules import Progress, cosine
from chvit.trained.model import RunPlan, TrainedModel
from chvit.training.objectives.base import Objective, count_tokens
from chvit.training.objectives.multicrop import GLOBAL_CROPS, Crop, MultiCrop, crop_features

_STUDENT_TEMPERATURE = 0.1
_CENTRE_MOMENTUM = 0.9


class PrototypeHead(nn.Module):
    """Features [N, D] -> the cosine of their projection with each prototype, float32 [N, K]."""

    def __init__(self, dim: int, hidden: int, bottleneck: int, prototypes: int) -> None:
        super().__init__()
        layers = nn.Linear(dim, hidden), nn.GELU(), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, bottleneck)
        self.mlp = nn.Sequential(*layers).apply(init_linear)
        self.prototypes = nn.Parameter(F.normalize(torch.randn(prototypes, bottleneck), dim=1))

    def forward(self, features: Tensor) -> Tensor:
        projected = F.normalize(self.mlp(features).float(), dim=1)
        with torch.autocast(features.device.type, enabled=False):  # a temperature of 0.04 magnifies rounding 25 times
            return F.linear(projected, F.normalize(self.prototypes, dim=1))


def cross_view_loss(targets: Tensor, log_student: Tensor) -> Tensor:
    """The mean cross-entropy of the teacher's [2, B, K] with the student's [V, B, K], over pairs of unlike views."""
    every_pair = (targets.sum(0) * log_student.sum(0)).sum(1)
    same_view = (targets * log_student[: len(targets)]).sum((0, 2))
    return (same_view - every_pair).mean() / (len(targets) * (len(log_student) - 1))


@dataclass(frozen=True)
class TeacherSchedule:
    """The temperature rises on a line from `start_temperature`; the momentum on a cosine to 1."""

    start_temperature: float
    temperature: float
    warmup_epochs: float
    momentum: float

    def temperature_at(self, progress: Progress) -> float:
        done = min(1.0, progress.epoch / self.warmup_epochs) if self.warmup_epochs else 1.0
        return self.start_temperature + done * (self.temperature - self.start_temperature)

    def momentum_at(self, progress: Progress) -> float:
        return cosine(self.momentum, 1.0, progress.fraction)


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

    def __init__(
        self,
        model: TrainedModel,
        head: PrototypeHead,
        crop: MultiCrop,
        schedule: TeacherSchedule,
        freeze_epochs: float,
        pipeline: Pipeline,
    ) -> None:
        super().__init__()
        self.student, self.student_head = model, head
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.teacher_head = copy.deepcopy(head).requires_grad_(False)
        self.crop, self.schedule, self.freeze_epochs = crop, schedule, freeze_epochs
        self.register_buffer("centre", torch.zeros(len(head.prototypes)))
        self._temperature = schedule.start_temperature
        self.pipeline, self.untraceable = pipeline, model.backbone.untraceable

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def tokens(self, batch: Batch) -> int:
        groups = self.crop.groups(self.student.framing.img_size)
        return sum(len(views) * count_tokens(self.student.backbone, batch.keep, size) for views, size in groups)

    def prepare(self, batch: Batch, progress: Progress | None = None) -> Inputs:
        if progress is not None:
            self._temperature = self.schedule.temperature_at(progress)
        prepared = self.pipeline.prepare(batch, self.training)
        planes = len(prepared.planes.pixels)
        return Inputs(
            prepared,
            self.crop.draw(batch.seeds, batch.keep.shape[1], batch.device),
            self.crop.plans(self.student, batch.keep, planes),
            # The teacher has a plan of its own, since the student's may lack channels that input dropout took.
            replace(self.crop, local_crops=0).plans(self.teacher, batch.keep, planes)[0],
            self.crop.drop_path(self.student, batch.seeds),
            floats(self._temperature, batch.device),
        )

    def forward(self, inputs: Inputs) -> dict[str, Tensor]:
        with torch.no_grad():
            planes = self.pipeline(inputs.batch)[0][0]
            stacks = self.crop.apply(inputs.crops, planes, inputs.batch.planes.slots, self.pipeline.size)
            cosines = self.teacher_head(crop_features(self.teacher, stacks[:1], [inputs.teacher_plan]))
            targets = ((cosines - self.centre) / inputs.temperature).softmax(1).unflatten(0, (GLOBAL_CROPS, -1))
        student = self.student_head(crop_features(self.student, stacks, inputs.plans, inputs.drop_path))
        log_student = (student / _STUDENT_TEMPERATURE).log_softmax(1).unflatten(0, (len(inputs.crops), -1))
        entropy = torch.special.entr(targets).sum(2).mean()
        return {"loss": cross_view_loss(targets, log_student), "teacher_entropy": entropy, "cosines": cosines.mean(0)}

    def frozen(self, progress: Progress) -> list[nn.Parameter]:
        return [self.student_head.prototypes] if progress.epoch < self.freeze_epochs else []

    @torch.no_grad()
    def after_step(self, outputs: dict[str, Tensor], progress: Progress) -> None:
        """The centre moves once per step, however the batch was shared out."""
        mean = outputs["cosines"]
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(mean)
        self.centre.lerp_(mean, 1 - _CENTRE_MOMENTUM)
        teacher, student = _floats(self.teacher, self.teacher_head), _floats(self.student, self.student_head)
        torch._foreach_lerp_(teacher, student, 1 - self.schedule.momentum_at(progress))

    def save(self, path: Path) -> None:
        self.teacher.save(path)


def _floats(*modules: nn.Module) -> list[Tensor]:
    """Weights, and the running statistics of batch norms."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return [tensor for tensor in tensors if tensor.is_floating_point()]
