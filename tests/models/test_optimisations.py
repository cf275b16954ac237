"""The fast paths give what the plain path gives."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from lib.plain_model import PlainChannelViT
from torch._dynamo.testing import CompileCounterWithBackend

import chvit
from chvit_kernels import use_backend
from tests.models.common import assert_passes_match, golden_model, gradients
from tests.proof import DEVICE

close = torch.testing.assert_close
TINY = {"img_size": 8, "patch_size": 4, "in_chans": 3, "embed_dim": 16, "depth": 2, "num_heads": 1}


@pytest.mark.slow_except(backend="triton")
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.kernel)])
def test_every_optimisation_at_once_equals_plain_pytorch(backend):
    """Balanced sampling with padding, the trimmed last block, fused norms, checkpointing and compilation."""
    torch.compiler.reset()
    model = golden_model(dtype=torch.float32, hcs="balanced", grad_checkpointing=True).to(DEVICE).train()
    plain = PlainChannelViT(32, 8, 6, 32, 2, 2, fused=False).double()
    plain.load_state_dict(model.state_dict())
    x = torch.randn(3, 6, 16, 24)
    keep = chvit.sample_channels(torch.ones(3, 6).bool(), "balanced", torch.Generator().manual_seed(1))
    plan = model.plan(x, generator=torch.Generator().manual_seed(1))
    assert len(plan.table) > keep.sum()
    with use_backend(backend):
        got = torch.compile(model, fullgraph=True, backend="aot_eager")(x.to(DEVICE), plan=plan)
    expected = torch.cat([plain(x[i, kept][None].double(), kept.nonzero()[:, 0]) for i, kept in enumerate(keep)])
    loose = {"atol": 1e-4, "rtol": 0, "check_dtype": False, "check_device": False}
    close(got, expected, **loose)
    close(gradients(model, got), gradients(plain, expected), **loose)


@pytest.mark.parametrize("switch", ["trim_last", "checkpointing"])
def test_a_switch_changes_nothing_even_with_drop_path(switch):
    model, x = golden_model(hcs="sample", drop_path_rate=0.5).train(), torch.randn(8, 6, 16, 16).double()
    results = []
    for on in True, False:
        setattr(model.blocks, switch, on)
        torch.manual_seed(0)
        features = model(x)
        results.append((features, gradients(model, features)))
    close(*results)


@pytest.mark.kernel
def test_checkpointing_recomputes_on_the_backend_of_the_forward_pass():
    model, x = chvit.channelvit_tiny(**TINY).to(DEVICE), torch.randn(1, 3, 8, 8, device=DEVICE)
    results = []
    for model.grad_checkpointing in True, False:
        with use_backend("triton"):
            features = model(x)
        results.append(gradients(model, features))
    close(*results, atol=0, rtol=0)


def test_a_checkpointed_graph_that_was_retained_gives_its_gradients_again():
    model = chvit.channelvit_tiny(**TINY, grad_checkpointing=True).to(DEVICE)
    loss = model(torch.randn(1, 3, 8, 8, device=DEVICE))[:, 0].sum()
    first, second = (torch.autograd.grad(loss, model.cls_token, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


def saved_bytes(model, x):
    weights, storages = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        features = model(x, channels=range(x.shape[1]))
    assert features.requires_grad
    return sum(size for at, size in storages.items() if at not in weights)


def test_activation_memory_is_linear_in_tokens_and_checkpointing_cuts_it():
    model = chvit.channelvit_tiny(8, 20, img_size=64, embed_dim=32, num_heads=2, depth=4)
    base = saved_bytes(model, torch.randn(1, 2, 64, 64))
    assert saved_bytes(model, torch.randn(10, 2, 64, 64)) <= 10 * base
    assert saved_bytes(model, torch.randn(1, 20, 64, 64)) <= 10 * base
    model.grad_checkpointing = True
    assert saved_bytes(model, torch.randn(1, 20, 64, 64)) <= 2 * base


def test_the_last_block_runs_its_mlp_on_cls_alone():
    model, rows = golden_model(), []
    for block in model.blocks:
        block.mlp.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model(torch.randn(2, 6, 32, 32).double())
    assert rows == [2 * 97, 2]


def assert_errs_as_eager_does(compiled, model, seed, x, **call):
    """Returns the compiled model's features."""
    exact, runs = copy.deepcopy(model).double(), []
    for owner, module in (model, compiled), (model, model), (exact, exact):
        torch.manual_seed(seed)
        runs.append((owner, module(x.to(owner.cls_token.dtype), **call)))
    assert_passes_match(*runs)
    return runs[0][1]


