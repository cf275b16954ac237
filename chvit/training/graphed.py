"""A training step that never waits: fused AdamW, and the whole step as one CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from chvit.errors import InputError
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.layers.plan import Plan
from chvit_kernels.runtime import capturing

_WARM_UP_STEPS = 3


def adamw(model: nn.Module, lr: float = 5e-4, weight_decay: float = 0.04, **keywords: Any) -> torch.optim.AdamW:
    """Fused AdamW. Group 0 holds the weights, which decay; group 1 the biases and norms, which do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0.0},
    ]
    keywords.setdefault("fused", True)
    return torch.optim.AdamW(groups, lr=lr, **keywords)


class GraphedStep:
    """Forward, loss, backward and AdamW, replayed as one CUDA graph with a new channel draw each time.

    `model` is a ChannelViT with `hcs="balanced"` or None, compiled or not; `loss(features, *targets)` gives a scalar.
    `step(x, *targets, channels=None, mask=None)` trains on one batch and returns its loss, without waiting for it.

    The first steps run uncaptured, to choose backends and compile. So does a batch of another shape, and every step
    on a CPU. Changes to a group's `lr` and `weight_decay` take effect at once; any other setting causes a new capture.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        optimizer: torch.optim.AdamW,
        *,
        autocast: torch.dtype | None = torch.bfloat16,
        max_grad_norm: float | None = None,
    ) -> None:
        backbone = next((m for m in model.modules() if isinstance(m, ChannelVisionTransformer)), None)
        if backbone is None:
            raise InputError(f"model is a {type(model).__name__}; GraphedStep needs a ChannelVisionTransformer")
        if backbone.hcs not in ("balanced", None):
            raise InputError(f"the model has hcs={backbone.hcs!r}, whose shapes vary; a graph needs 'balanced' or None")
        if not isinstance(optimizer, torch.optim.AdamW) or not all(group["fused"] for group in optimizer.param_groups):
            raise InputError(f"optimizer is not a fused AdamW but {type(optimizer).__name__}; use chvit.adamw(model)")
        if autocast == torch.float16:
            raise InputError("autocast is float16, which needs loss scaling; GraphedStep needs bfloat16 or None")
        self._model, self._backbone, self._loss, self._optimizer = model, backbone, loss, optimizer
        self._autocast, self._max_grad_norm = autocast, max_grad_norm
        self._device = backbone.pos_embed.device
        self._rates = [torch.zeros((), device=self._device) for _ in optimizer.param_groups]
        self._shrinks = [torch.ones((), device=self._device) for _ in optimizer.param_groups]
        self._form: Any = None
        self._repeats = 0
        self._graph: tuple[Any, Callable[[], None], list[Tensor], Tensor] | None = None

    def __call__(self, x: Tensor, *targets: Tensor, channels: Any = None, mask: Any = None) -> Tensor:
        plan = self._backbone.plan(x, channels=channels, mask=mask)
        tensors = [*plan, *(tensor.to(self._device, non_blocking=True) for tensor in (x, *targets))]
        for group, rate, shrink in zip(self._optimizer.param_groups, self._rates, self._shrinks, strict=True):
            rate.fill_(group["lr"])
            shrink.fill_(1 - group["lr"] * group["weight_decay"])

        form = self._form_of(tensors)
        self._repeats, self._form = self._repeats + 1 if form == self._form else 0, form
        if self._graph is None or self._graph[0] != form:
            if self._repeats < _WARM_UP_STEPS or not _can_capture(self._device):
                return self._step(tensors)
            self._graph = None  # Free the old one first.
            static = [tensor.clone() for tensor in tensors]
            self._optimizer.zero_grad()
            replay, loss = _capture(lambda: self._step(static), self._device)
            self._graph = form, replay, static, loss
        _, replay, static, loss = self._graph
        for buffer, tensor in zip(static, tensors, strict=True):
            buffer.copy_(tensor, non_blocking=True)
        replay()
        return loss.clone()

    def _form_of(self, tensors: list[Tensor]) -> Any:
        """All that a capture freezes."""
        groups = self._optimizer.param_groups
        settings = [(group["betas"], group["eps"], group["weight_decay"] != 0) for group in groups]
        trained = [parameter.requires_grad for group in groups for parameter in group["params"]]
        # Loading a state dict into the optimizer replaces its state, tensors and all.
        return (
            [(t.shape, t.dtype) for t in tensors],
            settings,
            trained,
            self._backbone.training,
            id(self._optimizer.state),
        )

    def _step(self, tensors: list[Tensor]) -> Tensor:
        plan, (x, *targets) = Plan(*tensors[: len(Plan._fields)]), tensors[len(Plan._fields) :]
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, self._autocast, enabled=self._autocast is not None, cache_enabled=False):
            loss = self._loss(self._model(x, plan=plan), *targets)
        loss.backward()
        groups = [[p for p in group["params"] if p.grad is not None] for group in self._optimizer.param_groups]
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_([parameter for group in groups for parameter in group], self._max_grad_norm)
        # AdamW takes its weight decay as a Python number, which a graph would freeze; so decay is applied here.
        with torch.no_grad():
            for parameters, group, shrink in zip(groups, self._optimizer.param_groups, self._shrinks, strict=True):
                if parameters and group["weight_decay"]:
                    torch._foreach_mul_(parameters, shrink)
        with self._settings_on_device():
            self._optimizer.step()
        return loss.detach()

    @contextmanager
    def _settings_on_device(self) -> Iterator[None]:
        groups = self._optimizer.param_groups
        saved = [{key: group[key] for key in ("lr", "weight_decay", "capturable")} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, weight_decay=0.0, capturable=capturing())
        try:
            yield
        finally:
            for group, settings in zip(groups, saved, strict=True):
                group.update(settings)


def _can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def _capture(step: Callable[[], Tensor], device: torch.device) -> tuple[Callable[[], None], Tensor]:
    """Record `step` without running it: its replay, and the tensor into which each replay writes the loss."""
    graph = torch.cuda.CUDAGraph()
    # Thread-local, since a data loader's thread may be pinning memory meanwhile.
    with torch.cuda.device(device), torch.cuda.graph(graph, capture_error_mode="thread_local"):
        loss = step()
    return graph.replay, loss
