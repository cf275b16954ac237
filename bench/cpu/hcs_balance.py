"""The cost of waiting for the slowest rank, by HCS mode: counted for 1 to 64 ranks, and timed on two processes."""

import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from lib import harness
from lib.harness import Report
from lib.workloads import WORKLOADS, Workload

import chvit
from chvit.sampling import MODES

RANKS = (1, 2, 4, 8, 16, 32, 64)


def counted(report: Report, steps: int) -> None:
    """A step lasts as long as its busiest rank; the cost is that rank's work over the mean work."""
    workload, generator = WORKLOADS["jump16"], torch.Generator().manual_seed(0)
    for mode in MODES:
        draws = [workload.forward_flops(workload.draw(mode, generator).sum(1)) for _ in range(steps * RANKS[-1])]
        work = torch.tensor(draws, dtype=torch.float64)
        for ranks in RANKS:
            cost = work.view(-1, ranks).amax(1).mean() / work.mean()
            report.add({"how": "counted", "mode": mode, "ranks": ranks, "slowest / mean": cost.item()})


def rank_main(rank: int, folder: str, w: Workload, steps: int) -> None:
    """Times this rank's own work, up to where it would wait for the other; then the step goes on to the all-reduce."""
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if Path("/sys/class/net/lo").exists() else "lo0")
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    found = {}
    for mode in MODES:
        torch.manual_seed(rank)
        model = chvit.channelvit_small(
            w.patch, w.channels, img_size=w.side, embed_dim=w.dim, depth=w.depth, num_heads=w.heads, hcs=mode
        )
        parallel, x = DistributedDataParallel(model), torch.randn(w.batch, w.channels, w.side, w.side)
        done: list[float] = []
        model.cls_token.register_hook(
            lambda _, done=done: done.append(time.perf_counter())
        )  # Among the last gradients.
        own, whole = [], []
        for _ in range(1 + steps):
            start = time.perf_counter()
            parallel(x)[:, 0].sum().backward()
            own.append(done[-1] - start)
            whole.append(time.perf_counter() - start)
        found[mode] = own[1:], whole[1:]
    Path(folder, f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def timed(report: Report, workload: Workload, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(rank_main, (folder, workload, steps), nprocs=2)
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]
    for mode in MODES:
        own, whole = torch.tensor([rank[mode] for rank in ranks]).unbind(1)
        cost = own.amax(0).mean() / own.mean()
        row = {"how": "two CPU processes", "mode": mode, "ranks": 2, "slowest / mean": cost.item()}
        report.add(row | {"ms per step": 1e3 * whole.mean().item()})


def main() -> None:
    toy = (options := harness.parser(__doc__).parse_args()).toy
    note = "Counted: real draws for jump16, 64 images a rank. Timed: gloo, 2 blocks of width 96 on 8 images of 96 px."
    report = Report("hcs_balance", options.out, note)
    counted(report, 2 if toy else 200)
    small = replace(WORKLOADS["jump16"], side=96, batch=8, dim=96, depth=2, heads=3)
    timed(report, small.sized(True) if toy else small, 2 if toy else 100)
    report.finish()
    report.plot("ranks", ["slowest / mean"], "mode", "how")


if __name__ == "__main__":
    main()