@pytest.mark.parametrize(
    ("hcs", "attention", "compiler"),
    [
        ("sample", "full", "inductor"),
        pytest.param("balanced", "full", "inductor", marks=pytest.mark.slow),
        pytest.param("batch", "full", "aot_eager", marks=pytest.mark.slow),
        ("balanced", "axial", "aot_eager"),
    ],
)
def test_twenty_steps_with_new_draws_compile_once(hcs, attention, compiler):
    torch.compiler.reset()
    model = chvit.channelvit_tiny(**TINY | {"in_chans": 5}, hcs=hcs, attention=attention).to(DEVICE)
    counter, x = CompileCounterWithBackend(compiler), torch.randn(4, 5, 8, 8, device=DEVICE)
    compiled, seen = torch.compile(model, fullgraph=True, backend=counter), Counter()
    for step in range(20):
        features = assert_errs_as_eager_does(compiled, model, step, x)
        seen[round(features[:, 0].sum().item(), 5)] += 1
    assert counter.frame_count == 1
    assert len(seen) > 10


def test_a_third_image_size_does_not_compile_again():
    torch.compiler.reset()
    model, counter = chvit.channelvit_tiny(**TINY).eval().to(DEVICE), CompileCounterWithBackend("eager")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    with torch.no_grad():
        for side in 12, 20, 28, 36:
            x = torch.randn(2, 3, side, side + 4, device=DEVICE)
            close(compiled(x), model(x))
    assert counter.frame_count == 2


@pytest.mark.slow_except(fullgraph=True)
@pytest.mark.parametrize("fullgraph", [True, False])
def test_compiling_with_drop_path_a_mask_and_names(fullgraph):
    torch.compiler.reset()
    model = chvit.channelvit_tiny(**TINY, hcs="sample", drop_path_rate=0.3, channel_names=list("abc"))
    compiled, x = torch.compile(model, fullgraph=fullgraph, backend="aot_eager"), torch.randn(4, 2, 8, 8)
    mask = torch.tensor([[1, 1], [1, 0], [1, 1], [0, 1]]).bool()
    for step in range(3):
        assert_errs_as_eager_does(compiled, model, step, x, channels=["c", "a"], mask=mask)


@pytest.mark.slow
def test_blocks_compiled_one_by_one_stay_compiled_in_evaluation():
    torch.compiler.reset()
    model, runs = chvit.hcs_channelvit_tiny(**TINY | {"depth": 4}, drop_path_rate=0.3), []

    def backend(graph, _):
        return lambda *inputs: runs.append(1) or graph(*inputs)

    for block in model.blocks:
        block.compile(backend=backend, fullgraph=True)
    for _ in range(6):
        model(torch.randn(4, 3, 8, 8))
    with torch.no_grad():
        for images in 4, 3:
            model.eval()(torch.randn(images, 3, 8, 8))
    assert len(runs) == 8 * 4


@pytest.mark.kernel
def test_training_through_triton_and_through_the_reference_gives_one_loss_curve(monkeypatch):
    start = chvit.channelvit_tiny(**TINY, num_classes=2, hcs="sample", drop_path_rate=0.1).to(DEVICE)
    labels = torch.tensor([0, 1, 1], device=DEVICE)
    x = torch.randn(3, 3, 8, 8, device=DEVICE) + 2 * labels[:, None, None, None] - 1

    def curve(backend):
        model, losses = copy.deepcopy(start), []
        optimizer = chvit.adamw(model, 1e-2)
        torch.manual_seed(0)
        for _ in range(10):
            with use_backend(backend):
                loss = F.cross_entropy(model.head(model(x)), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    fused, start.blocks.trim_last = curve("triton"), False
    close(fused, curve("reference"), atol=1e-4, rtol=0)
    assert fused[-1] < 0.5 * fused[0]


@pytest.mark.gpu
@pytest.mark.parametrize("hcs", ["batch", "sample", "balanced"])
def test_a_step_never_waits_for_the_device(hcs, monkeypatch):
    monkeypatch.setenv("CHVIT_DEBUG", "0")
    model = chvit.hcs_channelvit_tiny(8, 6, depth=2, hcs=hcs, drop_path_rate=0.1).cuda()
    optimizer, x, ids = chvit.adamw(model), torch.randn(6, 6, 64, 64, device="cuda"), torch.arange(6, device="cuda")
    try:
        for mode in "default", "error":  # The first pass chooses backends, which waits.
            torch.cuda.set_sync_debug_mode(mode)
            torch.manual_seed(0)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(x, {"channels": ids})[:, 0].sum()
            loss.backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.gpu
def test_a_bad_id_on_the_gpu_gives_nan_for_its_image_alone(monkeypatch):
    monkeypatch.setenv("CHVIT_DEBUG", "0")
    model, ids = golden_model(dtype=torch.float32).cuda(), torch.tensor([[0, 1], [0, 99]], device="cuda")
    assert model(torch.randn(2, 2, 32, 32, device="cuda"), channels=ids).isnan().any(1).tolist() == [False, True]


@pytest.mark.gpu
def test_32_channels_at_patch_8_fit_with_checkpointing():
    model = chvit.channelvit_small(8, 32, grad_checkpointing=True).cuda()
    with torch.autocast("cuda", torch.bfloat16), use_backend("triton"):
        torch.cuda.reset_peak_memory_stats()
        features = model(torch.randn(4, 32, 224, 224, device="cuda"))
    assert all(grad.isfinite().all() for grad in gradients(model, features).values())
    assert torch.cuda.max_memory_allocated() < 10e9
