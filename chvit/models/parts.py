"""Looking into any module, ours or not, and changing its parts for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def first_weight(module: nn.Module, otherwise: Tensor | None = None) -> Tensor:
    """A weight that shows the module's dtype and device. A replica of `nn.DataParallel` lists no parameters."""
    weight: Tensor | None = next(iter(module._parameters.values()), None)  # quicker, where it has one of its own
    if weight is None:
        weight = next(module.parameters(), None)
    if weight is None:
        copies = [each for part in module.modules() for each in getattr(part, "_former_parameters", {}).values()]
        weight = copies[0] if copies else otherwise
    assert weight is not None
    return weight


def find(module: nn.Module, path: str) -> Any:
    """The part at a dotted path, or None. It asks the modules' own tables first, which is ten times as quick."""
    part: Any = module
    for name in path.split("."):
        if part is None or not name:
            return None
        part = part._modules[name] if name in part._modules else getattr(part, name, None)
    return part


@contextmanager
def changed(parts: Iterable[Any], name: str, value: Any) -> Iterator[None]:
    """Meanwhile this attribute of all `parts` has the `value`. Afterwards each has the one that it had."""
    before = {part: getattr(part, name) for part in parts}
    try:
        for part in before:
            setattr(part, name, value)
        yield
    finally:
        for part, own in before.items():
            setattr(part, name, own)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Meanwhile it is in eval mode and keeps no graph."""
    with changed(model.modules(), "training", False), torch.no_grad():
        model.eval()  # A part may do more than set its flag.
        yield
