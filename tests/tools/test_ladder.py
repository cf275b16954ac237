"""A row that says it is compiled is so in all twelve blocks, or it fails."""

import argparse
import math
from dataclasses import replace

import from_files
import ladder
import pytest
import torch
import train_step
from compiling import NotAsLabelled, surely_compiled
from harness import Report
from workloads import WORKLOADS

PEER = ladder.RUNGS["4 compiled"]
TOY = replace(WORKLOADS["jump16"].sized(toy=True), depth=12)


@pytest.fixture(autouse=True)
def _no_graphs_left():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_rung_4_runs_twelve_blocks_as_one_graph_for_every_channel_count():
    bench, ran = ladder.Bench(TOY), []
    bench.draws = [list(range(count)) for count in range(1, 5)]
    bench._ids = {len(draw): torch.tensor(draw, device=ladder.DEVICE) for draw in bench.draws}

    def backend(graph, inputs):
        attentions = sum("scaled_dot_product" in str(node.target) for node in graph.graph.nodes)
        return lambda *arguments: (ran.append((id(graph), attentions)), graph(*arguments))[1]

    with torch.compiler.set_stance(force_backend=backend), bench.step(PEER, training=True) as step:
        for draw in bench.draws:
            step(draw)
    encoders = [entry for entry in ran if entry[1]]
    assert [attentions for _, attentions in encoders] == [12] * 4 and len(set(encoders)) == 1


@pytest.mark.parametrize("rung", ["4 compiled", "5 chvit"])
def test_a_compiled_row_that_runs_eager_fails(rung):
    setup = replace(ladder.RUNGS[rung], compiled=True)
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(NotAsLabelled),
        (bench := ladder.Bench(replace(TOY, depth=1))).step(setup, training=True) as step,
    ):
        train_step.warm_up(bench, step)


def test_running_out_of_recompiles_fails():
    scale = surely_compiled(lambda x, name: x * len(name))
    with torch.compiler.set_stance(force_backend="eager"):
        assert [scale(torch.ones(()), "a" * length) for length in range(8)] == list(range(8))
        with pytest.raises((NotAsLabelled, torch._dynamo.exc.FailOnRecompileLimitHit)):
            scale(torch.ones(()), "the ninth")


def test_on_a_gpu_such_a_row_gives_no_figure_and_fails_the_script(tmp_path, monkeypatch):
    monkeypatch.setattr(train_step, "ON_GPU", True)
    report, setups = Report("ladder", tmp_path), {name: ladder.RUNGS[name] for name in ("3 SDPA", "4 compiled")}
    options = argparse.Namespace(toy=True, deadline=math.inf)
    with torch.compiler.set_stance("force_eager"):
        assert not train_step.run(report, replace(TOY, depth=1), setups, True, options)
    assert [row["rung"] for row in report.rows] == ["3 SDPA"]
    assert "NotAsLabelled" in report.skipped["jump16, training, 4 compiled"]


@pytest.mark.parametrize(
    ("compiled", "eager"),
    [([0.7, 0.7], [0.7, 0.3]), ([0.7, math.nan], [0.7, 0.3]), ([0.7, 0.7], [0.7, 0.7])],
    ids=["learns nothing", "diverges", "neither learns"],
)
def test_a_compiled_run_that_does_not_learn_as_eager_does_fails(compiled, eager):
    from_files.check_losses([0.7, 0.3], [0.7, 0.3])
    with pytest.raises(ArithmeticError):
        from_files.check_losses(compiled, eager)
