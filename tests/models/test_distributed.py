"""Two gloo processes get the gradients of one process on the joined batch, under DDP and under FSDP2."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import chvit
from tests.models.common import SMALL, golden_model

STEPS = 3
MODES = {"ddp": "batch", "ddp with checkpointing": "sample", "fsdp2": "balanced"}


def loss(model, x, cotangent, mask, step):
    """Each step takes another kind of output."""
    out = model(x, mask=mask, output=("features", "tokens", "feature_map")[step])
    return ((out if step == 0 else out.mean_over_channels()[:, 3] if step == 1 else out[..., 1, 2]) * cotangent).mean()


def batch(rank, step):
    x, cotangent = (
        torch.randn(shape, generator=torch.Generator().manual_seed(10 * step + rank)).double()
        for shape in ((3, 6, 32, 32), (3, 32))
    )
    # At first, one rank has a single channel, and so the other position table, and the other has none of that channel.
    available = torch.ones(3, 6).bool() if step else (torch.arange(6) == 0).expand(3, 6) ^ bool(rank)
    return x, cotangent, available


def with_statistics():
    return chvit.channelvit_tiny(**SMALL, pixel_mean=[3.0] * 6, pixel_std=[2.0] * 6).eval()


def built_sharded(rank, shard):
    """The features of a model that never was whole, and whose ranks have different seeds."""
    with torch.device("meta"):
        model = with_statistics()
    for part in *model.blocks, model:
        shard(part)
    torch.manual_seed(rank)
    model.to_empty(device="cpu").reset_parameters()
    return model(batch(0, 0)[0].float()).detach()


def rank_main(rank, folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    found = {}
    for kind, hcs in MODES.items():
        model = golden_model(hcs=hcs, grad_checkpointing="checkpointing" in kind).train()
        if kind == "fsdp2":
            for part in *model.blocks, model:
                parallel = fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        else:
            parallel = torch.nn.parallel.DistributedDataParallel(model)
        for step in range(STEPS):
            x, cotangent, available = batch(rank, step)
            torch.manual_seed(10 * step + rank)
            model.zero_grad()
            loss(parallel, x, cotangent, available, step).backward()
            found[kind, step] = {
                name: p.grad.full_tensor() if kind == "fsdp2" else p.grad.clone()
                for name, p in model.named_parameters()
            }
    model.save(folder / f"sharded{rank}.safetensors")
    found["drawn", 0] = built_sharded(rank, partial(fully_shard, mesh=init_device_mesh("cpu", (2,))))
    torch.save(found, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(not os.path.exists("/sys/class/net/lo"), reason="needs Linux's loopback interface")
def test_two_processes_equal_one(tmp_path):
    mp.spawn(rank_main, (tmp_path,), nprocs=2)
    ranks, model = [torch.load(tmp_path / f"{rank}.pt") for rank in range(2)], golden_model(hcs=None)
    torch.manual_seed(0)
    torch.testing.assert_close(
        [own.pop(("drawn", 0)) for own in ranks], [with_statistics()(batch(0, 0)[0].float())] * 2
    )
    for (kind, step), got in ranks[0].items():
        parts = [batch(rank, step) for rank in range(2)]
        masks = [
            chvit.sample_channels(available, MODES[kind], torch.Generator().manual_seed(10 * step + rank))
            for rank, (*_, available) in enumerate(parts)
        ]
        x, cotangent, _ = map(torch.cat, zip(*parts, strict=True))
        model.zero_grad()
        loss(model, x, cotangent, torch.cat(masks), step).backward()
        expected = {name: parameter.grad for name, parameter in model.named_parameters()}
        torch.testing.assert_close([got, ranks[1][kind, step]], [expected] * 2, atol=1e-10, rtol=0)
    assert len(ranks[0]) == STEPS * len(MODES)
    torch.testing.assert_close(chvit.load(tmp_path / "sharded0.safetensors").state_dict(), model.state_dict())
