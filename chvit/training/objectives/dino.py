"""DINO (Caron et al., 2021): a student learns to predict, from any view, what its own moving average sees."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from chvit.data.batch import Batch
from chvit.models.layers.encoder import init_linear
from chvit.runs.trained import TrainedModel
from chvit.training.objectives.base import Objective
from chvit.training.objectives.multicrop import GLOBAL_CROPS, MultiCrop, crop_features
from chvit.training.schedules import Progress, cosine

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


class Dino(Objective):
    """The teacher is the model that is saved. The prototypes stay as they are for `freeze_epochs`."""

    centre: Tensor

    def __init__(
        self, model: TrainedModel, head: PrototypeHead, crop: MultiCrop, schedule: TeacherSchedule, freeze_epochs: float
    ) -> None:
        super().__init__()
        self.student, self.student_head = model, head
        self.teacher = copy.deepcopy(model).requires_grad_(False).eval()
        self.teacher_head = copy.deepcopy(head).requires_grad_(False)
        self.crop, self.schedule, self.freeze_epochs = crop, schedule, freeze_epochs
        self.register_buffer("centre", torch.zeros(len(head.prototypes)))
        self._temperature = schedule.start_temperature
        # This rank's share of the step's mean. The centre moves once per step, however the batch is shared out.
        self._step_means: list[Tensor] = []

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.teacher.eval()
        return self

    def forward(self, batch: Batch, progress: Progress) -> dict[str, Tensor]:
        self._temperature = self.schedule.temperature_at(progress)
        loss, cosines, targets = self._distil(batch)
        self._step_means.append(cosines.mean((0, 1)) * batch.share)
        return {"loss": loss, "teacher_entropy": torch.special.entr(targets).sum(2).mean()}

    def _distil(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The loss, and the teacher's cosines and probabilities, each [2, B, K]."""
        with torch.no_grad():
            crops = self.crop(self.student.images(batch), batch.seeds, batch.keep)
            cosines = self.teacher_head(crop_features(self.teacher, crops[:1], batch.seeds, batch.keep))
            cosines = cosines.unflatten(0, (GLOBAL_CROPS, len(batch)))
            targets = ((cosines - self.centre) / self._temperature).softmax(2)
        student = self.student_head(crop_features(self.student, crops, batch.seeds, batch.keep))
        log_student = (student / _STUDENT_TEMPERATURE).log_softmax(1).unflatten(0, (-1, len(batch)))
        return cross_view_loss(targets, log_student), cosines, targets

    def before_step(self, progress: Progress) -> None:
        if progress.epoch < self.freeze_epochs:
            self.student_head.prototypes.grad = None

    @torch.no_grad()
    def after_step(self, progress: Progress) -> None:
        mean, self._step_means = torch.stack(self._step_means).sum(0), []
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(mean)
        self.centre.lerp_(mean, 1 - _CENTRE_MOMENTUM)
        teacher, student = _floats(self.teacher, self.teacher_head), _floats(self.student, self.student_head)
        torch._foreach_lerp_(teacher, student, 1 - self.schedule.momentum_at(progress))

    def tally(self, batch: Batch) -> Tensor:
        loss = self._distil(batch)[0].double()
        return len(batch) * torch.stack([torch.ones_like(loss), loss])

    def scores(self, tally: Tensor) -> dict[str, float]:
        return {"loss": float(tally[1] / tally[0])}

    def save(self, path: Path) -> None:
        self.teacher.save(path)


def _floats(*modules: nn.Module) -> list[Tensor]:
    """Weights, and the running statistics of batch norms."""
    tensors = (tensor for module in modules for tensor in (*module.parameters(), *module.buffers()))
    return [tensor for tensor in tensors if tensor.is_floating_point()]
