"""Which backend runs an op, and why the others decline.

Every op is a forward and a backward `torch.library` op that take the backend's name. The name is resolved inside
them, on real tensors, so a compiled model chooses as an eager one does, and never while it is being traced.
"reference" is the exception: it is the formula in standard operators, and is called in place of the op.
"""

import importlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from chvit_kernels import chooser
from chvit_kernels.chooser import Trial as Trial
from chvit_kernels.op import introduce_to_inductor
from chvit_kernels.runtime import capturing, run_while_tracing

NAMES = (
    "auto", "torch", "triton", "cuda", "onednn", "cublas",
    "cudnn", "cudnn_varlen", "varlen", "flash", "flash3", "flash4", "reference",
)  # fmt: skip
_MAX_PLANS = 8
_CPU_MARGIN = 1.25  # Timings on a shared CPU are noisy, so only a clear gain overrules the untimed choice.
_REMEDY = 'run the forward pass inside `with chvit_kernels.use_backend("reference"):`'


class BackendError(RuntimeError):
    """A backend was named and cannot run this input, or no backend can."""


class _Scope(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_scope = _Scope()
# The rest is shared by all threads, since autograd runs a backward pass on threads of its own.
_recordings: dict[int, dict[str, set[str]]] = {}
_warm_ups: list[None] = []
_untimed: list[None] = []
_dispatchers: dict[str, "Dispatcher"] = {}


def current_backend() -> str:
    return _scope.backend


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every op inside that has the backend `name` on it. An op's own `backend=` argument wins."""
    if name not in NAMES:
        raise ValueError(f"use_backend got {name!r}; it needs one of {', '.join(NAMES)}")
    previous, _scope.backend = _scope.backend, name
    try:
        yield
    finally:
        _scope.backend = previous


@contextmanager
def recording() -> Iterator[dict[str, set[str]]]:
    """Yield {op: the backends that ran it}, filled by every thread while the context is open.

    Compiled code reports too. Only "reference" and attention dropout, which compile into standard operators, report
    when they are traced and not when they run.
    """
    ran: dict[str, set[str]] = {}
    _recordings[id(ran)] = ran
    try:
        yield ran
    finally:
        del _recordings[id(ran)]


@run_while_tracing
def record(op: str, backend: str) -> None:
    for ran in list(_recordings.values()):
        ran.setdefault(op, set()).add(backend)


def preferring_capturable() -> AbstractContextManager[None]:
    """Let "auto" pass over the backends that a CUDA graph cannot hold, wherever another one can run.

    Warm up inside it, so that the warm-up runs the very kernels that the capture will.
    """
    return _counted(_warm_ups)


def repeatable_on_cpu() -> AbstractContextManager[None]:
    """Let "auto" choose by the kind of processor and never by a timing, so that every process gives the same bits."""
    return _counted(_untimed)


@contextmanager
def _counted(open_contexts: list[None]) -> Iterator[None]:
    open_contexts.append(None)
    try:
        yield
    finally:
        open_contexts.pop()


def why_not_capturable(ran: Mapping[str, Set[str]]) -> str | None:
    """Why a CUDA graph cannot hold the backends of a `recording`, or None if it can."""
    for op, names in sorted(ran.items()):
        for name in sorted(names - {"reference"}):
            if reason := _dispatchers[op].backends[name].not_capturable:
                return f"{op} runs on the {name} backend: {reason}"
    return None


def _no_backward(*_: Any) -> NoReturn:
    raise TypeError("this step has no backward pass of its own")


class Backend(NamedTuple):
    """One implementation of an op. `declines` takes the arguments of `forward` and gives a reason, or None.

    `plans` is for a backend that spends about a second on each new shape: it gives the shapes that a call needs, or
    None if it would have to wait for the device to know them.
    """

    declines: Callable[..., str | None]
    forward: Callable[..., Any]
    backward: Callable[..., Any] = _no_backward
    not_capturable: str | None = None
    plans: Callable[..., set[Hashable] | None] | None = None


@dataclass(frozen=True)
class Dispatcher:
    """An op's backends, in the order to prefer them where nothing was timed.

    `shape_class` and `trial` take the arguments of a backend's `forward`, of which the first is a tensor on the op's
    device. Inputs of one shape class share one choice. `example(device, dtype)` makes small arguments.
    `on_cpu` takes the same arguments, and names the backend that "auto" takes on a CPU.
    """

    name: str
    backends: dict[str, Backend]
    shape_class: Callable[..., str]
    trial: Callable[..., Trial]
    example: Callable[[torch.device, torch.dtype], Sequence[Any]]
    on_cpu: Callable[..., str] = lambda *_: "torch"
    _planned: dict[str, set[Hashable]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _dispatchers[self.name] = self

    def request(self, backend: str, *inputs: Tensor | None) -> str:
        """The backend asked for by the argument, else by `use_backend`, else by CHVIT_BACKEND, else "auto".

        It raises if the call is made in a way that only "reference" supports. Dynamo can trace it.
        """
        if torch.compiler.is_compiling():
            _introduce()
        names = ("auto", *self.backends, "reference")
        if backend not in names:
            raise ValueError(f"{self.name}: backend is {backend!r}; it needs one of {', '.join(names)}")
        if backend == "auto" and _scope.backend in names:
            backend = _scope.backend
        if backend == "auto":
            backend = self._pinned(names)
        if backend == "reference":
            record(self.name, backend)
        elif use := _use_that_needs_the_formula(inputs):
            raise BackendError(f"{self.name}: the fused op does not support {use}; {_REMEDY}")
        return backend

    def for_step(self, backend: str) -> str:
        """As `request`, for a step of an op that was given `backend`. It passes over a name that the step lacks."""
        for name in backend, _scope.backend, self._pinned(("auto", *self.backends, "reference")):
            if name in self.backends:
                return name
        return "auto"

    def reasons(self, *args: Any) -> dict[str, str | None]:
        """Why each backend declines these arguments; None for those that accept them."""
        return {name: _declines(backend, args) for name, backend in self.backends.items()}

    def resolve(self, requested: str, *args: Any) -> str:
        """The backend that runs these arguments. Call it on real tensors, inside the op."""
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
        for candidates in [capturable, accepting] if _warm_ups else [accepting]:
            shape_class = self.shape_class(*args)
            if chosen := chooser.choose(self.name, shape_class, lead.device, candidates, lambda: self.trial(*args)):
                self._planned[chosen] = self._plans_after(chosen, args) or set()
                return chosen
        listed = "; ".join(f"{name}: {reason or 'failed its check'}" for name, reason in reasons.items())
        raise BackendError(f"{self.name}: no backend can run this input ({listed})")

    def select(self, requested: str, *args: Any) -> Backend:
        name = self.resolve(requested, *args)
        record(self.name, name)
        return self.backends[name]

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
        return not capturing() and (bool(_warm_ups) or len(needed) <= _MAX_PLANS)

    def _pinned(self, names: tuple[str, ...]) -> str:
        """Read CHVIT_BACKEND: `triton`, or entries per op such as `varlen_attention=cudnn,triton`."""
        pinned = "auto"
        for entry in os.environ.get("CHVIT_BACKEND", "").replace(" ", "").split(","):
            op, _, name = entry.rpartition("=")
            allowed = names if op == self.name else NAMES
            if entry and name not in allowed:
                raise ValueError(f"CHVIT_BACKEND has {entry!r}; the backend must be one of {', '.join(allowed)}")
            if op == self.name:
                return name
            if not op and name in names:
                pinned = name
        return pinned


def choose_on_cpu(dispatcher: Dispatcher, shape_class: str, untimed: str, sample: Callable[[], Sequence[Any]]) -> str:
    """The faster of torch and onednn on the arguments that `sample` makes; `untimed` where they are close."""
    if _untimed or torch.are_deterministic_algorithms_enabled():
        return untimed
    rivals = {name: dispatcher.backends[name] for name in (untimed, "torch", "onednn")}
    shape_class, cpu = f"{shape_class}, {torch.get_num_threads()} threads", torch.device("cpu")
    chosen = chooser.choose(dispatcher.name, shape_class, cpu, rivals, lambda: dispatcher.trial(*sample()), _CPU_MARGIN)
    return chosen or "torch"


def _declines(backend: Backend, args: Sequence[Any]) -> str | None:
    return backend.declines(*args) or (backend.not_capturable if capturing() else None)


def _use_that_needs_the_formula(inputs: Sequence[Tensor | None]) -> str | None:
    if _exporting_to_onnx():
        return "export to ONNX"
    if torch._C._are_functorch_transforms_active():
        return "torch.func"
    # A custom op would drop the tangent without a word.
    if not torch.compiler.is_compiling() and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs
    ):
        return "forward-mode differentiation"
    return None


@run_while_tracing
def _exporting_to_onnx() -> bool:
    return torch.onnx.is_in_onnx_export()


@run_while_tracing
def _introduce() -> None:
    introduce_to_inductor()


def dispatchers() -> list[Dispatcher]:
    return list(_dispatchers.values())


def refuse_second_derivative(op: str) -> Callable[..., NoReturn]:
    """The autograd formula of a backward op."""

    def refuse(*_: Any) -> NoReturn:
        raise BackendError(f"{op}: the fused op has no second derivative; {_REMEDY}")

    return refuse


def accepts_all(*args: Any) -> None:
    """The `declines` of a backend that runs anything."""


def lazy_backend(module: str, declines: Callable[..., str | None], prefix: str = "") -> Backend:
    """The `forward` and `backward` of `module`, imported on first use so that the package needs no Triton."""
    return Backend(
        declines,
        lambda *args: getattr(importlib.import_module(module), f"{prefix}forward")(*args),
        lambda *args: getattr(importlib.import_module(module), f"{prefix}backward")(*args),
    )
