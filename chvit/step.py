"""The one training step: forward, backward, clipping and AdamW; compiled, and replayed as a CUDA graph.

The commands use `Step`, and `GraphedStep` offers it to a loop of your own.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from chvit.compiling import Compiled, summary
from chvit.errors import InputError
from chvit.models.channelvit.model import ChannelVisionTransformer
from chvit.models.layers.block import draw_drop_path
from chvit_kernels import graphs
from chvit_kernels.backends import current_backend, preferring_capturable, recording, why_not_capturable
from chvit_kernels.runtime import capturing

log = logging.getLogger("chvit")

# Uncaptured steps before a capture, which choose backends and compile. PyTorch's notes ask for 11 under DDP.
_WARM_UP, _WARM_UP_WITH_DDP = 3, 11

Outputs = dict[str, Tensor]


def adamw(model: nn.Module, lr: float = 5e-4, weight_decay: float = 0.04, **keywords: Any) -> torch.optim.AdamW:
    """Fused AdamW. Group 0 holds the weights, which decay; group 1 the biases and norms, which do not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.dim() > 1], "weight_decay": weight_decay},
        {"params": [parameter for parameter in trained if parameter.dim() <= 1], "weight_decay": 0.0},
    ]
    keywords.setdefault("fused", True)
    return torch.optim.AdamW(groups, lr=lr, **keywords)


class Part(NamedTuple):
    """One pass of a step: its share of the step's images over all ranks, and nested tuples of tensors."""

    share: float
    inputs: Any


class _Graph(NamedTuple):
    replay: Callable[[], None]
    parts: Sequence[Part]
    outputs: Outputs


class Recorder:
    """Warm-up, capture and replay all run on one side stream: autograd remembers the stream of each node that it keeps,
    and a capture fails if it meets one of the default stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """Work inside comes after the caller's earlier work, and before its later work. The host does not wait."""
        callers = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(callers)
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                yield
        finally:
            callers.wait_stream(self._stream)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Record `work` without running it: its replay, and the tensors into which each replay writes its result."""
        return graphs.record(work, self._stream)

    def release(self) -> None:
        """Give back the memory of a graph that has been dropped, which other work could not use."""
        torch.cuda.empty_cache()


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


def _renew_accumulators(parameters: Iterable[nn.Parameter]) -> None:
    """Make autograd forget the nodes that add to these parameters' gradients.

    An output that is still alive keeps those nodes, with the stream on which it was computed. PyTorch drops a node when
    its parameter changes dtype, as in `model.half()`, so each parameter does that for a moment.
    """
    for parameter in parameters:
        data = parameter.data
        parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
        parameter.data = data


class _Forward(nn.Module):
    """What DDP wraps: the objective's parameters, and its compiled call."""

    def __init__(self, objective: nn.Module, call: Compiled) -> None:
        super().__init__()
        self.objective, self._call = objective, call

    def forward(self, inputs: Any) -> Outputs:
        return self._call(inputs)


