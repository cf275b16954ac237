"""Recording a step as a CUDA graph, by the rules of PyTorch's notes on whole-network capture."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn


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
        pool = torch.cuda.graph_pool_handle()
        try:
            return self._capture(work, pool)
        except RuntimeError as error:
            self._end_failed_capture(pool)
            # Ending a spoilt capture raises an error of its own, which only says that there was an earlier one.
            if "previous error during capture" in str(error) and isinstance(error.__context__, RuntimeError):
                raise error.__context__ from None
            raise

    def _capture(self, work: Callable[[], Any], pool: Any = None) -> tuple[Callable[[], None], Any]:
        graph = torch.cuda.CUDAGraph()
        # Thread-local, since a data loader's thread may be pinning memory meanwhile.
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result

    def _end_failed_capture(self, pool: Any) -> None:
        """torch 2.11 goes on as if it were capturing: the allocator never again reuses a block that two streams have
        used, as every batch is, and the generator refuses to draw."""
        with suppress(RuntimeError):  # The allocator knows already.
            torch._C._cuda_endAllocateToPool(self._stream.device_index, pool)
            torch._C._cuda_releasePool(self._stream.device_index, pool)
        self._capture(lambda: torch.zeros(1, device=self._device))  # Only one that succeeds resets the generator.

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
