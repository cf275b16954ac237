"""Attention's time, throughput and memory against sequence length, beside its peers, on shapes of your own.

It times the forward pass alone and both passes. The peers take turns, and each time is the median of its rounds.
`spread` is their interquartile range as a fraction of that. `x best peer` is the median of each round's own ratio to
the fastest peer that computes the same. It writes a CSV, JSON and a picture.
"""

import argparse
import csv
import importlib.util
import json
import statistics
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from lib import harness
from lib.attention_peers import PEERS, Batch, Peer, default_peers, kernel_of
from lib.attention_picture import draw
from lib.harness import DEVICE, DTYPE, NULL_GPU, ON_GPU, Report, Row, Timing
from torch import Tensor

from chvit import sample_channels
from chvit_kernels.attention import reference
from chvit_kernels.axial_attention.reference import sees

PASSES = {"forward": 1.0, "both": 3.5}  # with their operations, of which the backward pass has 2.5 times the forward's
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
LENGTHS = [197, 393, 785, 1569, 3137] + [6273] * ON_GPU
_CALLS_PER_TURN = 5 if ON_GPU else 1
_FEWEST_ROUNDS = 5


def count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def peer_names(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",")]
    if unknown := [name for name in names if name not in PEERS]:
        raise argparse.ArgumentTypeError(f"there is no peer {unknown[0]!r}; choose from {', '.join(PEERS)}")
    return names


def parse() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("--lengths", type=lambda text: sorted({*map(count, text.split(","))}), help="as 197,1569; default: from 197 up")
    add("--heads", type=count, default=6, help="default: 6")
    add("--head-size", type=count, default=64, help="default: 64")
    add("--dtype", choices=DTYPES, default=str(DTYPE).removeprefix("torch."), help="default: bfloat16 on a GPU")
    add("--tokens", type=count, help="of a batch, in whole sequences; default: 65536 on a GPU, 3200 on a CPU")
    add("--peers", type=peer_names, help=f"to set beside chvit, as sdpa,flex. There are {', '.join(PEERS)}")
    add("--channels", type=count, default=1, help="each length is 1 + C * N; for --hcs and the axial peers")
    add("--hcs", action="store_true", help="a ragged batch, whose sequences keep 1 to C channels")
    add("--seconds", type=float, default=1 if ON_GPU else 5, help="of rounds at each length; there are 5 at least")
    options = parser.parse_args()
    options.lengths = options.lengths or ([9, 17] if options.toy else LENGTHS)
    options.tokens = options.tokens or (40 if options.toy else 65536 if ON_GPU else 3200)
    options.peers = list(dict.fromkeys(["chvit", *(options.peers or default_peers())]))
    if options.channels == 1 and (options.hcs or any("axial" in name for name in options.peers)):
        parser.error("--hcs and the axial peers need --channels, as --channels 8")
    for length in options.lengths if options.channels > 1 else ():
        if length == 1 or (length - 1) % options.channels:
            parser.error(f"a length of {length} is not 1 + {options.channels} * N; change --lengths or --channels")
    return options


def batch_of(options: argparse.Namespace, length: int) -> Batch:
    patches, channels = (length - 1) // options.channels, options.channels
    lengths = [length] * max(1, round(options.tokens / length))
    if options.hcs:
        images = 2 * max(1, round(options.tokens / (2 + (channels + 1) * patches)))
        kept = sample_channels(torch.ones(images, channels, dtype=torch.bool), "balanced", torch.manual_seed(0))
        lengths = sorted((1 + kept.sum(1) * patches).tolist(), reverse=True)
    return Batch(lengths, options.heads, options.head_size, DTYPES[options.dtype], patches)


