"""Count the bytes and operations of a training step, and estimate its time on an H100. It needs no GPU.

The step runs on fake tensors, under bfloat16 autocast, through the ops that a GPU would run. Each op counts as one
kernel that reads its arguments from memory and writes its results there, and takes as long as the slower of that
traffic and its arithmetic. Launches, caches and the optimizer are left out, so the times are estimates.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from lib import harness
from lib.workloads import WORKLOADS, Workload
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import chvit
from chvit_kernels import use_backend

# What good kernels are assumed to sustain on an H100, per second.
BYTES, PRODUCTS, ATTENTION = 2.7e12, 650e12, {"varlen_attention": 400e12, "varlen_attention_backward": 330e12}
VARIANTS = ("unfused", "fused", "fused, bfloat16 stream")


def _bytes(tree: Any) -> int:
    """An expanded axis is read once."""
    tensors = [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
    return sum(x.element_size() * math.prod(n for n, s in zip(x.shape, x.stride(), strict=True) if s) for x in tensors)


@dataclass
class Ledger(TorchDispatchMode):
    """Sums by op. `pairs` counts the query-key pairs of a batch, and `patches` its patches."""

    pairs: int
    patches: int
    launches: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)
    nanoseconds: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if op.is_view or "empty" in name or name == "_unsafe_view" or not _bytes(result):
            return result
        only_writes, gathers = name.startswith(("new_", "zeros", "ones")), name in ("index", "index_select")
        moved = _bytes(result) + (0 if only_writes else _bytes(result if gathers else args))
        self.launches[name] += 1
        self.moved[name] += moved
        self.nanoseconds[name] += round(
            1e9 * max(moved / BYTES, self.flops(name, args) / ATTENTION.get(name, PRODUCTS))
        )
        return result

    def flops(self, name: str, args: Any) -> float:
        if name in ("linear", "linear_add_layer_norm", "mlp_hidden", "mlp_hidden_backward"):
            return 2 * len(args[0]) * args[1].numel()
        if name in ("weight_gradient", "weight_and_bias_gradient"):
            return 2 * args[0].numel() * args[1].shape[1]
        if name in ("mm", "addmm"):
            return 2 * args[-2].numel() * args[-1].shape[1]
        if name in ATTENTION:  # Two products forward, and five backward.
            return (10 if name.endswith("backward") else 4) * self.pairs * args[0].shape[-2:].numel()
        if name.startswith("patch_embed"):
            return 2 * self.patches * args[2 if name.endswith("backward") else 1].numel()
        return 0


def count(w: Workload, variant: str) -> tuple[Ledger, int]:
    """The ledger of one step with balanced sampling and drop-path, and the bytes kept for its backward pass."""
    torch.manual_seed(0)
    model = chvit.ChannelVisionTransformer(
        w.side, w.patch, w.channels, 0, w.dim, w.depth, w.heads, qkv_bias=True, drop_path_rate=0.1,
        hcs="balanced", bfloat16_stream="bfloat16" in variant,
    )  # fmt: skip
    if variant == "unfused":  # A layer with a hook is called as it is.
        model.blocks.trim_last = False
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(lambda *_: None)
    shape = w.batch, w.channels, w.side, w.side
    plan = model.plan(torch.empty(shape))
    lengths = plan.cu_seqlens_host.diff().tolist()
    ledger, kept = Ledger(sum(n * n for n in lengths), sum(lengths) - len(lengths)), {}

    def keep(x: Tensor) -> Tensor:
        if not isinstance(x, nn.Parameter):
            kept[id(x.untyped_storage())] = x.untyped_storage()
        return x

    with FakeTensorMode(allow_non_fake_inputs=True), use_backend("triton"), ledger:
        with torch.autocast("cpu", torch.bfloat16), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            loss = model(torch.empty(shape), plan=plan).sum()
        torch.autograd.grad(loss, list(model.parameters()))
    return ledger, sum(storage.nbytes() for storage in kept.values())


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--workloads", nargs="+", default=["jump16", "so2sat"], choices=WORKLOADS)
    parser.add_argument("--by-op", action="store_true", help="also list each step's ops")
    options = parser.parse_args()
    note = "Counted, not timed. `unfused` has the fused add + LayerNorm, but plain layers and a whole last block."
    report = harness.Report("step_count", options.out, note)
    for name in options.workloads:
        w, unfused = WORKLOADS[name].sized(True) if options.toy else WORKLOADS[name], 0.0
        for variant in VARIANTS:
            ledger, kept = count(w, variant)
            ms = ledger.nanoseconds.total() / 1e6
            unfused = unfused or ms
            report.add({
                "workload": name, "step": variant, "ops": ledger.launches.total(),
                "GB moved": ledger.moved.total() / 1e9, "GB kept": kept / 1e9,
                "estimated ms": ms, "x unfused": unfused / ms,
            })  # fmt: skip
            if options.by_op:
                rows = [
                    {"op": op, "calls": ledger.launches[op], "GB": ledger.moved[op] / 1e9, "estimated ms": time / 1e6}
                    for op, time in ledger.nanoseconds.most_common(12)
                ]
                print(f"{name}, {variant}\n\n{harness.markdown(rows)}\n")
    report.finish()


if __name__ == "__main__":
    main()
