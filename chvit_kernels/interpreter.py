"""A test of Triton's interpreter, which stores bfloat16 as integers and may compute on them as such."""

import torch
import triton
import triton.language as tl


@triton.jit
def _probe(x_ptr: tl.tensor, product_ptr: tl.tensor, sum_ptr: tl.tensor) -> None:
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    x = tl.load(x_ptr + at).to(tl.bfloat16)
    tl.store(product_ptr + at, tl.dot(x, x))
    tl.store(sum_ptr + at, x + tl.full([16, 16], 0.3, tl.bfloat16))


def computes_bfloat16() -> bool:
    """Whether a cast, a constant, a sum and a product in bfloat16 all come out as on a GPU."""
    x = torch.linspace(-2, 3, 256, dtype=torch.float32, device="cpu").view(16, 16)
    product, total, rounded = torch.empty_like(x), torch.empty_like(x), x.bfloat16()
    try:
        _probe[(1,)](x, product, total)
    except triton.TritonError:
        return False
    exact_product = (rounded.double() @ rounded.double()).float()
    return torch.allclose(product, exact_product, atol=1e-4) and total.equal(
        (rounded + rounded.new_tensor(0.3)).float()
    )
