"""What a caller can say and learn about backends: which to take, which ran, and whether a graph can hold them."""

import functools
import importlib
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

from chvit_kernels.runtime import run_while_tracing

NAMES = (
    "auto", "torch", "triton", "cuda", "cpu", "onednn", "cublas",
    "cudnn", "cudnn_varlen", "varlen", "flash", "flash3", "flash4", "reference",
)  # fmt: skip


class BackendError(RuntimeError):
    """A backend was named and cannot run this input, or no backend can."""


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


def accepts_all(*args: Any) -> None:
    """The `declines` of a backend that runs anything."""


def lazy_backend(module: str, declines: Callable[..., str | None], prefix: str = "") -> Backend:
    """The `forward` and `backward` of `module`, imported on first use so that the package needs no Triton."""
    find = functools.cache(lambda name: getattr(importlib.import_module(module), prefix + name))
    return Backend(declines, lambda *args: find("forward")(*args), lambda *args: find("backward")(*args))


class _Scope(threading.local):
    def __init__(self) -> None:
        self.backend = "auto"


_scope = _Scope()
# The rest is shared by all threads, since autograd runs a backward pass on threads of its own.
_recordings: dict[int, dict[str, set[str]]] = {}
warm_ups: list[None] = []  # an entry for each open `preferring_capturable`
backends_of: dict[str, Mapping[str, Backend]] = {}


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


def asked_for(ops: tuple[str, ...], backend: str) -> tuple[str, ...]:
    """The backend of each op: by the argument `backend`, else by `use_backend`, else by CHVIT_BACKEND, else "auto".

    The first op was called, and must have `backend`. The others are its steps, and pass over a name that they lack.
    """
    return _while_tracing(ops, backend, _scope.backend, os.environ.get("CHVIT_BACKEND", ""))


def each_asked_for(ops: tuple[str, ...]) -> Mapping[str, str]:
    """The backend of each op, if it were called alone with "auto"."""
    return _each_asked_for(ops, _scope.backend, os.environ.get("CHVIT_BACKEND", ""))


@functools.cache
def _each_asked_for(ops: tuple[str, ...], scope: str, variable: str) -> Mapping[str, str]:
    return {op: _asked_for((op,), "auto", scope, variable)[0] for op in ops}


@run_while_tracing
def _while_tracing(*settings: Any) -> tuple[str, ...]:
    return _asked_for(*settings)


@functools.cache
def _asked_for(ops: tuple[str, ...], backend: str, scope: str, variable: str) -> tuple[str, ...]:
    names = ("auto", *backends_of[ops[0]], "reference")
    if backend not in names:
        raise ValueError(f"{ops[0]}: backend is {backend!r}; it needs one of {', '.join(names)}")

    def first_of(op: str, *others: str) -> str:
        has = *backends_of[op], *others
        return next((name for name in (backend, scope, _pinned(op, variable)) if name in has), "auto")

    own = first_of(ops[0], "reference")
    return own, *(own if own == "reference" else first_of(step) for step in ops[1:])


def _pinned(op: str, variable: str) -> str:
    """Read CHVIT_BACKEND: `triton`, or entries per op such as `varlen_attention=cudnn,triton`."""
    pinned, names = "auto", ("auto", *backends_of[op], "reference")
    for entry in variable.replace(" ", "").split(","):
        whose, _, name = entry.rpartition("=")
        allowed = names if whose == op else NAMES
        if entry and name not in allowed:
            raise ValueError(f"CHVIT_BACKEND has {entry!r}; the backend must be one of {', '.join(allowed)}")
        if whose == op:
            return name
        if not whose and name in names:
            pinned = name
    return pinned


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


def is_recording() -> bool:
    return bool(_recordings)


@run_while_tracing
def record(op: str, backend: str) -> None:
    for ran in list(_recordings.values()):
        ran.setdefault(op, set()).add(backend)


@contextmanager
def preferring_capturable() -> Iterator[None]:
    """Let "auto" pass over the backends that a CUDA graph cannot hold, wherever another one can run.

    It also times them as a graph will run them, without the cost of their launches. Warm up inside it, so that the
    warm-up runs the very kernels that the capture will.
    """
    warm_ups.append(None)
    try:
        yield
    finally:
        warm_ups.pop()


def repeatable_on_cpu() -> AbstractContextManager[None]:
    """A context in which every process on one kind of CPU gives the same bits. They do so outside it as well."""
    return nullcontext()


def why_not_capturable(ran: Mapping[str, Set[str]]) -> str | None:
    """Why a CUDA graph cannot hold the backends of a `recording`, or None if it can."""
    for op, names in sorted(ran.items()):
        for name in sorted(names - {"reference"}):
            if reason := backends_of[op][name].not_capturable:
                return f"{op} runs on the {name} backend: {reason}"
    return None
