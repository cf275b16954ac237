"""What the launchers of Triton kernels share. It imports Triton, so only they import it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from triton.backends.compiler import BaseBackend
from triton.runtime.jit import native_specialize_impl
from triton.tools.tensor_descriptor import TensorDescriptor

from chvit_kernels.runtime import tf32_allowed


class Launcher:
    """A kernel on one device, with its `constants` bound: the `tl.constexpr` parameters, which come last, and options.

    Triton binds and hashes all arguments again at each launch, which costs the host several times what the launch does.
    So only the first launch of each specialisation goes that way, and later ones call the kernel that it compiled.
    """

    def __init__(self, kernel: Any, device: torch.device, **constants: Any) -> None:
        self.constants, self._kernel = constants, kernel
        self._gpu = device.index if device.type == "cuda" else None
        self._last = [constants[name] for name in kernel.arg_names if name in constants]
        self._compiled: dict[Hashable, Any] = {}

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        if self._gpu is None:
            self._kernel[grid](*arguments, **self.constants)
        elif self._gpu != torch._C._cuda_getDevice():  # Triton launches on the current device.
            with torch.cuda.device(self._gpu):
                self(grid, *arguments)
        else:
            # Triton's own account of what it compiles for: types, alignments, and integers that are 1.
            form = native_specialize_impl(BaseBackend, arguments, False, True, True)
            if (known := self._compiled.get(form)) is not None:
                _, run, kernel = known
                run(*grid, torch._C._cuda_getCurrentRawStream(self._gpu), *kernel, *arguments, *self._last)
            elif (compiled := self._kernel[grid](*arguments, **self.constants)) is not None:  # else interpreted
                kernel = compiled.function, compiled.packed_metadata, None, None, None  # as PyTorch's compiler calls it
                self._compiled[form] = compiled, compiled.run, kernel


def cdiv(count: int, size: int) -> int:
    """Triton's own also serves inside kernels, and is slow for that."""
    return -(-count // size)


def tile_side(size: int) -> int:
    """The least side of a tile that holds `size`: a power of two, and 16 or more as a product needs."""
    return max(16, 1 << (size - 1).bit_length())


def dot_precision(dtype: torch.dtype) -> str:
    """Triton's float32 products default to TF32; ours follow PyTorch's switch instead."""
    return "ieee" if dtype == torch.float32 and not tf32_allowed() else "tf32"


def unit_stride(x: Tensor) -> Tensor:
    """`x` with a dense last axis, and with offsets that fit 32 bits within a tile of up to 256 rows."""
    strides = x.stride()
    return x if strides[-1] == 1 and strides[0] < 1 << 23 else x.contiguous()


def describe(matrix: Tensor, tile: list[int]) -> TensorDescriptor | Tensor:
    """A tensor descriptor that reads `matrix` in such tiles; or `matrix` itself, if its layout allows none."""
    (rows, columns), strides = matrix.shape, matrix.stride()
    if (matrix.data_ptr() | strides[0] * matrix.itemsize) % 16 or strides[0] < columns or strides[1] != 1 or not rows:
        return matrix
    return TensorDescriptor(matrix, [rows, columns], strides, tile)
