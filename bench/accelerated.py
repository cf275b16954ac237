"""Hugging Face's DINOv2-S/14 after `chvit.accelerate`, beside the original, eager and compiled. They take turns.

The weights are random, so nothing is downloaded. On the null GPU it gives the host's time for the eager ones:

    python -m tests.null_gpu bench/accelerated.py --rounds 200
"""

import copy
from collections.abc import Callable
from contextlib import nullcontext

import torch
from lib import harness
from lib.compiling import surely_compiled
from lib.harness import DEVICE, NULL_GPU, ON_GPU
from torch import Tensor, nn
from transformers import Dinov2Config, Dinov2Model

import chvit
from chvit_kernels import use_backend


def runner(model: nn.Module, x: Tensor, training: bool, compiled: bool) -> Callable[[], Tensor]:
    def features(x: Tensor) -> Tensor:
        return model(x).last_hidden_state

    run = surely_compiled(features, False) if compiled else features

    def call() -> Tensor:
        with torch.autocast(DEVICE.type, torch.bfloat16, ON_GPU), torch.set_grad_enabled(training):
            return run(x)

    model.train(training)
    return harness.trainer(model, call) if training else call


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--side", type=int, default=518)
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 1)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--eager", action="store_true", help="leave the compiled ones out")
    options = parser.parse_args()
    side, width, depth, heads = (28, 32, 2, 2) if options.toy else (options.side, 384, 12, 6)
    config = Dinov2Config(hidden_size=width, num_hidden_layers=depth, num_attention_heads=heads, image_size=518)
    original, x = Dinov2Model(config).to(DEVICE), torch.randn(options.batch, 3, side, side, device=DEVICE)
    report = harness.Report("accelerated", options.out, f"DINOv2-S/14 on {list(x.shape)}.")
    if NULL_GPU:
        report.note = f"Processor time of the host, an {harness.processor()}, on {list(x.shape)}. No kernel ran."
        torch.backends.cuda.enable_cudnn_sdp(False)  # SDPA's flash kernel is the quickest to launch.
    with use_backend("triton") if NULL_GPU else nullcontext():  # A choice by timing would mean nothing there.
        models = {"original": original, "accelerated": chvit.accelerate(copy.deepcopy(original))}
        ways = {"": False} if options.eager or NULL_GPU else {"": False, ", compiled": True}
        for mode in "inference", "training":
            torch.compiler.reset()
            runs = {
                name + way: runner(model, x, mode == "training", compiled)
                for name, model in models.items()
                for way, compiled in ways.items()
            }
            expected = runs["original"]()
            for run in runs.values():
                harness.check_close(run(), expected)
            times = harness.in_turns(runs, options.rounds)
            for name, own in times.items():
                row = {"mode": mode, "model": name, "ms": harness.Timing.of(own).ms, "rounds": options.rounds}
                report.add(row | harness.ratio("x original", times["original"], own))
    report.finish()


if __name__ == "__main__":
    main()
