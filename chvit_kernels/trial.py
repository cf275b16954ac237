"""The test that a backend takes on first use: a small problem to check it on, and a larger one to time it on."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chvit_kernels.runtime import tf32_allowed

# The most bytes that a problem's tensors take. A timed one is large enough to fill a GPU many times over. An op that is
# first met when a step holds all its activations gets less, which still lies past the caches. So the trials add nothing
# to the peak memory of a training step.
CHECKED_BYTES, TIMED_BYTES, TIMED_LATE_BYTES = 8 << 20, 512 << 20, 128 << 20


class Maker:
    """Makes the inputs of a problem of about `size` bytes. Its private generator leaves the global ones alone."""

    def __init__(self, device: torch.device, size: float) -> None:
        self.device, self._size = device, size
        self._generator = torch.Generator(device).manual_seed(0)

    def rows(self, given: int, row_bytes: int) -> int:
        """How many of the `given` rows to take, if each has `row_bytes` in all inputs and results together."""
        return int(min(given, max(1, self._size / row_bytes)))

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.device, dtype=dtype)

    def like(self, x: Tensor | None, rows: int | None = None) -> Any:
        """Normal values in the dtype and shape of `x`, or with `rows` along its first axis."""
        return None if x is None else self.normal(x.dtype, x.shape[0] if rows is None else rows, *x.shape[1:])


class Trial(NamedTuple):
    """`run(backend)` is the work to time. `pairs(backend)` sets the backend's results beside those in float64, as
    (got, expected). `dtype` is the precision of the arithmetic. `forward(backend)` is the first part of `run`, for an
    op whose two passes may take different backends."""

    run: Callable[[Any], Any]
    pairs: Callable[[Any], Iterable[tuple[Tensor, Tensor]]]
    dtype: torch.dtype
    forward: Callable[[Any], Any] | None = None

    @classmethod
    def of(
        cls,
        passes: Callable[..., Sequence[Tensor | None]],
        sample: Callable[[Maker], Sequence[Any]],
        oracle: Any,
        device: torch.device,
        timed_bytes: float,
        forward: Callable[..., Any] | None = None,
    ) -> "Trial":
        """`passes(backend, *sample(maker))` gives a backend's results. `oracle` is the one that runs float64."""
        checked = sample(Maker(device, CHECKED_BYTES))
        timed = functools.cache(lambda: sample(Maker(device, timed_bytes)))
        expected = passes(oracle, *(x.double() if _is_float(x) else x for x in checked))

        def pairs(backend: Any) -> Iterator[tuple[Tensor, Tensor]]:
            for got, exact in zip(passes(backend, *checked), expected, strict=True):
                if got is not None and exact is not None:
                    yield got, exact

        coarsest = max((x.dtype for x in checked if _is_float(x)), key=lambda dtype: torch.finfo(dtype).eps)
        first = None if forward is None else lambda backend: forward(backend, *timed())
        return cls(lambda backend: passes(backend, *timed()), pairs, coarsest, first)

    def error(self, backend: Any) -> float:
        """The worst relative RMS error among the results; infinite if one is not finite."""
        worst = 0.0
        for got, expected in self.pairs(backend):
            # Inputs are of order 1, so the floor only serves a result that is exactly 0, as dq of a lone token.
            size = max(expected.norm().item(), 1e-2 * math.sqrt(expected.numel()), 1e-30)
            error = (got.to(expected) - expected).norm().item() / size
            worst = max(worst, error if math.isfinite(error) else math.inf)
        return worst

    @property
    def tolerance(self) -> float:
        if self.dtype == torch.bfloat16:
            return 2e-2
        return 4e-3 if self.dtype == torch.float16 or tf32_allowed() else 1e-4


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()
