"""The patch embedding, forward and backward, beside the official formula in eager and compiled PyTorch."""

from collections.abc import Callable
from dataclasses import replace

import harness
import torch
import torch.nn.functional as F
from compiling import surely_compiled
from harness import DEVICE, DTYPE, ON_GPU, Report
from torch import Tensor
from workloads import WORKLOADS, Workload

from chvit_kernels import patch_embed, plan_planes

OURS = "chvit triton" if ON_GPU else "chvit torch"


def official(x: Tensor, kept: Tensor, stats: tuple[Tensor, ...], *parameters: Tensor) -> Tensor:
    """Normalise, pick the channels, convolve, add the embeddings, transpose and join CLS: a pass for each."""
    weight, bias, channel_embed, pos_embed, cls_token = parameters
    if stats:
        x = (x.float() - stats[0][:, None, None]) / stats[1][:, None, None]
    size = weight.shape[1]
    tokens = F.conv3d(x[:, None, kept], weight[:, None, None], bias, (1, size, size))
    tokens = (tokens + channel_embed[kept].T[:, :, None, None]).flatten(2).mT + pos_embed.repeat(len(kept), 1)
    return torch.cat([cls_token.expand(len(x), 1, -1), tokens], 1).flatten(0, 1)


def run_case(report: Report, workload: Workload, pixels: torch.dtype, limits: tuple[float, float], toy: bool) -> None:
    w, raw = workload, not pixels.is_floating_point
    kept = torch.arange(w.channels)[::2]  # About HCS's mean, and one draw for the batch, as the official code needs.
    planes = plan_planes(torch.isin(torch.arange(w.channels), kept).expand(w.batch, -1), device=DEVICE)
    kept = kept.to(DEVICE)
    shapes = (w.dim, w.patch, w.patch), (w.dim,), (w.channels, w.dim), (w.patches, w.dim), (w.dim,)
    parameters = [(0.05 * torch.randn(shape, device=DEVICE)).requires_grad_() for shape in shapes]
    stats = tuple(torch.full((w.channels,), value, device=DEVICE) for value in (128.0, 64.0)) if raw else ()
    keywords = dict(zip(("mean", "std"), stats, strict=False))

    def make() -> Tensor:
        shape = w.batch, w.channels, w.side, w.side
        return torch.randint(256, shape, device=DEVICE).to(pixels) if raw else torch.randn(shape, device=DEVICE)

    sample = make()
    inputs = harness.rotating(make, sample.nbytes // 2)
    expected = official(sample, kept, stats, *parameters).detach()
    cotangent = torch.randn_like(expected)
    moved = 2 * (sample.nbytes * len(kept) / w.channels + expected.nbytes)  # Kept pixels and tokens, once each way.
    flops = 4 * (len(expected) - w.batch) * w.dim * w.patch**2
    floor_ms = max(moved / limits[0] / 1e6, flops / limits[1] / 1e9)

    peers: dict[str, Callable[[Tensor], Tensor]] = {
        OURS: lambda x: patch_embed(x, planes, *parameters, **keywords, backend=OURS.split()[1]),  # type: ignore
        "eager": lambda x: official(x, kept, stats, *parameters),
    }
    if ON_GPU:
        peers["compiled"] = surely_compiled(peers["eager"])
    else:
        report.skip("compiled", "compiling for a CPU would take most of the two minutes")
    rows: list[harness.Row] = []
    for name, embed in peers.items():
        embed = torch.autocast(DEVICE.type, DTYPE)(embed) if ON_GPU else embed

        def step(embed: Callable[[Tensor], Tensor] = embed) -> None:
            torch.autograd.grad(embed(next(inputs)), parameters, cotangent)

        harness.check_close(embed(sample).detach(), expected)
        timing = harness.measure(step, 0.001 if toy else 0.2)
        rows.append({
            "workload": w.name, "pixels": str(pixels).removeprefix("torch."), "peer": name, "ms": timing.ms,
            "spread": timing.spread, "GB/s": moved / timing.ms / 1e6, "TFLOP/s": flops / timing.ms / 1e9,
            "of the bound": floor_ms / timing.ms, "peak MB": harness.peak_mb(step),
        })  # fmt: skip
    for row in rows:
        report.add(row | {"x best peer": min(peer["ms"] for peer in rows[1:]) / row["ms"]})
    if ON_GPU and w.name == "jump16" and not raw:
        report.target("patch embedding, share of the copy or matrix bound", rows[0]["of the bound"], 0.8)
        report.target("patch embedding, x eager", rows[1]["ms"] / rows[0]["ms"], 2.0)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    limits = harness.copy_gb_per_s(options.toy), harness.matmul_tflop_per_s(options.toy)
    note = "bfloat16 autocast." if ON_GPU else "No GPU: this timed the torch backend in float32, on small batches."
    bounds = f"A copy moves {limits[0]:,.0f} GB/s, and a matrix product does {limits[1]:.3g} TFLOP/s."
    report = Report("patch_embed", options.out, f"Every other channel kept, forward and backward. {note} {bounds}")
    for workload in *WORKLOADS.values(), replace(WORKLOADS["jump16"], name="jump14", patch=14):
        for pixels in (torch.float32, torch.uint16) if workload.name == "jump16" else (torch.float32,):
            run_case(report, workload.sized(options.toy), pixels, limits, options.toy)
    report.finish()
    report.plot("workload", ["GB/s", "peak MB"], "peer", "pixels", bars=True)


if __name__ == "__main__":
    main()
