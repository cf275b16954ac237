"""Which backend runs an op, and why the others decline.

A backend's name is resolved on real tensors, so a compiled model chooses as an eager one does, and never while it is
being traced. "reference" is the exception: it is the formula in standard operators, and is called in place of the op.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from chvit_kernels import chooser
from chvit_kernels.backends import Backend, BackendError, backends_of, is_recording, record, warm_ups
from chvit_kernels.runtime import capturing, tf32_allowed
from chvit_kernels.trial import TIMED_BYTES, Trial

_MAX_PLANS = 8
_MAX_REMEMBERED = 256

dispatchers: list["Dispatcher"] = []
_tables: dict[Hashable, dict[Any, Any]] = {}


@dataclass(eq=False)
class Dispatcher:
    """An op's backends, in the order to prefer them where nothing was timed.

    Below, `args` are the arguments of a backend's `forward`. The first is a tensor on the op's device; the others are
    tensors, hashable values, or layouts with a hashable `form`.

    - `shape_class(*args)` is a text. The inputs of one class share one choice.
    - `sample(maker, *args)` makes up a problem of that class, and `passes(backend, *problem)` gives its results.
      Where each pass may take its own backend, `forward_pass(backend, *problem)` runs the first alone.
    - `examples(device, dtype)` lists small `args`, one for each kind of input that the op takes.
    - `on_cpu(*args)` names the backend that "auto" takes on a CPU. Nothing is timed there: on a shared processor, one
      busy moment can reverse a verdict.
    """

    name: str
    backends: dict[str, Backend]
    shape_class: Callable[..., str]
    sample: Callable[..., Sequence[Any]]
    passes: Callable[..., Sequence[Tensor | None]]
    examples: Callable[[torch.device, torch.dtype], Sequence[Sequence[Any]]]
    on_cpu: Callable[..., str] = lambda *_: "torch"
    timed_bytes: int = TIMED_BYTES
    forward_pass: Callable[..., Any] | None = None
    _planned: dict[str, set[Hashable]] = field(default_factory=dict)
    _remembered: dict[Hashable, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        backends_of[self.name] = self.backends
        dispatchers.append(self)

    def select(self, requested: str, *args: Any, direction: str = "") -> Backend:
        """`resolve`, recorded. On a GPU, where the host's time counts, it resolves once for each form of call."""
        if args[0].is_cuda:
            form = direction, _form(requested, args)
            if (name := self._remembered.get(form)) is None:
                if len(self._remembered) >= _MAX_REMEMBERED:
                    self.forget()
                name = self._remembered[form] = self.resolve(requested, *args, direction=direction)
        else:
            name = self.resolve(requested, *args)
        record(self.name, name)
        return self.backends[name]

    def forget(self) -> None:
        self._remembered.clear()
        _tables.clear()

    def reasons(self, *args: Any) -> dict[str, str | None]:
        """Why each backend declines these arguments; None for those that accept them."""
        return {name: _declines(backend, args) for name, backend in self.backends.items()}

    def trial(self, *args: Any, timed_bytes: float | None = None) -> Trial:
        oracle, device, timed_bytes = self.backends["torch"], args[0].device, timed_bytes or self.timed_bytes
        return Trial.of(
            self.passes, lambda maker: self.sample(maker, *args), oracle, device, timed_bytes, self.forward_pass
        )

    def resolve(self, requested: str, *args: Any, direction: str = "") -> str:
        """The backend that runs these arguments, which are real tensors: in one `direction`, or in both."""
        if requested != "auto":
            if reason := _declines(self.backends[requested], args):
                raise BackendError(f"{self.name}: the {requested} backend cannot run: {reason}")
            return requested
        lead: Tensor = args[0]
        if not lead.is_cuda:
            return self.on_cpu(*args)
        reasons = self.reasons(*args)
        accepting = {name: self.backends[name] for name, reason in reasons.items() if reason is None}
        accepting = {name: backend for name, backend in accepting.items() if self._may_plan(name, args)}
        if accepting and lead.numel() == 0:
            return next(iter(accepting))
        capturable = {name: backend for name, backend in accepting.items() if not backend.not_capturable}
        rounds = [(capturable, True)] * (bool(warm_ups) or capturing()) + [(accepting, False)]
        for candidates, for_graph in rounds:
            problem = self.name, self.shape_class(*args), lead.device
            if chosen := chooser.choose(*problem, candidates, lambda: self.trial(*args), for_graph, direction):
                self._planned[chosen] = self._plans_after(chosen, args) or set()
                return chosen
        listed = "; ".join(f"{name}: {reason or 'failed its check'}" for name, reason in reasons.items())
        raise BackendError(f"{self.name}: no backend can run this input ({listed})")

    def _plans_after(self, name: str, args: Sequence[Any]) -> set[Hashable] | None:
        plans = self.backends[name].plans
        needed = plans(*args) if plans else set()
        return None if needed is None else self._planned.get(name, set()) | needed

    def _may_plan(self, name: str, args: Sequence[Any]) -> bool:
        """Timings do not show the cost of new shapes, so "auto" allows a backend few of them. A warm-up for a graph
        may always plan, since its shapes are static, and a capture never."""
        needed = self._plans_after(name, args)
        if needed is None or needed <= self._planned.get(name, set()):
            return needed is not None
        return not capturing() and (bool(warm_ups) or len(needed) <= _MAX_PLANS)


def table_of_choices(*args: Any) -> dict[Any, Any]:
    """Where a caller of several ops keeps what they select for these `args`, from one call to the next.

    It starts empty each time on a CPU, and while a `recording` has to see the selections.
    """
    if not args[0].is_cuda or is_recording():
        return {}
    if len(_tables) >= _MAX_REMEMBERED:
        _tables.clear()
    return _tables.setdefault(_form("", args), {})


def _form(requested: str, args: Sequence[Any]) -> Hashable:
    """All that a choice on a GPU depends on."""
    lead = args[0]
    switches = bool(warm_ups), capturing(), torch.are_deterministic_algorithms_enabled(), tf32_allowed()
    parts = [(x.shape, x.dtype) if isinstance(x, Tensor) else getattr(x, "form", x) for x in args]
    return requested, switches, lead.device, lead.stride(), *parts


def _declines(backend: Backend, args: Sequence[Any]) -> str | None:
    return backend.declines(*args) or (backend.not_capturable if capturing() else None)
