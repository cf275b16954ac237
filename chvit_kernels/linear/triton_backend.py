"""The Triton backends of `linear` and `linear_add_layer_norm`: buffers, tiles and grids."""

from typing import Any

import torch
import triton
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.launching import describe, dot_precision, on_device
from chvit_kernels.linear import torch_backend
from chvit_kernels.linear.kernels import linear_dweight, linear_norm
from chvit_kernels.linear.layout import AddNorm
from chvit_kernels.runtime import fresh


class Product:
    """The launch of a kernel that multiplies rows of `x` with a weight of N by K, or K by N."""

    def __init__(self, kernel: Any, x: Tensor, n: int, k: int) -> None:
        self.kernel, self.like, self.sizes = kernel, x, {"N": n, "K": k}
        self.tile = dict(tiles.lookup(tiles.key(kernel.fn.__name__, x.dtype), x.device))
        self.described, self.programs = self.tile.pop("DESCRIPTORS", 0), self.tile.pop("PROGRAMS", 0)
        for name, size in self.sizes.items():  # A narrow layer gets narrow tiles.
            if f"BLOCK_{name}" in self.tile:
                self.tile[f"BLOCK_{name}"] = min(self.tile[f"BLOCK_{name}"], max(16, triton.next_power_of_2(size)))
        self.m, self.n, self.k = (self.tile.get(f"BLOCK_{name}", 0) for name in "MNK")

    def operand(self, matrix: Tensor, rows: int, columns: int) -> Any:
        """`matrix` for the kernel to read in tiles of this size."""
        matrix = matrix.contiguous()
        return (describe(matrix, rows, columns) if self.described and matrix.numel() else None) or matrix

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        precision = dot_precision(self.like.dtype)
        with on_device(self.like):
            self.kernel[grid](*arguments, **self.sizes, **self.tile, PRECISION=precision, enable_fp_fusion=True)


forward = torch_backend.product  # With no epilogue to add, cuBLAS does the product.


def backward(d_y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (rows, n), k = d_y.shape, x.shape[1]
    launch = Product(linear_dweight, x, n, k)
    blocks = triton.cdiv(k, launch.k), triton.cdiv(n, launch.n)
    shares = min(max(1, launch.programs // (blocks[0] * blocks[1])), triton.cdiv(rows, launch.m))
    d_weight, d_bias = fresh((shares, n, k), x, torch.float32), fresh((shares, n), x, torch.float32)
    operands = launch.operand(d_y, launch.m, launch.n), launch.operand(x, launch.m, launch.k)
    launch((*blocks, shares), *operands, d_weight, d_bias, rows)
    return d_weight.sum(0), d_bias.sum(0)


def norm_forward(x: Tensor, weight: Tensor, bias: Tensor, norm: AddNorm) -> tuple[Tensor, Tensor, Tensor]:
    rows, (n, k) = len(x), weight.shape
    launch = Product(linear_norm, x, n, k)
    if n > 384:  # Wider rows leave shared memory for fewer stages.
        launch.tile["num_stages"] = min(launch.tile["num_stages"], 2)
    normed, stats = fresh((rows, n), x), fresh((rows, 2), x, torch.float32)
    total = fresh((rows, n), x, torch.promote_types(x.dtype, norm.residual.dtype))
    operands = launch.operand(x, launch.m, launch.k), launch.operand(weight, launch.n, launch.k)
    others = (None if each is None else each.contiguous() for each in (bias, *norm[:4]))
    launch((triton.cdiv(rows, launch.m),), *operands, *others, normed, total, stats, rows, norm.eps)
    return normed, total, stats
