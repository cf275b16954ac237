"""Each op, forward and backward, beside eager PyTorch and `torch.compile`. `lib/op_cases.py` has the table of ops.

"of the bound" sets a time beside that of a copy of the bytes that must move, or of a matrix product of as many
operations if that takes longer. On a GPU the calls are replayed from CUDA graphs, since a short kernel takes less time
than the Python that launches it; "ms, launched" is the same work without a graph.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from lib import harness
from lib.compiling import NotAsLabelled, surely_compiled
from lib.harness import DTYPE, ON_GPU, Report, Row
from lib.op_cases import OPS, Case, Function, both_passes, nbytes, outputs
from lib.workloads import WORKLOADS

from chvit_kernels import BackendError, use_backend

COMPILED = "torch.compile"


def contenders(case: Case) -> dict[str, Function]:
    ours = {f"chvit {name}": use_backend(name)(case.op) for name in (case.backends if ON_GPU else ["auto"])}
    return ours | case.peers | {"eager": case.plain, COMPILED: surely_compiled(case.plain)}


def timed(calls: Sequence[Callable[[], object]], seconds: float, graphed: bool) -> harness.Timing:
    """The calls take turns; each has its own inputs, so that none finds them in the cache."""
    if graphed:
        graphs, pool = [torch.cuda.CUDAGraph() for _ in calls], torch.cuda.graph_pool_handle()
        calls[0]()  # Nothing may compile during a capture.
        for graph, call in zip(graphs, calls, strict=True):
            with torch.cuda.graph(graph, pool):
                call()
        calls = [graph.replay for graph in graphs]
    turns = itertools.cycle(calls)
    return harness.measure(lambda: next(turns)(), seconds)


def run_case(report: Report, op: str, case: Case, bound_ms: float, seconds: float) -> None:
    cotangents = [torch.randn_like(out) for out in outputs(case.plain, case.inputs)]
    expected = both_passes(case.plain, case.inputs, cotangents)
    count = harness.copies_past_the_cache(nbytes(case.inputs))
    copies = [[x.detach().clone().requires_grad_(x.requires_grad) for x in case.inputs] for _ in range(count)]

    def figures(function: Function) -> Row:
        for got, wanted in zip(both_passes(function, case.inputs, cotangents), expected, strict=True):
            harness.check_close(got, wanted)
        calls = [partial(both_passes, function, inputs, cotangents) for inputs in copies]
        both = timed(calls, seconds, graphed=ON_GPU)
        return {
            "ms": both.ms,
            "spread": both.spread,
            "ms, forward": timed([partial(function, *inputs) for inputs in copies], seconds, graphed=ON_GPU).ms,
            **({"ms, launched": timed(calls, seconds, graphed=False).ms} if ON_GPU else {}),
            "GB/s": case.moved / both.ms / 1e6,
            "TFLOP/s": case.flops / both.ms / 1e9,
            "of the bound": bound_ms / both.ms,
            "peak MB": harness.peak_mb(calls[0]),
        }

    rows: dict[str, Row] = {}
    for name, function in contenders(case).items():
        try:
            rows[name] = figures(function)
        except (RuntimeError, ArithmeticError) as failure:
            ours_failed = name.startswith("chvit") and not isinstance(failure, BackendError)
            if ours_failed or isinstance(failure, NotAsLabelled):
                raise
            report.skip(f"{name} on {op}, {case.name}", harness.reason(failure))
    for peer in "eager", COMPILED, "SDPA":
        if times := [row["ms"] for name, row in rows.items() if name.startswith(peer)]:
            for row in rows.values():
                row[f"x {peer}"] = min(times) / row["ms"]
    if ON_GPU:
        for column, goal in case.targets.items():
            report.target(f"{op}, {case.name}: {column}", rows.get(f"chvit {case.backends[0]}", {}).get(column), goal)
    for name, row in rows.items():
        report.add({"op": op, "case": case.name, "peer": name} | row)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--op", nargs="+", choices=list(OPS), default=list(OPS), help="by default, all of them")
    options = parser.parse_args()
    copy, product = harness.copy_gb_per_s(options.toy), harness.matmul_tflop_per_s(options.toy)
    note = f"In {DTYPE}. A copy moves {copy:,.0f} GB/s, and a matrix product does {product:.3g} TFLOP/s."
    if not ON_GPU:
        note += " No GPU: this timed small batches."
    if options.toy:
        note += f" At toy sizes, {COMPILED} only traces."
    report = Report("ops", options.out, note)
    with torch.compiler.set_stance(force_backend="eager" if options.toy else None):
        for op in options.op:
            for case in OPS[op](WORKLOADS["jump16"].sized(options.toy)):
                bound_ms = max(case.moved / copy / 1e6, case.flops / product / 1e9)
                run_case(report, op, case, bound_ms, 0.001 if options.toy else 0.1)
    report.finish()
    report.plot("case", ["of the bound", "peak MB"], "peer", "op", bars=True)


if __name__ == "__main__":
    main()
