"""The chain's steps in Triton: buffers, tiles and grids."""

from typing import Any

import torch
from torch import Tensor

from chvit_kernels import tiles
from chvit_kernels.chain.linear_kernels import linear_dweight, linear_norm
from chvit_kernels.chain.mlp_kernels import mlp_backward, mlp_forward
from chvit_kernels.chain.norm_kernels import layer_norm_backward, layer_norm_forward
from chvit_kernels.launching import Launcher, cdiv, describe, dot_precision, tile_side
from chvit_kernels.runtime import fresh, workspace

# A product's kernel, and the sides of the tiles in which it reads its two operands.
_PRODUCTS = {
    "linear_dweight": (linear_dweight, "MN", "MK"),
    "linear_norm": (linear_norm, "MK", "NK"),
    "mlp_forward": (mlp_forward, "MK", "NK"),
    "mlp_backward": (mlp_backward, "MK", "KN"),
}


class _Product(Launcher):
    """A kernel that multiplies rows with a weight of N by K, or K by N, in tiles of `m`, `n` and `k`."""

    def __init__(self, name: str, device: torch.device, dtype: torch.dtype, precision: str, n: int, k: int) -> None:
        (kernel, *operands), tile = _PRODUCTS[name], dict(tiles.lookup(tiles.key(name, dtype), device))
        self._described, self.programs = tile.pop("DESCRIPTORS", 0), tile.pop("PROGRAMS", 0)
        self.m = tile["BLOCK_M"]
        self.n = tile["BLOCK_N"] = min(tile["BLOCK_N"], tile_side(n))  # A narrow layer gets narrow tiles.
        self.k = tile["BLOCK_K"] = min(tile["BLOCK_K"], tile_side(k))
        self._left, self._right = ([tile[f"BLOCK_{side}"] for side in sides] for sides in operands)
        if kernel is linear_norm and n > 384:  # Wider rows leave shared memory for fewer stages.
            tile["num_stages"] = min(tile["num_stages"], 2)
        super().__init__(kernel, device, N=n, K=k, PRECISION=precision, **tile, enable_fp_fusion=True)

    def multiply(self, grid: tuple[int, int, int], left: Tensor, right: Tensor, *rest: Any) -> None:
        left, right = left.contiguous(), right.contiguous()
        if self._described:
            left, right = describe(left, self._left), describe(right, self._right)
        self(grid, left, right, *rest)


_products = tiles.cached(_Product)


def _product(name: str, x: Tensor, n: int, k: int) -> _Product:
    return _products(name, x.device, x.dtype, dot_precision(x.dtype), n, k)


def _sum_dtype(x: Tensor, residual: Tensor) -> torch.dtype:
    """The kernels take nothing wider than float32."""
    return x.dtype if x.dtype == residual.dtype else torch.float32


def layer_backward(d_y: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    (rows, n), k = d_y.shape, x.shape[1]
    launch = _product("linear_dweight", x, n, k)
    across, down = cdiv(k, launch.k), cdiv(n, launch.n)
    shares = min(max(1, launch.programs // (across * down)), cdiv(rows, launch.m))
    d_weight, d_bias = workspace("d_weight", (shares, n, k), x), workspace("d_bias", (shares, n), x)
    launch.multiply((across, down, shares), d_y, x, d_weight, d_bias, rows)
    return d_weight.sum(0), d_bias.sum(0)


def fused_forward(
    x: Tensor, weight: Tensor, bias: Tensor,
    residual: Tensor, norm_weight: Tensor, norm_bias: Tensor, scale: Tensor | None, eps: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    rows, (n, k) = x.shape[0], weight.shape
    launch = _product("linear_norm", x, n, k)
    normed, stats = fresh((rows, n), x), fresh((rows, 2), x, torch.float32)
    total = fresh((rows, n), residual, _sum_dtype(x, residual))
    launch.multiply(
        (cdiv(rows, launch.m), 1, 1), x, weight,
        bias.contiguous(), residual.contiguous(), norm_weight.contiguous(), norm_bias.contiguous(), scale,
        normed, total, stats, rows, eps,
    )  # fmt: skip
    return normed, total, stats


def hidden_forward(x: Tensor, weight1: Tensor, bias1: Tensor, keep: bool) -> tuple[Tensor, Tensor | None]:
    rows, (units, width) = x.shape[0], weight1.shape
    launch = _product("mlp_forward", x, units, width)
    hidden, pre = fresh((rows, units), x), fresh((rows, units), x) if keep else None
    grid = cdiv(rows, launch.m) * cdiv(units, launch.n), 1, 1
    launch.multiply(grid, x, weight1, bias1.contiguous(), hidden, pre, rows)
    return hidden, pre


def hidden_backward(d_y: Tensor, weight2: Tensor, pre: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows, (width, units) = d_y.shape[0], weight2.shape
    launch = _product("mlp_backward", d_y, units, width)
    blocks = cdiv(rows, launch.m)
    d_pre, hidden = fresh((rows, units), pre), fresh((rows, units), pre)
    d_bias = workspace("d_bias", (blocks, units), pre)
    launch.multiply((blocks * cdiv(units, launch.n), 1, 1), d_y, weight2, pre.contiguous(), d_pre, hidden, d_bias, rows)
    return d_pre, hidden, d_bias.sum(0)


class _Norm(Launcher):
    """The table gives the elements of a program and of a thread; `rows` and the warps follow from the width."""

    def __init__(self, backward: bool, device: torch.device, width: int) -> None:
        kernel = layer_norm_backward if backward else layer_norm_forward
        tile, padded = tiles.lookup(kernel.fn.__name__, device), 1 << (width - 1).bit_length()
        self.rows, self.programs = max(1, tile["ELEMENTS"] // padded), tile.get("PROGRAMS", 0)
        warps = min(16, max(1, self.rows * padded // (32 * tile["PER_THREAD"])))
        super().__init__(kernel, device, D=width, BLOCK_D=padded, ROWS=self.rows, num_warps=warps)


_norm = tiles.cached(_Norm)


def _dense_rows(x: Tensor) -> Tensor:
    return x if x.stride(1) == 1 else x.contiguous()


def norm_forward(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    x, residual, (rows, width) = _dense_rows(x), _dense_rows(residual), x.shape
    launch = _norm(False, x.device, width)
    normed, stats = fresh(x.shape, x, dtype), fresh((rows, 2), x, torch.float32)
    total = fresh(x.shape, residual, _sum_dtype(x, residual))
    launch(
        (cdiv(rows, launch.rows), 1, 1), x, residual, weight.contiguous(), bias.contiguous(), scale,
        normed, total, stats, rows, x.stride(0), residual.stride(0), eps,
    )  # fmt: skip
    return normed, total, stats


def norm_backward(
    d_normed: Tensor, d_total: Tensor, total: Tensor, stats: Tensor,
    weight: Tensor, scale: Tensor | None, x_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d_normed, d_total, (rows, width) = _dense_rows(d_normed), _dense_rows(d_total), total.shape
    launch = _norm(True, total.device, width)
    programs = min(cdiv(rows, launch.rows), launch.programs)
    d_x, d_residual = fresh((rows, width), total, x_dtype), fresh((rows, width), total)
    partial = workspace("sums", (programs, 3, width), stats)
    launch(
        (programs, 1, 1), d_normed, d_total, total, stats, weight.contiguous(), scale,
        d_x, d_residual, partial, rows, d_normed.stride(0), d_total.stride(0),
    )  # fmt: skip
    return d_x, d_residual, partial.sum(0)
