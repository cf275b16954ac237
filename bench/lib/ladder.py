"""The rungs of the ladder, and chvit with each optimisation turned off in turn, as functions that run one step.

All start from the same weights and images. A round is one step per draw of `Bench.draws`. The plain rungs need one
draw for the whole batch. Balanced sampling deals the same counts out within a batch.
"""

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import torch
import torch._inductor
import torch.nn.functional as F
from lib import harness
from lib.compiling import NotAsLabelled, surely_compiled
from lib.harness import DEVICE, ON_GPU
from lib.plain_model import PlainChannelViT
from lib.workloads import Workload
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import chvit

CLASSES, DROP_PATH = 160, 0.1
Step = Callable[[list[int]], Any]
Features = Callable[[Tensor, list[int]], Tensor]  # of a batch with all channels, and a draw


@dataclass(frozen=True)
class Setup:
    """One row of the table. On a CPU everything is float32.

    `trainer` takes the step of `chvit train`, and `from_files` the command itself. `mode` is that of torch.compile,
    and `descent` lets it tune its elementwise kernels by coordinate descent, if that is part of the mode.
    With `hcs`, the model draws its own channels. `trim` cuts the last block down to CLS. With `half`, the
    trainer's step encodes half of each plane's patches.
    """

    ours: bool = False
    autocast: bool = True
    sdpa: bool = True
    compiled: bool = False
    mode: str | None = None
    descent: bool = False
    hcs: str | None = None
    trainer: bool = False
    from_files: bool = False
    trim: bool = False
    half: bool = False
    fused_adamw: bool = True
    checkpointing: bool = False
    pinned: str = ""

    @property
    def captured(self) -> bool:
        return ON_GPU and (self.trainer or self.mode in ("reduce-overhead", "max-autotune"))

    @property
    def compiler_options(self) -> dict[str, Any]:
        options = torch._inductor.list_mode_options(self.mode or "default")
        return options if self.descent else options | {"coordinate_descent_tuning": False}

    def verify(self, compiled: bool, captured: bool) -> None:
        """Hold the way that the steps ran to this row's label."""
        if (compiled, captured) != (self.compiled, self.captured):
            raise NotAsLabelled(f"the step ran with {compiled=} and {captured=}, unlike its label")


SWAPPED, PEER, TRIMMED = "swapped import", "4 compiled", "4 trimmed, reduce-overhead"
OURS, FROM_FILES, HALF = "5 chvit", "chvit train, from files", "half the patches"
# Eager chvit on the plain rungs' draws.
EAGER = Setup(ours=True, trim=True)
_TRAINER = replace(EAGER, trainer=True, hcs="balanced" if ON_GPU else None, compiled=ON_GPU)
# The rows that need no compiler come first, and the longest compilation last.
RUNGS = {
    "1 official, float32": Setup(autocast=False, sdpa=False, fused_adamw=False),
    "2 bfloat16": Setup(sdpa=False, fused_adamw=False),
    "3 SDPA": Setup(fused_adamw=False),
    SWAPPED: replace(EAGER, hcs="batch", fused_adamw=False),
    OURS: _TRAINER,
    PEER: Setup(compiled=True),
    f"{PEER}, reduce-overhead": Setup(compiled=True, mode="reduce-overhead"),
    TRIMMED: Setup(compiled=True, mode="reduce-overhead", trim=True),
    FROM_FILES: replace(_TRAINER, from_files=True),
    f"{PEER}, autotuned products": Setup(compiled=True, mode="max-autotune"),
}
VARIANTS = {
    HALF: replace(_TRAINER, half=True),
    "chvit, eager": EAGER,
    "eager, last block whole": replace(EAGER, trim=False),
    "eager, AdamW not fused": replace(EAGER, fused_adamw=False),
    "eager, add + norm not fused": replace(EAGER, pinned="add_layer_norm=torch"),
    "eager, patch embedding not fused": replace(EAGER, pinned="patch_embed=torch"),
    "eager, attention by SDPA": replace(EAGER, pinned="varlen_attention=torch"),
    "eager, checkpointing": replace(EAGER, checkpointing=True),
    "eager, balanced": replace(EAGER, hcs="balanced"),
    "balanced, CUDA graph": replace(EAGER, hcs="balanced", trainer=True),
    "balanced, compiled": replace(EAGER, hcs="balanced", compiled=True),
    # Coordinate descent compiles one candidate after another, for minutes.
    f"{PEER}, max-autotune": Setup(compiled=True, mode="max-autotune", descent=True),
    f"{PEER}, max-autotune-no-cudagraphs": Setup(compiled=True, mode="max-autotune-no-cudagraphs", descent=True),
}


def setups(training: bool) -> dict[str, Setup]:
    """Every row by name. Inference draws no channels, so there chvit takes the plain rungs' draws."""
    if training:
        return RUNGS | VARIANTS
    plain = {name: setup for name, setup in RUNGS.items() if not setup.ours}
    return plain | {OURS: replace(EAGER, compiled=ON_GPU)}


