"""A model's answer for every pixel of an image of any size, a strip at a time and in bounded memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chvit.data.windows import Planes, Window, has_data, tile_starts

_WIDEST_PANEL = 8192
_STRIP_BYTES = 128 << 20

Run = Callable[[list[Window]], Tensor]
Done = Mapping[tuple[int, int], int]  # the height of each strip that is finished, by its top and left
NONE_DONE: Done = {}


class Strip(NamedTuple):
    """`values` [bands, h, w] of the pixels from `top` and `left` on, and bool [h, w] of those that have data."""

    top: int
    left: int
    values: np.ndarray
    has_data: np.ndarray


def _panel_width(planes: Planes, bands: int, lines: int, step: int) -> int:
    """A wide image is done in panels, one after the other, each a whole number of `step` wide."""
    fits = _STRIP_BYTES // (4 * lines * max(bands, len(planes)))
    return max(1, min(_WIDEST_PANEL, fits) // step) * step


def _read(planes: Planes, top: int, bottom: int, left: int, right: int) -> tuple[Planes, int, int]:
    """The part of that rectangle which lies on the image, with its own top and left."""
    top, left = max(top, 0), max(left, 0)
    return [(channel, plane[top:bottom, left:right], nodata) for channel, plane, nodata in planes], top, left


def _batches(items: Sequence[int], size: int) -> Iterator[Sequence[int]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def segmented(
    run: Run,
    planes: Planes,
    side: int,
    classes: int,
    overlap: float,
    batch_size: int,
    done: Done = NONE_DONE,
) -> Iterator[Strip]:
    """Class ids, from `run`'s probabilities [B, K, side, side]. Strips that are `done` are left out.

    Tiles are blended with weights that fall towards their edges, where they have seen the least.
    """
    height, width = planes[0][1].shape
    tops, all_lefts = tile_starts(height, side, overlap), tile_starts(width, side, overlap)
    ramp = torch.minimum(torch.arange(1, side + 1), torch.arange(side, 0, -1)).float()
    weight, panel, bottoms = ramp[:, None] * ramp, _panel_width(planes, classes, side, side), [*tops[1:], height]
    for start in range(0, width, panel):
        stop = min(width, start + panel)
        lefts = [left for left in all_lefts if start - side < left < stop]
        sums = torch.zeros(classes, side, lefts[-1] + side - lefts[0])
        for index, (top, bottom) in enumerate(zip(tops, bottoms, strict=True)):
            reached = (own for own in tops[index : index + side] if own < top + side)
            if any((max(own, 0), start) not in done for own in reached):
                part, first_line, first_column = _read(planes, top, top + side, lefts[0], lefts[-1] + side)
                tiles = {left: Window(part, top - first_line, left - first_column, side) for left in lefts}
                seen = has_data(part)
                for some in _batches([left for left in lefts if tiles[left].inside(seen).any()], batch_size):
                    for left, tile in zip(some, run([tiles[left] for left in some]).cpu(), strict=True):
                        sums[:, :, left - lefts[0] : left - lefts[0] + side] += tile * weight
                if (first_line, start) not in done:  # No later tile reaches these lines.
                    own = sums[:, first_line - top : bottom - top, start - lefts[0] : stop - lefts[0]]
                    seen = seen[: bottom - first_line, start - first_column : stop - first_column]
                    yield Strip(first_line, start, own.max(0, keepdim=True).indices.byte().numpy(), seen)
            sums = torch.cat([sums[:, bottom - top :], torch.zeros_like(sums[:, : bottom - top])], 1)


def _left_to_do(panels: range, height: int, lines: int, done: Done) -> Iterator[tuple[int, int, int]]:
    """The left, top and bottom of strips of up to `lines` lines, between those that are `done` with any height."""
    for left in panels:
        reached = 0
        for top, own in [*sorted((top, own) for (top, start), own in done.items() if start == left), (height, 0)]:
            yield from ((left, line, min(top, line + lines)) for line in range(reached, top, lines))
            reached = top + own


def classified(
    run: Run, planes: Planes, side: int, bands: int, stride: int, batch_size: int, done: Done = NONE_DONE
) -> Iterator[Strip]:
    """Each square of `stride` pixels gets `run`'s values [B, bands] for the window of `side` that is centred on it."""
    (height, width), margin = planes[0][1].shape, side // 2 - stride // 2
    panel = _panel_width(planes, bands, max(side, stride), stride)
    lines = stride * math.ceil(batch_size / math.ceil(min(panel, width) / stride))
    for start, top, bottom in _left_to_do(range(0, width, panel), height, lines, done):
        stop, reach = min(width, start + panel), max(0, margin) + 1
        part, first_line, first_column = _read(
            planes, min(top, height - stride) - reach, bottom + reach, min(start, width - stride) - reach, stop + reach
        )
        seen = has_data(
            _read(part, top - first_line, bottom - first_line, start - first_column, stop - first_column)[0]
        )
        wanted = np.logical_or.reduceat(
            np.logical_or.reduceat(seen, range(0, seen.shape[0], stride), 0), range(0, seen.shape[1], stride), 1
        )
        values = np.zeros((wanted.size, bands), np.float32)
        for some in _batches(np.flatnonzero(wanted).tolist(), batch_size):
            # A square that the image's edge cuts short takes the window that ends there.
            corners = (divmod(square, wanted.shape[1]) for square in some)
            windows = [
                Window(
                    part,
                    max(0, min(top + down * stride, height - stride)) - margin - first_line,
                    max(0, min(start + across * stride, width - stride)) - margin - first_column,
                    side,
                )
                for down, across in corners
            ]
            values[some] = run(windows).cpu().numpy()
        downs, acrosses = (np.arange(length) // stride for length in seen.shape)
        yield Strip(top, start, values.T.reshape(bands, *wanted.shape)[:, downs][:, :, acrosses], seen)
