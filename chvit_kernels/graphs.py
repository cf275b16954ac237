"""Recording work as a CUDA graph."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def record(work: Callable[[], Any], stream: torch.cuda.Stream) -> tuple[Callable[[], None], Any]:
    """Record `work` without running it: its replay, and the tensors into which each replay writes its result."""
    pool = torch.cuda.graph_pool_handle()
    try:
        return _capture(work, stream, pool)
    except RuntimeError as error:
        _end_failed_capture(stream, pool)
        # Ending a spoilt capture raises an error of its own, which only says that there was an earlier one.
        if "previous error during capture" in str(error) and isinstance(error.__context__, RuntimeError):
            raise error.__context__ from None
        raise


def replay_of(work: Callable[[], Any], device: torch.device) -> Callable[[], None]:
    """Run `work` once on a stream that can be captured, record it there, and give its replay."""
    callers = torch.cuda.current_stream(device)
    # A capture needs a stream other than the default one. cuBLAS keeps a workspace for each, so few are used.
    stream = _side_stream(device) if callers == torch.cuda.default_stream(device) else callers
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        work()
        return record(work, stream)[0]


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _capture(work: Callable[[], Any], stream: torch.cuda.Stream, pool: Any = None) -> tuple[Callable[[], None], Any]:
    graph = torch.cuda.CUDAGraph()
    # Thread-local, since a data loader's thread may be pinning memory meanwhile.
    with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
        result = work()
    return graph.replay, result


def _end_failed_capture(stream: torch.cuda.Stream, pool: Any) -> None:
    """torch 2.11 goes on as if it were capturing: the allocator never again reuses a block that two streams have used,
    as every batch is, and the generator refuses to draw."""
    with suppress(RuntimeError):  # The allocator knows already.
        torch._C._cuda_endAllocateToPool(stream.device_index, pool)
        torch._C._cuda_releasePool(stream.device_index, pool)
    _capture(lambda: torch.zeros(1, device=stream.device), stream)  # Only one that succeeds resets the generator.
