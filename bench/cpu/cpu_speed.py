"""ChannelViT-S/16 on a CPU in float32, beside plain PyTorch with SDPA, `torch.compile` and ONNX Runtime.

A training step takes 2 x 8 x 224 x 224, and inference 4 x 5 x 224 x 224. All take turns, and each ratio is the median
over the rounds, so a machine's changing load cancels out. OMP_NUM_THREADS sets the threads.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.compiling import surely_compiled
from lib.harness import Report
from lib.plain_model import PlainChannelViT
from lib.workloads import WORKLOADS, Workload

import chvit
from chvit_kernels import onednn

Run = Callable[[], Tensor]
PLAIN, OURS, HALF = "plain SDPA", "chvit", "chvit, half the patches"


def models(w: Workload, channels: int, **keywords: Any) -> tuple[Any, nn.Module]:
    torch.manual_seed(0)
    plain = PlainChannelViT(w.side, w.patch, channels, w.dim, w.depth, w.heads, fused=True)
    sizes = {"img_size": w.side, "embed_dim": w.dim, "depth": w.depth, "num_heads": w.heads}
    ours = chvit.hcs_channelvit_small(w.patch, channels, hcs=None, **sizes, **keywords)
    ours.load_state_dict(plain.state_dict())
    return plain, ours


def training(w: Workload) -> dict[str, Run]:
    x, (plain, ours) = torch.randn(2, 8, w.side, w.side), models(w, 8)
    isolated = models(w, 8, attention="isolated")[1]
    return {
        PLAIN: harness.trainer(plain, partial(plain, x, torch.arange(8))),
        OURS: harness.trainer(ours, partial(ours, x)),
        HALF: harness.trainer(ours, lambda: ours(x, patches=torch.rand(2, 8, w.patches).argsort()[..., ::2].sort()[0])),
        "chvit, isolated": harness.trainer(isolated, partial(isolated, x)),
    }


def inference(w: Workload, report: Report) -> dict[str, Run]:
    x, ids, (plain, ours) = torch.randn(4, 5, w.side, w.side), torch.arange(5), models(w, 5)
    # The peers resample the positions ahead. In a graph, ONNX Runtime would copy a table whose size stays.
    positions = plain._resampled(w.side // w.patch, w.side // w.patch).detach()
    plain._resampled = lambda rows, cols: positions
    # Freezing lets the compiler pack the weights, and tuning lets it write products of its own where they beat MKL's.
    compiled = surely_compiled(plain.eval(), False, {"freezing": True, "max_autotune": True})
    runs: dict[str, Run] = {PLAIN: partial(plain, x, ids), "torch.compile": partial(compiled, x, ids)}
    runs[OURS] = partial(ours.eval(), x)
    if onednn.fast_bfloat16():
        runs["chvit, bfloat16"] = partial(torch.autocast("cpu", torch.bfloat16)(ours), x)
    try:
        runs["ONNX Runtime"] = on_onnx(plain, x, ids)
    except ImportError as failure:
        report.skip("ONNX Runtime", harness.reason(failure))
    return {name: torch.no_grad()(run) for name, run in runs.items()}


def on_onnx(plain: Any, x: Tensor, ids: Tensor) -> Run:
    """Its threads do not spin between calls, where they would take the cores from whoever has the next turn."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        torch.onnx.export(plain, (x, ids), path, input_names=["x", "ids"], external_data=False, verbose=False)
        session = onnxruntime.InferenceSession(path, options)
    return lambda: torch.from_numpy(session.run(None, {"x": x.numpy(), "ids": ids.numpy()})[0])


def compare(report: Report, case: str, runs: dict[str, Run], flops: float, rounds: int) -> dict[str, list[float]]:
    """`flops` are the plain model's. A large product takes its turns too, in each library."""
    expected, square = runs[PLAIN](), torch.randn(2048, 2048)
    for name, run in runs.items():
        got = run()
        if name not in (HALF, "chvit, isolated"):  # These compute something else.
            harness.check_close(got, expected, 3e-2 if "bfloat16" in name else 1e-4)
    products = {"default": torch.mm} | ({} if onednn.declines(square) else {"oneDNN": onednn.product})
    times = harness.in_turns(runs | {name: partial(one, square, square) for name, one in products.items()}, rounds)
    rate = 2 * len(square) ** 3 / min(harness.Timing.of(times.pop(name)).ms for name in products)
    peer = min((own for name, own in times.items() if OURS not in name), key=lambda own: harness.Timing.of(own).ms)
    for name, own in times.items():
        ms = harness.Timing.of(own).ms
        share = {} if "," in name else {"GFLOP/s": flops / ms / 1e6, "share of the best product's": flops / ms / rate}
        report.add(
            {"case": case, "who": name, "ms": ms, "rounds": rounds} | harness.ratio("x best peer", peer, own) | share
        )
    report.target(f"{case}, x the best peer", harness.ratio("x", peer, times[OURS])["x"], 1.3)
    return times


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=9, help="rounds of turns")
    parser.add_argument("--only", default="", help="training or inference")
    options = parser.parse_args()
    w, rounds = WORKLOADS["jump16"].sized(options.toy), 2 if options.toy else options.pairs
    report = Report("cpu_speed", options.out, "Medians of rounds in which all take turns, with the ratios' quartiles.")
    if options.only in "training":
        times = compare(report, "training", training(w), 3 * w.forward_flops(torch.tensor([8] * 2)), rounds)
        report.target("half the patches, x chvit with all", harness.ratio("x", times[OURS], times[HALF])["x"], 2.2)
    if options.only in "inference":
        compare(report, "inference", inference(w, report), w.forward_flops(torch.tensor([5] * 4)), rounds)
    report.finish()


if __name__ == "__main__":
    main()
