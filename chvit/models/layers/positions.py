"""The position table, resampled to an image's grid of patches as the official code does on a CPU.

Bicubic resampling is two small matrix products. Done so, it is the same on every device and its gradient is
deterministic, which that of `F.interpolate` on a GPU is not. That would also compile again for each image size.

Where the grid keeps its size, PyTorch takes a short cut that ignores the scale factors. On a CPU only its backward pass
does, so the official gradient passes straight through there, and ours does too. On a GPU its forward pass does as
well, which every way but "native" reproduces.
"""

import math

import torch
from torch import Tensor

from chvit.errors import InputError
from chvit_kernels.runtime import remembered


def resample(table: Tensor, rows: int, cols: int, way: str = "native") -> Tensor:
    """[g * g, D] -> [rows * cols, D]. The way "size" resamples to the grid, and "antialias" does so with antialiasing.
    "native" and "offset" take DINO's scale factors, which are for a tenth of a patch more."""
    side, extra = math.isqrt(table.shape[0]), 0.1 if way in ("native", "offset") else 0.0
    same_size = rows == side and cols == side
    if same_size and way != "native":
        return table
    down, across = (_taps(side, size, extra, way == "antialias", table.device) for size in (rows, cols))
    grid = (down @ (table.detach() if same_size else table).to(down.dtype).reshape(side, -1)).unflatten(1, (side, -1))
    resampled = (across @ grid).flatten(0, 1).to(table.dtype)
    return resampled + (table - table.detach()) if same_size else resampled


def checked_way(way: str | None) -> str | None:
    if way not in (None, "size", "antialias", "offset"):
        raise InputError(f"resampling is {way!r}; it needs 'size', 'antialias' or 'offset'")
    return way


@remembered
def _taps(side: int, size: int, extra: float, antialias: bool, device: torch.device) -> Tensor:
    """[size, side], in float64, which neither autocast nor TF32 touches.

    As in PyTorch, it is Keys' cubic with a = -0.75 and the edges repeated. With `antialias` it has a = -0.5, widens
    where the table shrinks, and is cut off at the edges and scaled to a sum of 1.
    """
    dtype = torch.float32 if device.type == "mps" else torch.float64
    centres = (torch.arange(size, device=device, dtype=dtype) + 0.5) * (side / (size + extra)) - 0.5
    if antialias:
        weights = _cubic((centres[:, None] - torch.arange(side, device=device)).abs() / max(side / size, 1), -0.5)
        return weights / weights.sum(1, keepdim=True)
    sources = torch.arange(-2, side + 2, device=device)
    weights = _cubic((centres[:, None] - sources).abs(), -0.75)
    return weights @ (sources.clamp(0, side - 1)[:, None] == torch.arange(side, device=device)).to(dtype)


def _cubic(gap: Tensor, a: float) -> Tensor:
    near = ((a + 2) * gap - (a + 3)) * gap * gap + 1
    far = a * (((gap - 5) * gap + 8) * gap - 4)
    return torch.where(gap <= 1, near, torch.where(gap < 2, far, 0))
