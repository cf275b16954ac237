"""`train` and `pretrain` take the fast step, and end where the plain one does."""

import json
import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

import chvit
from chvit.data.loader import TrainingBatches
from chvit.data.pipeline import Pipeline
from chvit.errors import InputError
from chvit.inference import embed, evaluate
from chvit.step import Part, Step
from chvit.trained.inputs import Framing
from chvit.training import pretrain, train
from chvit_kernels import cpu, use_backend
from tests.data.plates import make_blobs, read_table
from tests.data.test_loader import image_set

CELLS = Path(__file__).parents[3] / "shared/data/cell_cycle/cells.npz"
SMALL = {"model_args": {"embed_dim": 16, "depth": 2, "num_heads": 1}, "workers": 0, "precision": "fp32"}
SMALL |= {"patch_size": 4, "batch_size": 8, "epochs": 2, "lr": 1e-3, "drop_path": 0.3, "val_fraction": 0.0}
SMALL |= {"min_area": 0.7, "intensity": 0.1}
DINO = {"prototypes": 8, "head_width": 8, "bottleneck": 4, "local_crops": 2, "local_size": 4, "hcs": "balanced"}


class Stop(Exception):
    def on_train_batch_end(self, objective, progress):
        if progress.step == self.args[0]:
            raise self


def write(folder, images, labels, channels=None, **columns):
    lines = [",".join(["path", "channels", "label", *columns])]
    for row, (image, label) in enumerate(zip(images, labels, strict=True)):
        own = range(3) if channels is None else channels[row]
        np.save(folder / f"{row}.npy", image[list(own)])
        lines.append(",".join([f"{row}.npy", "|".join("ABC"[c] for c in own), str(label), *columns.values()]))
    (folder / "m.csv").write_text("\n".join(lines))
    return folder / "m.csv"


def plate(folder, mixed=False, rows=32, **columns):
    images = np.random.default_rng(0).integers(100, 60000, (rows, 3, 8, 8)).astype(np.uint16)
    channels = [[(0, 1, 2), (0, 2), (1,), (1,)][row % 4] for row in range(rows)] if mixed else None
    return write(folder, images, np.arange(rows) % 2, channels, **columns)


def how(run):
    return json.loads((run / "run.json").read_text())["step"]


def assert_same(model, other, atol=2e-5):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=atol)


@pytest.fixture
def compiler(monkeypatch):
    """Counts Dynamo's graphs. `compiler.backend` is cheaper than Inductor until a test sets it."""
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **keywords: real(*args, **keywords, backend=counter))
    return counter


@pytest.mark.slow
@pytest.mark.skipif(not CELLS.exists(), reason="needs the shared cells")
def test_real_cells_compile_once_end_as_eager_does_and_resume(tmp_path, compiler):
    cells, compiler.backend = np.load(CELLS), "inductor"
    manifest = write(tmp_path, cells["images"][::40], cells["phases"][::40] == "G1", x="20", y="19")
    options = SMALL | {"img_size": 40, "patch_size": 8, "hcs": "balanced", "batch_size": 16}
    compiled = train(manifest, tmp_path / "compiled", compile=True, **options)
    assert compiler.frame_count == 1
    assert how(tmp_path / "compiled").items() >= {"compiled": True, "tokens": 16 + 32 * 25, "pixels": "fused"}.items()
    assert_same(compiled, train(manifest, tmp_path / "eager", compile=False, **options), atol=1e-4)
    with pytest.raises(Stop):
        train(manifest, tmp_path / "broken", compile=True, checkpoint_seconds=0, callbacks=[Stop(6)], **options)
    assert_same(compiled, train(manifest, tmp_path / "broken", resume=True), atol=0)


