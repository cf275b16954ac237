"""The rungs of the ladder, and chvit with each optimisation turned off in turn, as functions that run one step.

All start from the same weights and images. A round is one step per draw of `Bench.draws`. The plain rungs need one
draw for the whole batch. Balanced sampling deals the same counts out within a batch.
"""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import harness
import torch
import torch.nn.functional as F
from compiling import NotAsLabelled, surely_compiled
from harness import DEVICE, ON_GPU
from plain_model import PlainChannelViT
from torch import Tensor, nn
from workloads import Workload

import chvit

CLASSES, DROP_PATH = 160, 0.1
Step = Callable[[list[int]], Any]


def verify(step: dict[str, Any], **expected: bool) -> None:
    """Hold what the trainer's step says of itself, "compiled" and "captured", to the row's label."""
    if (found := {name: step[name] for name in expected}) != expected:
        raise NotAsLabelled(f"the step ran with {found}, and this row needs {expected}")


@dataclass(frozen=True)
class Setup:
    """One row of the table. On a CPU everything is float32.

    `trainer` takes the step of `chvit train`, which a GPU replays as a CUDA graph. `mode` is that of torch.compile.
    """

    ours: bool = False
    autocast: bool = True
    sdpa: bool = True
    compiled: bool = False
    mode: str | None = None
    balanced: bool = False
    trainer: bool = False
    trim: bool = True
    fused_adamw: bool = True
    checkpointing: bool = False
    pinned: str = ""


RUNGS = {
    "1 official, float32": Setup(autocast=False, sdpa=False, fused_adamw=False),
    "2 bfloat16": Setup(sdpa=False, fused_adamw=False),
    "3 SDPA": Setup(fused_adamw=False),
    "4 compiled": Setup(compiled=True),
    "5 chvit": Setup(ours=True, trainer=True, balanced=ON_GPU, compiled=ON_GPU),
}
# Eager chvit on the plain rungs' draws; each row below it differs from it in one thing.
EAGER = Setup(ours=True)
VARIANTS = {
    "chvit, eager": EAGER,
    "eager, last block whole": replace(EAGER, trim=False),
    "eager, AdamW not fused": replace(EAGER, fused_adamw=False),
    "eager, add + norm not fused": replace(EAGER, pinned="add_layer_norm=torch"),
    "eager, patch embedding not fused": replace(EAGER, pinned="patch_embed=torch"),
    "eager, attention by SDPA": replace(EAGER, pinned="varlen_attention=torch"),
    "eager, checkpointing": replace(EAGER, checkpointing=True),
    "eager, balanced": replace(EAGER, balanced=True),
    "balanced, compiled": replace(EAGER, balanced=True, compiled=True),
    "balanced, CUDA graph": replace(EAGER, balanced=True, trainer=True),
    "4 compiled, reduce-overhead": Setup(compiled=True, mode="reduce-overhead"),
}


