"""The position table, resampled to an image's grid of patches as the official code does on a CPU.

Bicubic resampling is two small matrix products. Done so, it is the same on every device and its gradient is
deterministic, which that of `F.interpolate` on a GPU is not.

Where the grid keeps its size, PyTorch takes a short cut that ignores the scale factors. On a CPU only its backward pass
does, so the official gradient passes straight through there, and ours does too. On a GPU its forward pass does as
well, which `native=False` reproduces.
"""

import math

import torch
from torch import Tensor

_cache: dict[tuple[int, int, torch.device], Tensor] = {}


def resample(table: Tensor, rows: int, cols: int, native: bool = True) -> Tensor:
    """[g * g, D] -> [rows * cols, D], with scale factors (rows + 0.1) / g and (cols + 0.1) / g."""
    side = math.isqrt(table.shape[0])
    if rows == side and cols == side:
        return _interpolate(table.detach(), side, rows, cols) + (table - table.detach()) if native else table
    return _interpolate(table, side, rows, cols)


def _interpolate(table: Tensor, side: int, rows: int, cols: int) -> Tensor:
    down, across = _taps(side, rows, table.device), _taps(side, cols, table.device)
    grid = (down @ table.to(down.dtype).reshape(side, -1)).unflatten(1, (side, -1))
    return (across @ grid).flatten(0, 1).to(table.dtype)


def _taps(side: int, size: int, device: torch.device) -> Tensor:
    if torch.compiler.is_compiling():
        return _bicubic(side, size, device)
    if (side, size, device) in _cache:
        return _cache[side, size, device]
    with torch.inference_mode(False):  # A later training step may find it in the cache.
        taps = _bicubic(side, size, device)
    if type(taps) is Tensor:  # Not a fake tensor.
        _cache[side, size, device] = taps
    return taps


def _bicubic(side: int, size: int, device: torch.device) -> Tensor:
    """[size, side]: Keys' cubic with a = -0.75, edges repeated. In float64, which neither autocast nor TF32 touches."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    centres = (torch.arange(size, device=device, dtype=dtype) + 0.5) * (side / (size + 0.1)) - 0.5
    sources = torch.arange(-2, side + 2, device=device)
    gap = (centres[:, None] - sources).abs()
    near = (1.25 * gap - 2.25) * gap * gap + 1
    far = -0.75 * (((gap - 5) * gap + 8) * gap - 4)
    weights = torch.where(gap <= 1, near, torch.where(gap < 2, far, 0))
    return weights @ (sources.clamp(0, side - 1)[:, None] == torch.arange(side, device=device)).to(dtype)
