"""Each row of the ladder does what its label says, or it fails."""

import json
import math
import sys
from dataclasses import replace

import pytest
import torch
import train_step
from lib import from_files, ladder, ladder_row
from lib.compiling import NotAsLabelled, surely_compiled
from lib.plain_model import PlainChannelViT
from lib.workloads import WORKLOADS

PEER = ladder.RUNGS["4 compiled"]
TOY = replace(WORKLOADS["jump16"].sized(toy=True), depth=12)


@pytest.fixture(autouse=True)
def _no_graphs_left():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def with_every_count(workload):
    bench = ladder.Bench(workload)
    bench.draws = [list(range(count)) for count in range(1, workload.channels + 1)]
    return bench


def test_rung_4_runs_twelve_blocks_as_one_graph_for_every_channel_count():
    bench, ran = with_every_count(TOY), []

    def backend(graph, inputs):
        attentions = sum("scaled_dot_product" in str(node.target) for node in graph.graph.nodes)
        return lambda *arguments: (ran.append((id(graph), attentions)), graph(*arguments))[1]

    with torch.compiler.set_stance(force_backend=backend), bench.step(PEER, training=True) as step:
        for draw in bench.draws:
            step(draw)
    assert [attentions for _, attentions in ran] == [12] * 4 and len(set(ran)) == 1


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("draw", [[2], [0, 3], [0, 1, 2, 3]])
def test_the_compiled_rungs_have_the_plain_models_output_and_gradients(draw, trim):
    model = PlainChannelViT(side=12, patch=4, channels=4, dim=16, depth=2, heads=2, fused=True).double()
    x, weights = torch.randn(3, 4, 12, 12).double(), torch.randn(3, 16).double()
    whole = model(x[:, draw], torch.tensor(draw))
    rows = []
    model.blocks[-1].norm2.register_forward_hook(lambda _, __, out: rows.append(out.shape[1]))
    got = model.encode(model.embed_patches(x, model.number_patches(torch.tensor(draw))), trim)
    assert rows == [1 if trim else 1 + 9 * len(draw)]
    passes = [(out, torch.autograd.grad(out, list(model.parameters()), weights)) for out in (got, whole)]
    torch.testing.assert_close(*passes, rtol=1e-10, atol=1e-10)


def test_the_swapped_import_draws_for_itself_the_counts_of_the_plain_rungs():
    bench, setup, rows = with_every_count(replace(TOY, depth=1)), ladder.RUNGS[ladder.SWAPPED], []
    bench.model.patch_embed.register_forward_hook(lambda _, __, tokens: rows.append(len(tokens)))
    with bench.step(setup, training=True) as step:
        ladder_row.one_round(bench, step)
    assert rows == [TOY.batch * (1 + len(draw) * TOY.patches) for draw in bench.draws]
    assert replace(setup, ours=False, trim=False, hcs=None) == ladder.RUNGS["3 SDPA"]


@pytest.mark.parametrize("rung", ["4 compiled", "5 chvit"])
def test_a_compiled_row_that_runs_eager_fails(rung):
    setup = replace(ladder.RUNGS[rung], compiled=True)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(NotAsLabelled),
        (bench := ladder.Bench(replace(TOY, depth=1))).step(setup, training=True) as step,
    ):
        ladder_row.warm_up(bench, step)


def test_a_row_of_cuda_graphs_that_replays_none_fails(monkeypatch):
    monkeypatch.setattr(ladder.Setup, "captured", True)
    bench = ladder.Bench(replace(TOY, depth=1))
    with (
        torch.compiler.set_stance(force_backend="eager"),
        pytest.raises(NotAsLabelled, match="captured=False"),
        bench.step(ladder.RUNGS["4 compiled, reduce-overhead"], training=True) as step,
    ):
        step(bench.draws[0])


def test_the_command_compiles_and_learns_as_it_does_eagerly():
    setup = replace(ladder.RUNGS[ladder.FROM_FILES], compiled=True, hcs="balanced")
    with torch.compiler.set_stance(force_backend="eager"):
        assert from_files.measure(replace(TOY, depth=1), setup, toy=True)["images/s"] > 0
    with torch.compiler.set_stance("force_eager"), pytest.raises(NotAsLabelled):
        from_files.measure(replace(TOY, depth=1), setup, toy=True)


def test_running_out_of_recompiles_fails():
    scale = surely_compiled(lambda x, name: x * len(name))
    usual_limit = torch._dynamo.config.patch(recompile_limit=8)  # Importing `timm.optim` raises it.
    with usual_limit, torch.compiler.set_stance(force_backend="eager"):
        assert [scale(torch.ones(()), "a" * length) for length in range(8)] == list(range(8))
        with pytest.raises((NotAsLabelled, torch._dynamo.exc.FailOnRecompileLimitHit)):
            scale(torch.ones(()), "the ninth")


@pytest.mark.slow
def test_on_a_gpu_such_a_row_gives_no_figure_and_fails_the_script(tmp_path, monkeypatch):
    monkeypatch.setattr(train_step, "ON_GPU", True)
    monkeypatch.setattr(train_step, "absent", lambda setup, _: setup.mode)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    flags = ["--toy", "--workloads", "jump16", "--modes", "training", "--rows", "3 SDPA", "4 compiled"]
    monkeypatch.setattr(sys, "argv", ["train_step.py", *flags, "--out", str(tmp_path)])
    with pytest.raises(SystemExit, match="True"):
        train_step.main()
    saved = json.loads((tmp_path / "train_step.json").read_text())
    assert [row["rung"] for row in saved["rows"]] == ["3 SDPA"] and "jump16-training-4-compiled" in saved["skipped"]
    assert "NotAsLabelled" in (tmp_path / "rows/jump16-training-4-compiled/log.txt").read_text()


@pytest.mark.parametrize(
    ("compiled", "eager"),
    [([0.7, 0.7], [0.7, 0.3]), ([0.7, math.nan], [0.7, 0.3]), ([0.7, 0.7], [0.7, 0.7])],
    ids=["learns nothing", "diverges", "neither learns"],
)
def test_a_compiled_run_that_does_not_learn_as_eager_does_fails(compiled, eager):
    from_files.check_losses([0.7, 0.3], [0.7, 0.3])
    with pytest.raises(ArithmeticError):
        from_files.check_losses(compiled, eager)
