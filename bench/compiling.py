"""`torch.compile` for a benchmark's peer, which must never be timed running eagerly."""

from collections.abc import Callable
from typing import Any

import torch


def surely_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one graph of static shapes. A call that Dynamo leaves to Python raises."""

    def guarded(*args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise RuntimeError("this peer is listed as compiled, and it ran eagerly")
        return function(*args, **keywords)

    torch.compiler.reset()  # All peers share the code of `guarded`, and would share its limit on recompilations.
    return torch.compile(guarded, fullgraph=True, dynamic=False)