class Step:
    """Trains `objective`, a module whose call on a part's inputs gives tensors by name, with "loss" among them.

    The inputs hold all that changes between steps, so that the call does no work on the host. `varying` says that
    their sizes change too, which rules out a graph. What cannot be compiled or captured runs without, after a warning.
    """

    def __init__(
        self,
        objective: nn.Module,
        optimizer: torch.optim.AdamW,
        *,
        autocast: torch.dtype | None,
        max_grad_norm: float | None,
        compile: bool,
        cuda_graph: bool,
        varying: bool = False,
        ranks: int = 1,
    ) -> None:
        self._objective, self._optimizer, self._ranks = objective, optimizer, ranks
        self._autocast, self._max_grad_norm = autocast, max_grad_norm
        self._device = device = next(objective.parameters()).device
        self._call = Compiled(objective, compile, "The step", varying)
        self._module: Any = _Forward(objective, self._call)
        self._recorder = recorder_for(device) if cuda_graph and not varying else None
        self._on_stream = nullcontext if self._recorder is None else self._recorder.on_stream
        if ranks > 1:
            # Given `device_ids`, DDP would move every input to the device, with the lengths that must stay on the host.
            with self._on_stream():
                self._module = DistributedDataParallel(self._module, gradient_as_bucket_view=True)
        # AdamW takes its weight decay as a Python number, which a graph would freeze; so decay is a factor here.
        self._rates: list[Tensor] = []
        self._shrinks: list[Tensor] = []
        self._graph: _Graph | None = None
        self._form: Any = None
        self._last_captured: Any = None
        self._repeats = 0
        self.backends: dict[str, set[str]] = {}  # of each op, in the last step that was not a replay

    @property
    def compiled(self) -> bool:
        return self._call.active and self._form is not None

    @property
    def captured(self) -> bool:
        return self._graph is not None

    @property
    def settled(self) -> bool:
        """Whether later steps will run as the last one did."""
        return self._form is not None and (self.captured or self._recorder is None)

    def run(self, parts: Sequence[Part], frozen: Sequence[nn.Parameter] = ()) -> Outputs:
        """One optimiser step, which leaves `frozen` alone. Gives each output's sum over the parts, by their shares."""
        with self._on_stream(), nullcontext() if self._recorder is None else preferring_capturable():
            while len(self._rates) < len(self._optimizer.param_groups):
                self._rates.append(torch.zeros((), device=self._device))
                self._shrinks.append(torch.ones((), device=self._device))
            for group, rate, shrink in zip(self._optimizer.param_groups, self._rates, self._shrinks, strict=True):
                rate.fill_(group["lr"])
                shrink.fill_(1 - group["lr"] * group["weight_decay"])
            self._update_graph(parts, frozen)
            if self._graph is None:
                with recording() as self.backends:
                    outputs = self._call.attempt(lambda: self._gradients(parts))
                self._update_weights(frozen)
                return outputs
            for buffer, given in zip(tree_leaves(self._graph.parts), tree_leaves(parts), strict=True):
                if isinstance(buffer, Tensor):
                    buffer.copy_(given, non_blocking=True)
            self._graph.replay()
            return {name: value.clone() for name, value in self._graph.outputs.items()}

    def _update_graph(self, parts: Sequence[Part], frozen: Sequence[nn.Parameter]) -> None:
        """Keep the graph if it fits these parts, else drop it; and record one when the warm-up is over."""
        form = () if self._recorder is None else self._form_of(parts, frozen)
        self._repeats, self._form = self._repeats + 1 if form == self._form else 0, form
        if self._recorder is None:
            return
        if self._graph is not None and form != self._last_captured:
            # Only one set of activations is held at a time, so a short last batch fits where the full ones did.
            self._graph = None
            self._optimizer.zero_grad()
            self._recorder.release()
        # A form that was captured before needs one step, in case the compiler has to do its work again.
        warm = self._repeats >= (
            1 if form == self._last_captured else _WARM_UP if self._ranks == 1 else _WARM_UP_WITH_DDP
        )
        if self._graph is None and warm and (reason := self._record(self._recorder, parts, frozen)):
            log.warning(f"The step cannot be captured as a CUDA graph, and runs without: {reason}")
            self._recorder = None

    def _record(self, recorder: Recorder, parts: Sequence[Part], frozen: Sequence[nn.Parameter]) -> str | None:
        """Record the graph, or say why not."""
        if reason := why_not_capturable(self.backends):
            return reason
        static = tree_map_only(Tensor, Tensor.clone, parts)
        self._optimizer.zero_grad()
        if self._ranks == 1:  # DDP holds on to those that it made on the side stream.
            _renew_accumulators(self._trained())

        def step() -> Outputs:
            outputs = self._gradients(static)
            self._update_weights(frozen)
            return outputs

        try:
            replay, outputs = recorder.record(step)
        except RuntimeError as error:
            return summary(error)
        self._graph, self._last_captured = _Graph(replay, static, outputs), self._form
        return None

    def _trained(self) -> list[nn.Parameter]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def _form_of(self, parts: Sequence[Part], frozen: Sequence[nn.Parameter]) -> Any:
        """All that a capture freezes."""
        leaves, nesting = tree_flatten(parts)
        return (
            nesting,
            [(leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves],
            [(group["betas"], group["eps"], group["weight_decay"] != 0) for group in self._optimizer.param_groups],
            [(parameter.requires_grad, parameter.data_ptr()) for parameter in self._trained()],
            [id(parameter) for parameter in frozen],
            [(part.training, vars(part).get("p")) for part in self._objective.modules()],
            current_backend(),
            id(self._optimizer.state),  # Loading a state dict into the optimizer replaces its state, tensors and all.
        )

    def _gradients(self, parts: Sequence[Part]) -> Outputs:
        self._optimizer.zero_grad()
        sums: dict[str, Any] = {}
        for index, (share, inputs) in enumerate(parts):
            with self._module.no_sync() if self._ranks > 1 and index < len(parts) - 1 else nullcontext():
                with torch.autocast(self._device.type, self._autocast, self._autocast is not None, cache_enabled=False):
                    outputs = self._module(inputs)
                (outputs["loss"] * (share * self._ranks)).backward()  # DDP divides by the ranks.
            sums = {name: sums.get(name, 0) + value.detach() * share for name, value in outputs.items()}
        return sums

    @torch.no_grad()
    def _update_weights(self, frozen: Sequence[nn.Parameter]) -> None:
        if self._max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self._trained(), self._max_grad_norm)
        for parameter in frozen:
            parameter.grad = None
        for group, shrink in zip(self._optimizer.param_groups, self._shrinks, strict=True):
            if group["weight_decay"] and (decayed := [p for p in group["params"] if p.grad is not None]):
                torch._foreach_mul_(decayed, shrink)
        with self._settings_on_device():
            self._optimizer.step()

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


