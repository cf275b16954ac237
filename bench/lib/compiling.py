"""`torch.compile` for a benchmark's peer, which must never be timed running eagerly."""

from collections.abc import Callable
from typing import Any

import torch


class NotAsLabelled(RuntimeError):
    """A row that says it is compiled or captured ran otherwise. Its time would flatter the other rows."""


def surely_compiled(
    function: Callable[..., Any], dynamic: bool | None = False, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    """`function` as one graph, by default of static shapes. A call that Dynamo leaves to Python raises."""

    def guarded(*args: Any, **keywords: Any) -> Any:
        if not torch.compiler.is_compiling():
            raise NotAsLabelled("this peer is listed as compiled, and it ran eagerly")
        return function(*args, **keywords)

    torch._dynamo.reset_code(guarded.__code__)  # All peers share this code, and would share its limit on recompiling.
    return torch.compile(guarded, fullgraph=True, dynamic=dynamic, options=options)
