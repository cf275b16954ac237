"""What axial attention and hidden patches save on a CPU: ChannelViT-S/16 on one image of 224 px, in float32.

Times are the process's CPU time on one thread, so other work on the machine changes them little. The rivals take turns,
and each figure is the median of those rounds. The backends are those that `chvit train` takes.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.harness import Report

import chvit
from chvit_kernels import use_backend


def build(channels: int, attention: str, toy: bool) -> tuple[Any, Tensor]:
    sizes = {"img_size": 64, "embed_dim": 32, "depth": 2, "num_heads": 2} if toy else {"img_size": 224}
    torch.manual_seed(0)
    model = chvit.channelvit_small(16, channels, attention=attention, **sizes).train()
    return model, torch.randn(1, channels, model.img_size, model.img_size)


def both_passes(model: Any, x: Tensor) -> None:
    model(x)[:, 0].sum().backward()


def trainer(model: Any, x: Tensor) -> Callable[[], None]:
    optimizer = chvit.adamw(model)

    def step() -> None:
        optimizer.zero_grad()
        both_passes(model, x)
        optimizer.step()

    return step


def encode(model: Any, x: Tensor, patches: Tensor | None) -> None:
    """The encoder's share of a masked step: every visible token forward and backward."""
    model.zero_grad()
    model.forward_tokens(x, patches=patches).tokens[..., 0].sum().backward()


def quarter_of(model: Any, channels: int) -> Tensor:
    """The visible patches [1, channels, V]. Axial attention needs the same ones in every channel."""
    count, draws = (model.img_size // model.patch_size) ** 2, channels if model.attention == "full" else 1
    return torch.rand(1, draws, count).argsort(2)[..., : count // 4].expand(1, channels, -1)


def check(toy: bool) -> None:
    """Hold the axial model to the masked formula, on few channels. This also warms the process up."""
    model, x = build(3, "axial", toy)
    for patches in None, quarter_of(model, 3):
        with torch.no_grad(), use_backend("reference"):
            expected = model.forward_tokens(x, patches=patches).tokens
        harness.check_close(model.forward_tokens(x, patches=patches).tokens.detach(), expected)


def cpu_seconds(rivals: list[Callable[[], None]], rounds: int) -> list[float]:
    def once(run: Callable[[], None]) -> float:
        start = time.process_time()
        run()
        return time.process_time() - start

    return [statistics.median(own) for own in zip(*([once(run) for run in rivals] for _ in range(rounds)), strict=True)]


def step_time(report: Report, rounds: int, toy: bool) -> None:
    steps = [trainer(*build(40, attention, toy)) for attention in ("full", "axial")]
    full, axial = cpu_seconds(steps, rounds)
    for attention, seconds in ("full", full), ("axial", axial):
        report.add({"case": "training step", "attention": attention, "channels": 40, "CPU s": seconds})
    report.target("a step on 40 channels, axial x full", full / axial, 2.5)


def memory(report: Report, toy: bool) -> None:
    """The peak holds the gradients, which do not grow; so what has to stay the same is the cost of one more channel."""
    counts, peaks = (5, 10, 20, 40), []
    for channels in counts:
        peaks.append(harness.peak_mb(partial(both_passes, *build(channels, "axial", toy))))
        report.add({"case": "forward and backward", "attention": "axial", "channels": channels, "peak MB": peaks[-1]})
    first, last = ((peaks[i + 1] - peaks[i]) / (counts[i + 1] - counts[i]) for i in (0, 2))
    report.target("MB for one more channel, from 20 to 40 x from 5 to 10", last / first, 1.1, at_most=True)


def hidden_patches(report: Report, rounds: int, toy: bool) -> None:
    for attention in "full", "axial":
        model, x = build(8, attention, toy)
        whole, quarter = cpu_seconds([partial(encode, model, x, own) for own in (None, quarter_of(model, 8))], rounds)
        for case, seconds in ("encoder, all patches", whole), ("encoder, 75% hidden", quarter):
            report.add({"case": case, "attention": attention, "channels": 8, "CPU s": seconds})
        report.target(f"the encoder with 75% hidden x with none, {attention}", quarter / whole, 1 / 3, at_most=True)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds needs to be 1 or more")
    if harness.ON_GPU:
        parser.error("this measures a CPU; hide the GPU with CUDA_VISIBLE_DEVICES=")
    torch.set_num_threads(1)
    report = Report("linear_in_channels", options.out, "CPU time of the process on one thread; medians of turns.")
    check(options.toy)
    hidden_patches(report, options.rounds, options.toy)
    memory(report, options.toy)
    step_time(report, options.rounds, options.toy)
    report.finish()


if __name__ == "__main__":
    main()