def absent(setup: Setup, compiles: bool) -> str | None:
    """Why a row is left out on a CPU."""
    if ON_GPU:
        return None
    if setup == RUNGS["2 bfloat16"] or setup.hcs == "balanced" or setup.pinned or setup.mode:
        return "it differs from the other rows only on a GPU"
    if setup.compiled and not compiles:
        return "compiling for a CPU takes minutes; add --compile"
    return None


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

    def flops(self, setup: Setup, training: bool) -> float:
        """Per image, as the plain model counts them."""
        counts = range(1, self.workload.channels + 1) if setup.hcs == "balanced" else list(map(len, self.draws))
        planes = torch.tensor(counts) / (2 if setup.half else 1)
        return (3 if training else 1) * self.workload.forward_flops(planes) / len(counts)

    def check(self, setup: Setup) -> None:
        """Hold this row's model, uncompiled, to the plain one on an image."""
        x, draw = next(self.images)[:1], self.draws[-1]
        with _pinned(setup), _autocast(setup), torch.no_grad():
            model, plain = self._build(setup).eval(), self._build(Setup()).eval()
            if setup.ours:
                got = model(x[:, draw], channels=draw)
            else:
                got = self._plain(model, setup, lambda function: function)(x, draw)
            harness.check_close(got, plain(x[:, draw], torch.tensor(draw, device=DEVICE)))

    @contextlib.contextmanager
    def step(self, setup: Setup, training: bool) -> Iterator[Step]:
        """One step of training or inference.

        It raises `NotAsLabelled`, at the latest on leaving, if the steps were not compiled or captured as `setup` says.
        """
        with _pinned(setup):
            model, head = self._build(setup).train(training), copy.deepcopy(self.head).to(DEVICE)
            optimizer = chvit.adamw(nn.ModuleList([model, head]), 1e-5, fused=setup.fused_adamw or None)

            def loss(features: Tensor, labels: Tensor) -> Tensor:
                return F.cross_entropy(head(features), labels)

            if setup.trainer:
                dtype = torch.bfloat16 if ON_GPU else None
                step = chvit.GraphedStep(model, loss, optimizer, autocast=dtype, compile=setup.compiled)
                yield lambda draw: step(
                    next(self.images), self.labels, mask=self._mask(draw, setup), patches=self._patches(setup)
                )
                setup.verify(step.compiled, step.captured)
                return

            def prepared(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
                return surely_compiled(function, None, setup.compiler_options) if setup.compiled else function

            features = (self._ours if setup.ours else self._plain)(model, setup, prepared)

            def plain_step(draw: list[int]) -> None:
                optimizer.zero_grad()
                with _autocast(setup), torch.set_grad_enabled(training):
                    value = loss(features(next(self.images), draw), self.labels)
                if training:
                    value.backward()
                    optimizer.step()

            yield plain_step
            if setup.captured:  # Inductor leaves out a graph with no more than a log line.
                passes = 2 if training else 1
                setup.verify(setup.compiled, all(_replays(plain_step, draw) >= passes for draw in self.draws))

    def _build(self, setup: Setup) -> Any:
        w = self.workload
        if not setup.ours:
            plain = PlainChannelViT(w.side, w.patch, w.channels, w.dim, w.depth, w.heads, setup.sdpa, DROP_PATH)
            plain.load_state_dict(self.model.state_dict())
            return plain.to(DEVICE)
        model = copy.deepcopy(self.model).to(DEVICE)
        model.hcs, model.blocks.trim_last, model.grad_checkpointing = setup.hcs, setup.trim, setup.checkpointing
        return model

    def _plain(self, model: PlainChannelViT, setup: Setup, prepared: Callable[..., Any]) -> Features:
        ids = {len(draw): torch.tensor(draw, device=DEVICE) for draw in self.draws}
        if not setup.compiled:
            return lambda x, draw: model(x[:, ids[len(draw)]], ids[len(draw)])
        # The whole model is one graph, so that each residual add fuses with the next norm. It serves every draw.
        patches = {count: model.number_patches(one) for count, one in ids.items()}
        for one in patches.values() if len(patches) > 1 else ():
            torch._dynamo.maybe_mark_dynamic(one, 0)
        run = prepared(lambda x, drawn: model.encode(model.embed_patches(x, drawn), setup.trim))
        return lambda x, draw: run(x, patches[len(draw)])

    def _ours(self, model: Any, setup: Setup, prepared: Callable[..., Any]) -> Features:
        if setup.hcs != "batch":
            run = prepared(lambda x, plan: model(x, plan=plan))
            varying = setup.compiled and not setup.hcs and len(self.draws) > 1

            def planned(x: Tensor, draw: list[int]) -> Tensor:
                plan = model.plan(x, mask=self._mask(draw, setup))
                for leaf in tree_leaves(plan) if varying else ():
                    if isinstance(leaf, Tensor) and leaf.dim():
                        torch._dynamo.maybe_mark_dynamic(leaf, 0)
                return run(x, plan)

            return planned
        seeds = {len(draw): self._seed_that_draws(len(draw)) for draw in self.draws}
        extra_tokens = {"channels": torch.arange(self.workload.channels)}

        def as_in_the_readme(x: Tensor, draw: list[int]) -> Tensor:
            torch.default_generator.manual_seed(seeds[len(draw)])
            return model(x, extra_tokens)

        return as_in_the_readme

    def _seed_that_draws(self, count: int) -> int:
        """So that a model which draws for itself does the work of the plain rungs, step for step."""
        seeds = itertools.count()
        return next(s for s in seeds if self.workload.draw("batch", torch.Generator().manual_seed(s))[0].sum() == count)

    def _patches(self, setup: Setup) -> Tensor | None:
        w = self.workload
        return torch.rand(w.batch, w.channels, w.patches).topk(w.patches // 2).indices.sort()[0] if setup.half else None

    def _mask(self, draw: list[int], setup: Setup) -> Tensor | None:
        """None where the model draws its own channels."""
        w = self.workload
        return None if setup.hcs else torch.isin(torch.arange(w.channels), torch.tensor(draw)).expand(w.batch, -1)


def _pinned(setup: Setup) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.dict(os.environ, CHVIT_BACKEND=setup.pinned) if setup.pinned else contextlib.nullcontext()


def _autocast(setup: Setup) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=setup.autocast and ON_GPU)


def _replays(step: Step, draw: list[int]) -> int:
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay) as counted:
        step(draw)
    return counted.call_count
