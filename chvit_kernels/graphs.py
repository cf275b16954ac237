"""Recording work as a CUDA graph."""

import functools
from collections.abc import Callable
from typing import Any

import torch


def replay_of(work: Callable[[], Any], device: torch.device) -> Callable[[], None]:
    """Record `work`, which has run before, and give its replay."""
    callers = torch.cuda.current_stream(device)
    # A capture needs a stream other than the default one. cuBLAS keeps a workspace for each, so few are used.
    stream = _side_stream(device) if callers == torch.cuda.default_stream(device) else callers
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with torch.cuda.device(device), torch.cuda.stream(stream):
        work()
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
    return graph.replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