@pytest.mark.slow_except(command=train, mixed=True)
@pytest.mark.parametrize(
    ("command", "mixed", "options"),
    [
        (train, False, {"hcs": "sample"}),
        (train, True, {"hcs": "balanced", "accumulate": 2, "min_area": 1, "model": "hcs_channelvit_tiny_one_hot_head"}),
        (train, False, {"model": "hcs_vit_tiny", "clip": 1, "normalize": "image"}),
        (pretrain, False, DINO),
    ],
)
def test_other_runs_compile_once_too(tmp_path, compiler, command, mixed, options):
    manifest = plate(tmp_path, mixed)
    compiled = command(manifest, tmp_path / "compiled", compile=True, **SMALL | options)
    assert compiler.frame_count == 1 and how(tmp_path / "compiled")["compiled"]
    assert_same(compiled, command(manifest, tmp_path / "eager", compile=False, **SMALL | options), atol=1e-4)


@pytest.mark.parametrize(
    ("command", "mixed", "options", "events"),
    [
        (train, False, {"hcs": "none", "min_area": 1, "clip_grad": 0.1}, ["record"]),
        (train, True, {"hcs": "balanced", "accumulate": 3}, ["record"]),
        (train, True, {"model": "vit_tiny", "img_size": 16}, ["record"]),
        (pretrain, True, DINO, ["record", "release", "record"]),  # again once the prototypes learn
    ],
)
def test_a_replayed_run_ends_as_a_plain_one(tmp_path, captures, command, mixed, options, events):
    manifest, options = plate(tmp_path, mixed, rows=40), SMALL | options | {"compile": False}
    replayed = command(manifest, tmp_path / "replayed", **options)
    assert captures == events and how(tmp_path / "replayed")["captured"]
    assert_same(replayed, command(manifest, tmp_path / "plain", cuda_graph=False, **options), atol=1e-4)


@pytest.mark.kernel
def test_a_compiled_run_through_the_triton_kernels(tmp_path, compiler):
    manifest, options = plate(tmp_path, rows=8), SMALL | {"batch_size": 4, "epochs": 1, "min_area": 1}
    with use_backend("triton"):
        fused = train(manifest, tmp_path / "fused", compile=True, **options)
    used = how(tmp_path / "fused")
    assert used["compiled"] and used["pixels"] == "fused" and len(used["backends"]) >= 4
    assert {name for names in used["backends"].values() for name in names} == {"triton"}
    assert_same(fused, train(manifest, tmp_path / "eager", compile=False, **options), atol=1e-4)


@pytest.mark.parametrize("masks", [False, True], ids=["labels", "masks"])
def test_both_routes_of_the_pixels_train_alike(tmp_path, monkeypatch, masks):
    manifest = make_blobs(tmp_path, [(16, 16)] * 16)[1] if masks else plate(tmp_path, mixed=True)
    options = SMALL | {"min_area": 1, "intensity": 0.5} | ({"img_size": 16} if masks else {})
    # The softmax cancels a key's bias, so Adam would move it by rounding errors alone.
    options["model_args"] = SMALL["model_args"] | {"qkv_bias": False}
    fused = train(manifest, tmp_path / "fused", **options)
    assert how(tmp_path / "fused")["pixels"] == "fused"
    for_run = Pipeline.for_run
    monkeypatch.setattr(Pipeline, "for_run", lambda *arguments: replace(for_run(*arguments), route="converted"))
    assert_same(fused, train(manifest, tmp_path / "converted", **options), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "columns"),
    [({"clip": 1}, {}), ({"nodata": 100}, {}), ({"normalize": "image"}, {}), ({"img_size": 8}, {"x": "3", "y": "4"})],
)
def test_clipping_no_data_and_edges_stay_within_the_step(tmp_path, options, columns):
    train(plate(tmp_path, rows=8, **columns), tmp_path / "run", **SMALL | {"min_area": 1, "epochs": 1} | options)
    assert how(tmp_path / "run")["pixels"] == "fused"


