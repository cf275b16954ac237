"""ChannelViT-S/16 on a CPU, on 4 x 5 x 224 x 224, beside plain PyTorch with SDPA in float32.

The two take turns, and each figure is the median ratio of those pairs, so a machine's changing load cancels out.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.plain_model import PlainChannelViT

import chvit
from chvit_kernels.backends import recording

TARGETS = {"inference, float32": 1.4, "inference, bfloat16": 2.5, "training step, float32": 1.3}


def infer(call: Callable[[], Tensor], bfloat16: bool = False) -> Tensor:
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, bfloat16):
        return call()


def trainer(model: nn.Module, call: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """At a rate of 0, so that both models keep the same weights."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        optimizer.zero_grad()
        features = call()
        features[:, 0].sum().backward()
        optimizer.step()
        return features.detach()

    return step


def seconds(run: Callable[[], Tensor]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=9)
    parser.add_argument("--only", default="", help="time the cases whose name holds this text")
    options = parser.parse_args()
    side, dim, depth, heads = (32, 32, 2, 2) if options.toy else (224, 384, 12, 6)
    x, ids = torch.randn(4, 5, side, side), torch.arange(5)
    plain = PlainChannelViT(side, 16, 5, dim, depth, heads, fused=True)
    ours = chvit.hcs_channelvit_small(16, 5, img_size=side, embed_dim=dim, depth=depth, num_heads=heads, hcs=None)
    ours.load_state_dict(plain.state_dict())
    theirs, own = partial(plain, x, ids), partial(ours, x)
    cases: tuple[tuple[Callable[[], Tensor], Callable[[], Tensor]], ...] = (
        (partial(infer, theirs), partial(infer, own)),
        (partial(infer, theirs), partial(infer, own, True)),
        (trainer(plain, theirs), trainer(ours, own)),
    )
    report = harness.Report(
        "cpu_speed", options.out, "Medians of interleaved pairs, with the quartiles of their ratio."
    )
    for (name, target), (peer, run) in zip(TARGETS.items(), cases, strict=True):
        if options.only not in name:
            continue
        with recording() as ran:
            harness.check_close(run(), peer(), 3e-2 if "bfloat16" in name else 1e-4)
        pairs = [(seconds(peer), seconds(run)) for _ in range(2 if options.toy else options.pairs)]
        low, ratio, high = statistics.quantiles([a / b for a, b in pairs], n=4, method="inclusive")
        plain_s, own_s = map(statistics.median, zip(*pairs, strict=True))
        report.add({
            "case": name, "plain s": plain_s, "chvit s": own_s,
            "x plain": ratio, "quartiles": f"{low:.2f} to {high:.2f}", "pairs": len(pairs),
            "products": "/".join(sorted(ran["mlp"])), "attention": "/".join(sorted(ran["varlen_attention"])),
            "load": os.getloadavg()[0],
        })  # fmt: skip
        report.target(f"{name}, x plain SDPA in float32", ratio, target)
    report.finish()


if __name__ == "__main__":
    main()
