"""Residual add + LayerNorm, forward and backward, beside eager and compiled PyTorch and a plain copy."""

from collections.abc import Callable
from functools import partial

import harness
import torch
import torch.nn.functional as F
from compiling import surely_compiled
from harness import DEVICE, DTYPE, ON_GPU, Report
from torch import Tensor

from chvit_kernels import add_layer_norm

OURS = "chvit triton" if ON_GPU else "chvit torch"
Norm = Callable[..., tuple[Tensor, Tensor]]


def eager(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    total = residual + x * scale[:, None]
    return F.layer_norm(total, weight.shape, weight, bias, 1e-6).to(x.dtype), total


def run_case(report: Report, rows: int, width: int, copy: float, toy: bool) -> None:
    weight, bias = (torch.randn(width, device=DEVICE, requires_grad=True) for _ in range(2))
    scale = (torch.rand(rows, device=DEVICE) > 0.1) / 0.9

    def make() -> list[Tensor]:
        return [torch.randn(rows, width, device=DEVICE, dtype=d, requires_grad=True) for d in (DTYPE, torch.float32)]

    cotangents = [x.detach() for x in make()]
    narrow, wide = (x.nbytes for x in cotangents)
    inputs, moved = harness.rotating(make, narrow + wide), 4 * narrow + 5 * wide

    def step(norm: Norm) -> None:
        leaves = [*next(inputs), weight, bias]
        torch.autograd.grad(norm(*leaves, scale=scale), leaves, cotangents)

    peers: dict[str, Norm] = {OURS: partial(add_layer_norm, backend=OURS.split()[1]), "eager": eager}
    if ON_GPU:
        peers["compiled"] = surely_compiled(eager)
    found: list[harness.Row] = []
    for name, norm in peers.items():
        sample = *next(inputs), weight, bias
        harness.check_close(norm(*sample, scale=scale)[0].detach(), eager(*sample, scale=scale)[0].detach())  # type: ignore
        timing = harness.measure(partial(step, norm), 0.001 if toy else 0.2)
        rate = moved / timing.ms / 1e6
        found.append({
            "rows": rows, "width": width, "peer": name, "ms": timing.ms, "spread": timing.spread, "GB/s": rate,
            "of a copy": rate / copy, "peak MB": harness.peak_mb(partial(step, norm)),
        })  # fmt: skip
    for row in found:
        report.add(row | {"x best peer": min(peer["ms"] for peer in found[1:]) / row["ms"]})
    if ON_GPU and width == 384:
        report.target("add + LayerNorm, share of copy bandwidth", moved / found[0]["ms"] / 1e6 / copy, 0.85)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    note = "bfloat16 into a float32 stream." if ON_GPU else "No GPU: this timed the torch backend in float32."
    report, copy = Report("layer_norm", options.out, note), harness.copy_gb_per_s(options.toy)
    for width in 384, 192, 768, 1024:
        run_case(report, 16 if options.toy else 56_512 if ON_GPU else 7_064, width, copy, options.toy)
    report.finish()
    report.plot("width", ["GB/s"], "peer", bars=True)


if __name__ == "__main__":
    main()
