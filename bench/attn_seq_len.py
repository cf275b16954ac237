"""Attention's throughput and memory against sequence length, forward and backward, beside its peers.

Axial attention stands beside them, with the peers that can take its mask.
"""

import warnings
from functools import partial

import torch
from lib import harness
from lib.attention_peers import AXIAL_PEERS, OURS, OURS_AXIAL, PEERS, TORCH_VARLEN, NotApplicable, Peer, varlen_kernel
from lib.harness import DEVICE, DTYPE, ON_GPU, Report, Row
from lib.workloads import Workload
from torch import Tensor

from chvit_kernels.attention import reference
from chvit_kernels.axial_attention.reference import sees

HEADS, SIZE = 6, 64


def lengths_of(patch: int, channels: int, ragged: bool, toy: bool) -> tuple[list[int], int]:
    """The lengths of images of 224 px, longest first, and the patches of a plane.

    On a GPU they are as many as make about the tokens of a `jump16` batch.
    """
    workload = Workload("", channels, 2 * patch if toy else 224, patch, 1, 1)
    images = max(2, 2 * round(50_000 / (channels * workload.patches))) if ON_GPU and not toy else 1 + ragged
    counts = Workload("", channels, 0, patch, images, 0).draw(
        "balanced" if ragged else None, torch.Generator().manual_seed(0)
    )
    return sorted((1 + counts.sum(1) * workload.patches).tolist(), reverse=True), workload.patches


def pairs_of(length: int, patches: int | None) -> int:
    """The queries and keys that meet."""
    return length**2 if patches is None else length + (length - 1) * (patches + (length - 1) // patches)


def time_peer(peer: Peer, lengths: list[int], seconds: float, patches: int | None = None) -> Row:
    """With `patches`, the peer attends in the axial pattern."""
    rows, last = sum(lengths), lengths[-1]

    def make() -> Tensor:
        return torch.randn(rows, 3, HEADS, SIZE, device=DEVICE, dtype=DTYPE)

    # The check: one head of the shortest sequence, on a sample of its queries.
    sample = make()
    out = peer.run(peer.prepare(sample).requires_grad_())
    q, k, v = sample[-last:, :, :1].detach().double().unbind(1)
    place = torch.arange(last, device=DEVICE)
    # Each query is a batch of its own, so that it has its own keys.
    visible = sees(place[:256, None], place, patches or last, 1)
    expected = reference.attend(q[:256, None], k, v, SIZE**-0.5, visible)[:, 0]
    harness.check_close(peer.packed(out.detach())[-last:][:256, :1], expected)
    cotangent, nbytes = torch.randn_like(out), sample.nbytes
    inputs = harness.rotating(lambda: peer.prepare(make()).requires_grad_(), nbytes)
    del sample, out

    def step() -> None:
        qkv = next(inputs)
        torch.autograd.grad(peer.run(qkv), qkv, cotangent)

    timing = harness.measure(step, seconds)
    pairs = sum(pairs_of(length, patches) for length in lengths)
    flops = 3.5 * 4 * HEADS * SIZE * pairs  # Backward counts 2.5 times the forward.
    moved = 4 * nbytes  # Read qkv, write out; read qkv, out and its gradient, write qkv's.
    rates = {"TFLOP/s": flops / timing.ms / 1e9, "GB/s": moved / timing.ms / 1e6}
    return {"ms": timing.ms, "spread": timing.spread, **rates, "peak MB": harness.peak_mb(step)}


def run_case(report: Report, patch: int, channels: int, ragged: bool, toy: bool) -> dict[str, float]:
    lengths, patches = lengths_of(patch, channels, ragged, toy)
    case = f"patch {patch}, {'HCS' if ragged else 'dense'}"
    rows: list[Row] = []
    axial = AXIAL_PEERS if channels >= 8 or toy else {}
    for name in *PEERS, *axial:
        try:
            with warnings.catch_warnings(action="ignore"):
                peer = axial[name](lengths, patches) if name in axial else PEERS[name](lengths)
                figures = time_peer(peer, lengths, 0.001 if toy else 0.1, patches if name in axial else None)
                if name == TORCH_VARLEN:
                    qkv = torch.zeros(sum(lengths), 3, HEADS, SIZE, device=DEVICE, dtype=DTYPE)
                    name = f"{name}, on {varlen_kernel(partial(peer.run, qkv))}"
        except NotApplicable:
            continue
        except Exception as failure:
            if name in (OURS, OURS_AXIAL):
                raise
            report.skip(name, harness.reason(failure))
            continue
        rows.append(
            {"case": case, "channels": channels, "tokens": sum(lengths), "longest": lengths[0], "peer": name} | figures
        )
    ms = {row["peer"]: row["ms"] for row in rows}
    for row in rows:  # A peer is one that computes the same.
        peers = [ms[name] for name in ms if not name.startswith("chvit") and (name in axial) == (row["peer"] in axial)]
        ratios = {"x full": ms[OURS] / row["ms"]} if row["peer"] in axial else {}
        report.add(row | {"x best peer": min(peers) / row["ms"] if peers else None} | ratios)
    return {name: time for name, time in ms.items() if name not in axial}


def set_targets(report: Report, ms: dict[str, float]) -> None:
    def against(*names: str) -> float | None:
        times = [ms[name] for name in names if name in ms]
        return min(times) / ms[OURS] if times else None

    report.target(
        "attention on HCS lengths, x the fastest peer", against(*(n for n in ms if not n.startswith("chvit"))), 1.0
    )
    newest = (name for name in ms if name.endswith(("on cuDNN", "FlashAttention-3", "FlashAttention-4")))
    report.target("attention, x the fastest of ragged cuDNN, FlashAttention-3 and -4", against(*newest), 1.0)
    report.target("attention, x FlashAttention-2", against(*(n for n in ms if n.endswith("FlashAttention-2"))), 1.4)
    report.target("attention, x padded SDPA", against("SDPA, padded", "SDPA cuDNN, padded"), 2.0)


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    note = "bfloat16." if ON_GPU else "No GPU: this timed the torch backend in float32, up to 1,569 tokens."
    report = Report("attn_seq_len", options.out, f"6 heads of 64, forward and backward. {note}")
    # The headline case comes first, so that a time limit cannot lose it.
    cases = [(patch, c, ragged) for c in (8, 1, 2, 4, 16, 32) for patch in (16, 8) for ragged in (True, False)]
    cases.insert(1, (16, 40, False))  # The one that axial attention is for.
    for patch, channels, ragged in cases[:6] if options.toy else cases:
        if ON_GPU or options.toy or channels * (224 // patch) ** 2 <= 1568:
            ms = run_case(report, patch, channels, ragged, options.toy)
            if (patch, channels, ragged) == cases[0] and ON_GPU:
                set_targets(report, ms)
    report.rows.sort(key=lambda row: (row["case"], row["channels"]))
    report.finish()
    report.plot("longest", ["TFLOP/s", "ms", "peak MB"], "peer", "case")


if __name__ == "__main__":
    main()