class _ModelAndLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, inputs: tuple[Tensor, dict[str, Any], list[Tensor]]) -> Outputs:
        x, keywords, targets = inputs
        try:
            features = self.model(x, **keywords)
        except TypeError as error:
            if "unexpected keyword argument 'plan'" not in str(error):
                raise
            raise InputError(
                "the step calls model(x, plan=...); let your forward or prepare_tokens pass on its **keywords"
            ) from error
        return {"loss": self.loss(features, *targets)}


class GraphedStep(Step):
    """Forward, loss, backward and AdamW, replayed as one CUDA graph with a new channel draw each time.

    `model` is a ChannelViT with `hcs="balanced"` or None; `loss(features, *targets)` gives a scalar. Both are compiled,
    by default on a GPU only. `step(x, *targets, channels=None, mask=None, patches=None)` trains on one batch and
    returns its loss, without waiting for it. `compiled` and `captured` say how the last step ran.

    The first steps run uncaptured, to choose backends and compile. So does a batch of another shape, and every step
    on a CPU. Changes to a group's `lr` and `weight_decay` take effect at once; the optimizer's other settings, moved
    weights and a change of mode or dropout cause a new capture.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[..., Tensor],
        optimizer: torch.optim.AdamW,
        *,
        autocast: torch.dtype | None = torch.bfloat16,
        max_grad_norm: float | None = None,
        compile: bool | None = None,
    ) -> None:
        backbone = next((m for m in model.modules() if isinstance(m, ChannelVisionTransformer)), None)
        if backbone is None:
            raise InputError(f"model is a {type(model).__name__}; GraphedStep needs a ChannelVisionTransformer")
        if not isinstance(optimizer, torch.optim.AdamW) or not all(group["fused"] for group in optimizer.param_groups):
            raise InputError(f"optimizer is not a fused AdamW but {type(optimizer).__name__}; use chvit.adamw(model)")
        if autocast == torch.float16:
            raise InputError("autocast is float16, which needs loss scaling; GraphedStep needs bfloat16 or None")
        if backbone.hcs not in ("balanced", None):
            raise InputError(f"the model has hcs={backbone.hcs!r}, whose shapes vary; a graph needs 'balanced' or None")
        super().__init__(
            _ModelAndLoss(model, loss),
            optimizer,
            autocast=autocast,
            max_grad_norm=max_grad_norm,
            compile=backbone.weight_device.type == "cuda" if compile is None else compile,
            cuda_graph=True,
        )
        # A user's wrapper need not know the keyword `drop_path`; the model inside it then draws the factors itself.
        self._backbone, self._takes_factors = backbone, type(model).forward is ChannelVisionTransformer.forward

    def __call__(
        self, x: Tensor, *targets: Tensor, channels: Any = None, mask: Any = None, patches: Tensor | None = None
    ) -> Tensor:
        if not all(isinstance(target, Tensor) for target in targets):
            raise InputError("targets need to be tensors; give channel ids as step(x, labels, channels=ids)")
        static = self._recorder is not None and self._backbone.sampling is None
        plan = self._backbone.plan(x, channels=channels, mask=mask, static=static, patches=patches)
        keywords: dict[str, Any] = {"plan": plan}
        if self._takes_factors and (rates := self._backbone.drop_path_rates()):
            keywords["drop_path"] = draw_drop_path(rates, len(x), self._device)
        x, *moved = (tensor.to(self._device, non_blocking=True) for tensor in (x, *targets))
        return self.run([Part(1.0, (x, keywords, moved))])["loss"]
