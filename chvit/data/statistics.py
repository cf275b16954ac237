"""Measuring the pixel statistics of each channel."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from chvit.data.windows import Window
from chvit.trained.inputs import PixelStatistics

log = logging.getLogger("chvit")

MAX_ROWS = 4096  # per channel; a larger training split is sampled
OTHER_RANGE = 6  # Plates of one screen differ in their levels by less than this factor, and bit depths by more.
_PIXELS_PER_PLANE = 1 << 18
_PIXELS_FOR_PERCENTILES = 1 << 21
_PIXELS_READ = 1 << 22


def measure(
    windows: Callable[[], Iterable[Window]], count: int, channels: Sequence[str], clip: float | None
) -> PixelStatistics:
    """Statistics of the `count` windows, without their no-data pixels. `clip` is the percentage cut from each end."""
    low, high = np.full(len(channels), -np.inf), np.full(len(channels), np.inf)
    if clip:
        rng, share = np.random.default_rng(0), max(1, _PIXELS_FOR_PERCENTILES // min(count, MAX_ROWS))
        samples: list[list[np.ndarray]] = [[] for _ in channels]
        for channel, values in _values(windows()):
            samples[channel].append(values if len(values) <= share else values[rng.integers(len(values), size=share)])
        for channel, parts in enumerate(samples):
            pooled = np.concatenate(parts).astype(np.float64) if sum(map(len, parts)) else np.zeros(1)
            low[channel], high[channel] = np.percentile(pooled, [clip, 100 - clip])
            if low[channel] == high[channel]:  # a sparse stain: clipping would erase it
                log.warning(f"--clip {clip:g} would leave {channels[channel]} constant, so it is not clipped.")
                low[channel], high[channel] = pooled.min(), pooled.max()
    n, mean, squares = np.zeros((3, len(channels)))
    met = set()
    for channel, values in _values(windows()):
        met.add(channels[channel])
        if not len(values):
            continue
        values = values.astype(np.float64).clip(low[channel], high[channel])
        # Chan's update: a sum of raw squares would lose a small spread on a large offset.
        own_mean, total = values.mean(), n[channel] + len(values)
        step = own_mean - mean[channel]
        squares[channel] += np.square(values - own_mean).sum() + step**2 * n[channel] * len(values) / total
        mean[channel] += step * len(values) / total
        n[channel] = total
    std = np.sqrt(squares / np.maximum(n, 1))
    flat = std <= np.abs(mean) * 1e-12
    if constant := [name for name, is_flat, seen in zip(channels, flat, n, strict=True) if is_flat and seen]:
        log.warning(f"Every pixel measured has the same value in: {', '.join(constant)}.")
    if empty := [name for name, seen in zip(channels, n, strict=True) if not seen and name in met]:
        log.warning(f"Every pixel measured is no-data in: {', '.join(empty)}. Check --nodata and the files' masks.")
    bounds = (low.tolist(), high.tolist()) if clip else ()
    return PixelStatistics(mean.tolist(), np.where(flat, 1.0, std).tolist(), *bounds)


def levels(window: Window) -> Iterator[tuple[int, float]]:
    """Each channel that has data, and the root mean square of its pixels."""
    for channel, values in _values([window]):
        if len(values):
            yield channel, math.sqrt(np.square(values, dtype=np.float64).mean())


def _sample(window: Window, plane: np.ndarray) -> np.ndarray:
    """The window's pixels; of a large one that is read on demand, 8 x 8 squares spread over it."""
    if isinstance(plane, np.ndarray) or window.side**2 <= _PIXELS_READ:
        return window.inside(plane)
    tops, lefts = (
        np.linspace(max(start, 0), max(0, min(start + window.side, length) - 64), 8).astype(int).tolist()
        for start, length in zip((window.top, window.left), plane.shape, strict=True)
    )
    return np.block([[plane[top : top + 64, left : left + 64] for left in lefts] for top in tops])


def _values(windows: Iterable[Window]) -> Iterator[tuple[int, np.ndarray]]:
    for window in windows:
        for channel, plane, nodata in window.planes:
            plane = _sample(window, plane)
            stride = math.ceil(math.sqrt(plane.size / _PIXELS_PER_PLANE)) | 1  # odd, or it follows a Bayer pattern
            values = plane[::stride, ::stride].flatten()
            if values.dtype.kind == "f":
                values = values[~np.isnan(values)]
            if nodata is not None:
                values = values[values != nodata]
            yield channel, values
