"""How a step's time and memory grow with ten times the batch and ten times the channels; and what raggedness costs."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.harness import DEVICE, ON_GPU, Report, Timing
from lib.workloads import WORKLOADS, Workload

import chvit


def build(w: Workload) -> nn.Module:
    sizes = {"img_size": w.side, "embed_dim": w.dim, "depth": w.depth, "num_heads": w.heads}
    return chvit.channelvit_small(w.patch, w.channels, **sizes).to(DEVICE)


def passes(model: nn.Module, calls: list[tuple[Tensor, dict[str, Tensor]]]) -> None:
    """Forward and backward, into gradients that are already there, so that the peak is that of the activations."""
    for x, selection in calls:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
            loss = model(x, **selection)[:, 0].sum()
        loss.backward()


def in_turns(runs: list[Callable[[], None]], rounds: int) -> list[Timing]:
    times = [[harness.time_calls(run, 1)[0] for run in runs] for _ in range(1 + rounds)][1:]
    return [Timing.of(column) for column in zip(*times, strict=True)]


def growth(report: Report, base: Workload, rounds: int) -> None:
    cases = {
        "base": base,
        "10 x batch": replace(base, batch=10 * base.batch),
        "10 x channels": replace(base, channels=10 * base.channels),
    }
    runs: list[Callable[[], None]] = [
        partial(passes, build(w), [(torch.randn(w.batch, w.channels, w.side, w.side, device=DEVICE), {})])
        for w in cases.values()
    ]
    for (case, w), run, timing in zip(cases.items(), runs, in_turns(runs, rounds), strict=True):
        tokens, work = w.batch * (1 + w.channels * w.patches), 3 * w.forward_flops(torch.full((w.batch,), w.channels))
        row = {"case": case, "tokens": tokens, "GFLOP": work / 1e9, "ms": timing.ms, "spread": timing.spread}
        row = report.add(row | {"peak MB": harness.peak_mb(run)})
        grown = {key: row[key] / report.rows[0][key] for key in ("tokens", "GFLOP", "ms", "peak MB")}
        if case != "base":
            report.target(f"{case}: growth of time over that of the work", grown["ms"] / grown["GFLOP"], 1.0, True)
            report.target(
                f"{case}: growth of memory over that of the tokens", grown["peak MB"] / grown["tokens"], 1.0, True
            )


def raggedness(report: Report, w: Workload, rounds: int) -> None:
    model, x = build(w), torch.randn(w.batch, w.channels, w.side, w.side, device=DEVICE)
    counts = w.draw("balanced", torch.Generator().manual_seed(0)).sum(1)
    groups = [(x[counts == m, :m], {"channels": torch.arange(m)}) for m in counts.unique().tolist()]
    ragged = [(x, {"mask": torch.arange(w.channels) < counts[:, None]})]
    timings = in_turns([partial(passes, model, calls) for calls in (ragged, groups)], rounds)
    for case, timing in zip(("one ragged batch", "its images in dense groups"), timings, strict=True):
        tokens, work = int(w.batch + counts.sum() * w.patches), 3 * w.forward_flops(counts)
        report.add({"case": case, "tokens": tokens, "GFLOP": work / 1e9, "ms": timing.ms, "spread": timing.spread})
    report.target("a ragged batch's time over that of dense groups", timings[0].ms / timings[1].ms, 1.15, True)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    note = "bfloat16." if ON_GPU else "No GPU: this timed float32; growth with 4 blocks."
    report = Report("scaling", options.out, f"ChannelViT-S/16 at 224 px, forward and backward. {note}")
    jump16, rounds = WORKLOADS["jump16"].sized(options.toy), 1 if options.toy else 3
    small = (
        replace(jump16, channels=3, batch=16)
        if ON_GPU
        else replace(jump16, channels=1, batch=1, depth=min(4, jump16.depth))
    )
    growth(report, small, rounds)
    raggedness(report, jump16 if ON_GPU else replace(jump16, batch=4), rounds)
    report.finish()


if __name__ == "__main__":
    main()
