"""`torch.compile` for the commands: whole, once, and never the reason that work stops."""

import itertools
import logging
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from chvit.errors import InputError

log = logging.getLogger("chvit")

Result = TypeVar("Result")
_numbers = itertools.count()


class Compiled:
    """`function`, compiled without a graph break while `active`. `what` names it in a warning.

    With `varying`, the first size of every tensor argument may change from call to call without a new compilation.
    """

    def __init__(self, function: Callable[..., Any], active: bool, what: str, varying: bool = False) -> None:
        self.active, self._function, self._what, self._varying = active, function, what, varying
        if active:
            # torch 2.11 says this of every softmax over a few classes, and asks the user to report it.
            warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")
            # Dynamo counts recompilations and remembers shapes per code object, so each instance gets its own.
            code = _call.__code__.replace(co_name=f"call_{next(_numbers)}")
            self._compiled = torch.compile(types.FunctionType(code, globals()), fullgraph=True)

    def __call__(self, *args: Any) -> Any:
        if not self.active:
            return self._function(*args)
        for leaf in tree_leaves(args) if self._varying else ():
            if isinstance(leaf, Tensor) and leaf.dim():
                torch._dynamo.maybe_mark_dynamic(leaf, 0)
        return self._compiled(self._function, *args)

    def attempt(self, work: Callable[[], Result]) -> Result:
        """Do `work`, which calls this function and perhaps its backward pass; if that fails, do it again uncompiled.

        An error that is not the compiler's comes back in the second try, and is raised.
        """
        if not self.active:
            return work()
        try:
            return work()
        except (torch.OutOfMemoryError, InputError):
            raise
        except Exception as error:
            self.active, reason = False, summary(error)
        result = work()
        log.warning(f"{self._what} cannot be compiled, and runs without: {reason}")
        return result


def _call(function: Callable[..., Any], *args: Any) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("torch.compile is turned off in this process")
    return function(*args)


def summary(error: Exception) -> str:
    """The first lines of an error, as one."""
    return f"{type(error).__name__}: {' '.join(' '.join(str(error).strip().splitlines()[:2]).split())[:300]}"
