"""Recording a step as a CUDA graph, by the rules of PyTorch's notes on whole-network capture."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from chvit_kernels import graphs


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


def renew_accumulators(parameters: Iterable[nn.Parameter]) -> None:
    """Make autograd forget the nodes that add to these parameters' gradients.

    An output that is still alive keeps those nodes, with the stream on which it was computed. PyTorch drops a node when
    its parameter changes dtype, as in `model.half()`, so each parameter does that for a moment.
    """
    for parameter in parameters:
        data = parameter.data
        parameter.data = data.new_empty(0, dtype=torch.float32 if data.dtype == torch.float64 else torch.float64)
        parameter.data = data