class Contender:
    """A peer with its inputs for one batch. Making one checks its result, and warms both passes up."""

    def __init__(self, name: str, batch: Batch) -> None:
        self.name, self.batch, self.is_axial = name, batch, "axial" in name
        self.peer: Peer = PEERS[name](batch)
        sample = batch.draw()
        self.kernel = kernel_of(name, partial(self.peer.run, *self._leaves(sample)))
        outputs = [out.detach() for out in self.peer.run(*self._leaves(sample))]
        self._check(sample, self.peer.packed(*outputs))
        self._cotangents = [torch.randn_like(out) for out in outputs]
        self._inputs = harness.rotating(lambda: self._leaves(batch.draw()), sample.nbytes)
        self.ms: dict[str, list[float]] = {kind: [] for kind in PASSES}
        self.peak_mb = {kind: harness.peak_mb(getattr(self, kind)) for kind in PASSES}

    def _leaves(self, qkv: Tensor) -> list[Tensor]:
        return [x.detach().requires_grad_() for x in self.peer.prepare(qkv)]

    def _check(self, qkv: Tensor, out: Tensor) -> None:
        """One head of the last sequence, on its first queries. Each is a batch of its own, with its own keys."""
        last = self.batch.lengths[-1]
        (q, k, v), place = qkv[-last:, :, :1].double().unbind(1), torch.arange(last, device=DEVICE)
        visible = sees(place[:64, None], place, self.batch.patches if self.is_axial else last, 1)
        expected = reference.attend(q[:64, None], k, v, self.batch.size**-0.5, visible)[:, 0]
        harness.check_close(out[-last:][:64, :1], expected, 1e-4 if out.dtype == torch.float32 and not ON_GPU else 3e-2)

    def forward(self) -> None:
        with torch.no_grad():
            self.peer.run(*next(self._inputs))

    def both(self) -> None:
        leaves = next(self._inputs)
        torch.autograd.grad(self.peer.run(*leaves), leaves, self._cotangents)

    def take_turn(self) -> None:
        for kind, times in self.ms.items():
            times.append(statistics.median(harness.time_calls(getattr(self, kind), _CALLS_PER_TURN)))

    def pairs(self) -> int:
        """The queries and keys that meet."""
        lengths, patches = self.batch.lengths, self.batch.patches
        return sum(n + (n - 1) * (patches + (n - 1) // patches) if self.is_axial else n * n for n in lengths)


@contextmanager
def leaving_out(report: Report, name: str, length: int) -> Iterator[None]:
    """A peer that cannot run is listed with the reason. chvit's own failure is an error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as failure:
        if name == "chvit" and not isinstance(failure, torch.OutOfMemoryError):
            raise
        report.skip(name, f"from a length of {length}: {harness.reason(failure)}")


def study(report: Report, options: argparse.Namespace, length: int) -> None:
    batch, contenders = batch_of(options, length), []
    for name in options.peers:
        with leaving_out(report, name, length):
            contenders.append(Contender(name, batch))
    end, rounds = time.monotonic() + (0 if options.toy or NULL_GPU else options.seconds), 0
    while contenders and (rounds < _FEWEST_ROUNDS or time.monotonic() < end):
        for contender in contenders[:: -1 if rounds % 2 else 1]:
            contender.take_turn()
        rounds += 1
    for kind in PASSES:
        for contender in contenders:
            report.add({"length": length} | figures(contender, contenders, kind))
    print(f"{length} tokens: {rounds} rounds", file=sys.stderr)


def figures(own: Contender, contenders: list[Contender], kind: str) -> Row:
    batch, timing = own.batch, Timing.of(own.ms[kind])
    peers = [one.ms[kind] for one in contenders if "chvit" not in one.name and one.is_axial == own.is_axial]
    best = min(peers, key=statistics.median, default=None)
    return {
        "sequences": len(batch.lengths), "tokens": sum(batch.lengths), "pass": kind, "peer": own.name,
        "kernel": own.kernel, "ms": timing.ms, "spread": timing.spread, "rounds": timing.runs,
        "tokens/s": 1e3 * sum(batch.lengths) / timing.ms,
        "TFLOP/s": PASSES[kind] * 4 * batch.heads * batch.size * own.pairs() / timing.ms / 1e9,
        "peak MB": own.peak_mb[kind],
        "x best peer": best and statistics.median(a / b for a, b in zip(best, own.ms[kind], strict=True)),
    }  # fmt: skip


def set_targets(report: Report) -> None:
    """Those of the headline workload, `jump16`."""
    rows = [row for row in report.rows if (row["length"], row["pass"]) == (1569, "both") and "axial" not in row["peer"]]
    ours = next((row["ms"] for row in rows if row["peer"] == "chvit-triton"), None)
    for kernels, goal in (("cuDNN", "FlashAttention-3", "FlashAttention-4"), 1.0), (("FlashAttention-2",), 1.4):
        theirs = min((row["ms"] for row in rows if row["kernel"] in kernels), default=None)
        report.target(f"attention on HCS lengths, x {' or '.join(kernels)}", ours and theirs and theirs / ours, goal)


def main() -> None:
    options = parse()
    batch = f"1 to {options.channels} channels of " * options.hcs
    note = f"{options.heads} heads of {options.head_size}, {options.dtype}, {batch}about {options.tokens:,} tokens."
    report = Report("attn_seq_len", options.out, note)
    for length in options.lengths:
        study(report, options, length)
    if ON_GPU and options.hcs and options.channels == 8:
        set_targets(report)
    report.finish()
    if not report.rows:
        sys.exit("nothing could be timed; lower --tokens or --lengths")
    print("spread: the quartiles' distance, over the median. x best peer: the median of each round's own ratio.")
    stem = options.out / report.name
    saved = json.loads(stem.with_suffix(".json").read_text())
    shape = {"heads": options.heads, "head size": options.head_size, "dtype": options.dtype, "device": saved["device"]}
    with stem.with_suffix(".csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*report.rows[0], *shape])
        writer.writeheader()
        writer.writerows(row | shape for row in report.rows)
    if importlib.util.find_spec("matplotlib") is None:
        print(f'The table is in {stem}.csv. The picture needs matplotlib, from pip install ".[plot]"')
    else:
        draw(saved, stem.with_suffix(".png"))
        print(f"The table is in {stem}.csv, and the picture in {stem}.png")


if __name__ == "__main__":
    main()