def test_mixed_channels_are_padded_to_one_capacity_far_below_the_worst_case(tmp_path):
    images = image_set(plate(tmp_path, mixed=True, rows=256), label="label")
    for hcs, mean in (None, 1.75), ("balanced", 1.375):
        batches = TrainingBatches(images, np.arange(256), Framing(8), 128, hcs, padded=True)
        (capacity,) = {len(batches[step].groups[0].pixels) for step in range(20)}
        assert 128 * mean < capacity < 1.25 * 128 * mean
        assert batches.capacity(128, capacity + 1) == 128 * 3


def test_the_whole_step_runs_on_fake_tensors_so_it_reads_no_value(tmp_path, compiler, monkeypatch):
    """A fake tensor has no values: a wait for the device would raise, and `fullgraph` forbids a break in the trace."""
    taken = []

    def run_on_fakes(step, parts, frozen):
        taken.append((step, parts))
        raise Stop

    with monkeypatch.context() as patch, pytest.raises(Stop):
        patch.setattr(Step, "run", run_on_fakes)
        train(plate(tmp_path), tmp_path / "run", **SMALL | {"accumulate": 2, "accelerator": "cpu", "compile": True})
    ((real, parts),), mode = taken, FakeTensorMode(allow_non_fake_inputs=True)
    with use_backend("triton"):
        graphs = torch._dynamo.explain(real._objective)(parts[0].inputs)
        assert (graphs.graph_count, graphs.graph_break_count) == (1, 0)
        for module in real._objective.modules():
            module._parameters = tree_map_only(torch.Tensor, mode.from_tensor, module._parameters)
        optimizer = chvit.adamw(real._objective)
        with mode:
            step = Step(
                real._objective, optimizer, autocast=torch.bfloat16, max_grad_norm=1, compile=False, cuda_graph=False
            )
            fakes = [Part(share, tree_map_only(torch.Tensor, mode.from_tensor, inputs)) for share, inputs in parts]
            assert step.run(fakes)["loss"].shape == ()
    assert len(optimizer.state) == len(list(real._objective.parameters()))


def test_a_run_says_what_it_uses_and_why_not_more(tmp_path, caplog):
    caplog.set_level(logging.INFO, "chvit")
    manifest, options = plate(tmp_path, rows=8), SMALL | {"accelerator": "cpu", "epochs": 1}
    with pytest.raises(InputError, match="--cuda-graph has no effect, since there is no GPU"):
        train(manifest, tmp_path / "run", cuda_graph=True, **options)
    train(manifest, tmp_path / "run", **options)
    train(manifest, tmp_path / "run", resume=True, cuda_graph=True)  # as if it had been started on a GPU
    assert caplog.text.count("cannot be captured as a CUDA graph, and runs without: there is no GPU") == 1
    taken = "cpu" if cpu.expected_to_win(torch.empty(0)) else "torch"
    assert f"Each step: not compiled, not captured, 72 tokens. Backends: add_layer_norm {taken};" in caplog.text
    assert "% waiting for data" in caplog.text
    assert 0 < float(read_table(tmp_path / "run/metrics.csv")[0]["data_wait"]) < 1
    with pytest.raises(InputError, match="--compile has no effect, since a MultiViT"):
        train(manifest, tmp_path / "multi", model="multivit_tiny", compile=True, **options)


def test_embed_and_eval_compile_once_whatever_the_batches_hold(tmp_path, compiler):
    manifest = plate(tmp_path, mixed=True, rows=14)
    model, found = train(manifest, tmp_path / "run", **SMALL | {"epochs": 1, "compile": False}), []
    for compile in True, False:
        embed(model, manifest, tmp_path / "e.csv", compile=compile, batch_size=4, precision="fp32")
        scores = evaluate(model, manifest, compile=compile, batch_size=4, precision="fp32", split="all")
        found.append((np.loadtxt(tmp_path / "e.csv", delimiter=",", skiprows=1, usecols=range(3, 19)), scores))
        assert compiler.frame_count == 2
    np.testing.assert_allclose(found[0][0], found[1][0], atol=1e-5)
    assert found[0][1] == found[1][1]
