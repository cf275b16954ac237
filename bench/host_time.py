"""The host's time for an eager step of the swapped import, beside that of plain SDPA blocks.

A GPU cannot go faster than the host feeds it. This runs on the null GPU, where no kernel takes any time:

    python -m tests.null_gpu bench/host_time.py

The peer has no embedding and no channel sampling, and is given its tokens.
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
from lib import harness
from lib.harness import DEVICE, Row
from lib.ladder import DROP_PATH
from lib.plain_model import Block
from lib.workloads import WORKLOADS
from torch import Tensor, nn

import chvit
from chvit_kernels import use_backend
from tests import null_gpu

WARM_UP = 20


def stepper(model: nn.Module, x: Tensor, training: bool) -> Callable[[], float]:
    """A step that gives its processor time in milliseconds, over all threads."""
    optimizer = torch.optim.AdamW(model.train(training).parameters(), fused=True)

    def step() -> float:
        start = time.process_time()
        with torch.autocast("cuda", torch.bfloat16), torch.set_grad_enabled(training):
            out = model(x)
        if training:
            out.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return 1e3 * (time.process_time() - start)

    return step


def launches(step: Callable[[], float]) -> int:
    null_gpu.counts()
    step()
    return int(null_gpu.counts()["launches"])


def in_turns(ours: Callable[[], float], peer: Callable[[], float], pairs: int) -> Row:
    times = [(ours(), peer()) for _ in range(WARM_UP + pairs)][WARM_UP:]
    low, ratio, high = statistics.quantiles([own / other for own, other in times], n=4)
    own, other = map(statistics.median, zip(*times, strict=True))
    row = {"chvit ms": own, "plain ms": other, "ratio": ratio, "lower quartile": low, "upper quartile": high}
    return row | {"chvit launches": launches(ours), "plain launches": launches(peer)}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=200, help="timed steps of each")
    parser.add_argument("--backend", default="triton", help="a choice by timing would mean nothing here")
    options = parser.parse_args()
    if not harness.NULL_GPU:
        sys.exit("A real GPU would make the host wait. Run: python -m tests.null_gpu bench/host_time.py")
    w = WORKLOADS["jump16"].sized(options.toy)
    sizes = {"img_size": w.side, "embed_dim": w.dim, "depth": w.depth, "num_heads": w.heads}
    ours = chvit.hcs_channelvit_small(w.patch, w.channels, drop_path_rate=DROP_PATH, **sizes).to(DEVICE)
    plain = nn.Sequential(*(Block(w.dim, w.heads, True, DROP_PATH * i / (w.depth - 1)) for i in range(w.depth)))
    images = torch.empty(w.batch, w.channels, w.side, w.side, device=DEVICE)
    tokens = torch.empty(w.batch, 1 + (w.channels + 1) * w.patches // 2, w.dim, device=DEVICE, requires_grad=True)
    torch.backends.cuda.enable_cudnn_sdp(False)  # SDPA's flash kernel is the quickest to launch.
    report = harness.Report("host_time", options.out)
    report.note = f"Processor time of the host, an {harness.processor()}. No kernel ran."
    with use_backend(options.backend):
        for mode in "training", "inference":
            pair = stepper(ours, images, mode == "training"), stepper(plain.to(DEVICE), tokens, mode == "training")
            report.add({"mode": mode} | in_turns(*pair, options.pairs))
    report.finish()


if __name__ == "__main__":
    main()
