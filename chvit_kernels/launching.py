"""What the launchers of Triton kernels share. It imports Triton, so only they import it."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from chvit_kernels.runtime import tf32_allowed


def dot_precision(dtype: torch.dtype) -> str:
    """Triton's float32 products default to TF32; ours follow PyTorch's switch instead."""
    return "ieee" if dtype == torch.float32 and not tf32_allowed() else "tf32"


def on_device(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be that of its arguments."""
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()


def unit_stride(x: Tensor) -> Tensor:
    """`x` with a dense last axis, and with offsets that fit 32 bits within a tile of up to 256 rows."""
    return x if x.stride(-1) == 1 and x.stride(0) < 1 << 23 else x.contiguous()


def describe(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor | None:
    """A tensor descriptor that reads tiles of this size, or None if the rows do not start at multiples of 16 bytes."""
    pitch = matrix.stride(0) * matrix.element_size()
    if (matrix.data_ptr() | pitch) % 16 or matrix.stride(0) < matrix.shape[1] or matrix.stride(1) != 1:
        return None
    return TensorDescriptor.from_tensor(matrix, [rows, columns])