class Bench:
    def __init__(self, workload: Workload) -> None:
        w = self.workload = workload
        torch.manual_seed(0)
        self.model = chvit.hcs_channelvit_small(
            w.patch, w.channels, img_size=w.side, embed_dim=w.dim, depth=w.depth, num_heads=w.heads, hcs=None,
            drop_path_rate=DROP_PATH,
        )  # fmt: skip
        self.head = nn.Linear(w.dim, CLASSES)
        shape = w.batch, w.channels, w.side, w.side
        self.images = harness.rotating(lambda: torch.randn(shape, device=DEVICE), 4 * torch.Size(shape).numel())
        self.labels = torch.randint(CLASSES, (w.batch,), device=DEVICE)
        # On a GPU, every channel count once, which is HCS's distribution exactly. A CPU has time for the mean alone.
        counts = range(1, w.channels + 1) if ON_GPU else [2 if w.patches > 500 else (w.channels + 1) // 2]
        self.draws = [sorted(torch.randperm(w.channels)[:count].tolist()) for count in counts]
        self._ids = {len(draw): torch.tensor(draw, device=DEVICE) for draw in self.draws}

    def flops(self, setup: Setup, training: bool) -> float:
        """Per image, as the plain model counts them."""
        counts = range(1, self.workload.channels + 1) if setup.balanced else [len(draw) for draw in self.draws]
        return (3 if training else 1) * self.workload.forward_flops(torch.tensor(counts)) / len(counts)

    @contextlib.contextmanager
    def step(self, setup: Setup, training: bool) -> Iterator[Step]:
        """One step of training or inference, of a model that has been checked against the plain one.

        It raises `NotAsLabelled`, at the latest on leaving, if the steps were not compiled or captured as `setup` says.
        """
        with mock.patch.dict(os.environ, {"CHVIT_BACKEND": setup.pinned} if setup.pinned else {}):
            model, head = self._build(setup), copy.deepcopy(self.head).to(DEVICE)
            autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=setup.autocast and ON_GPU)
            with autocast, torch.no_grad():
                ids = self._ids[len(self.draws[-1])]
                x = next(self.images)[:1, ids]
                got = model.eval()(x, channels=self.draws[-1]) if setup.ours else model.eval()(x, ids)
                harness.check_close(got, self._build(Setup()).eval()(x, ids))
            model.train(training)
            optimizer = chvit.adamw(nn.ModuleList([model, head]), 1e-5, fused=setup.fused_adamw or None)

            def loss(features: Tensor, labels: Tensor) -> Tensor:
                return F.cross_entropy(head(features), labels)

            if setup.trainer:
                dtype = torch.bfloat16 if ON_GPU else None
                step = chvit.GraphedStep(model, loss, optimizer, autocast=dtype, compile=setup.compiled)
                yield lambda draw: step(next(self.images), self.labels, mask=self._mask(draw, setup))
                state = {"compiled": step.compiled, "captured": step.captured}
                verify(state, compiled=setup.compiled, captured=ON_GPU)
                return
            features = self._features(model, setup)

            def plain_step(draw: list[int]) -> None:
                optimizer.zero_grad()
                with autocast, torch.set_grad_enabled(training):
                    value = loss(features(next(self.images), draw), self.labels)
                if training:
                    value.backward()
                    optimizer.step()

            yield plain_step

    def _build(self, setup: Setup) -> Any:
        w = self.workload
        if not setup.ours:
            plain = PlainChannelViT(w.side, w.patch, w.channels, w.dim, w.depth, w.heads, setup.sdpa, DROP_PATH)
            plain.load_state_dict(self.model.state_dict())
            return plain.to(DEVICE)
        model = copy.deepcopy(self.model).to(DEVICE)
        model.hcs = "balanced" if setup.balanced else None
        model.blocks.trim_last, model.grad_checkpointing = setup.trim, setup.checkpointing
        return model

    def _features(self, model: Any, setup: Setup) -> Callable[[Tensor, list[int]], Tensor]:
        """The model as a function of a batch with all channels, and of a draw."""

        def prepared(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return surely_compiled(function, dynamic=None, mode=setup.mode) if setup.compiled else function

        if not isinstance(model, PlainChannelViT):
            run = prepared(lambda x, plan: model(x, plan=plan))
            return lambda x, draw: run(x, model.plan(x, mask=self._mask(draw, setup)))
        # All blocks are one graph, so that each residual add fuses with the next norm. It serves every channel count.
        embed, encode = prepared(lambda x, ids: model.embed(x[:, ids], ids)), prepared(model.encode)

        def features(x: Tensor, draw: list[int]) -> Tensor:
            tokens = embed(x, self._ids[len(draw)])
            if setup.compiled and len(self.draws) > 1:
                torch._dynamo.maybe_mark_dynamic(tokens, 1)
            return encode(tokens)

        return features

    def _mask(self, draw: list[int], setup: Setup) -> Tensor | None:
        """None where the model draws its own channels."""
        w = self.workload
        return None if setup.balanced else torch.isin(torch.arange(w.channels), torch.tensor(draw)).expand(w.batch, -1)
