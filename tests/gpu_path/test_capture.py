"""`GraphedStep` with real captures: those that succeed, and one that the loss spoils."""

import weakref

import pytest
import torch

import chvit
from chvit_kernels.graphs import replay_of
from chvit_kernels.runtime import remembered
from tests import null_gpu
from tests.gpu_path.steps import assert_replayed

pytestmark = [pytest.mark.null_gpu, pytest.mark.oldest_torch]

WARM_UP = 3


def stepper(loss):
    with torch.device("cuda"):
        model = chvit.hcs_channelvit_small(in_chans=3, hcs="balanced", drop_path_rate=0.1)
    return chvit.GraphedStep(model, loss, chvit.adamw(model), compile=False)


def take_steps(step, count, images=16):
    counted = []
    for _ in range(count):
        step(torch.empty(images, 3, 224, 224, device="cuda"))
        counted.append(null_gpu.counts())
    return counted


@pytest.mark.quick_null_gpu
def test_a_step_is_captured_again_after_a_short_batch():
    step = stepper(torch.mean)
    assert_replayed(take_steps(step, WARM_UP + 3)[-2:])
    take_steps(step, 1, images=5)
    assert not step.captured
    assert_replayed(take_steps(step, 4)[-2:])


@pytest.mark.parametrize("compile", [False, True])
def test_a_step_that_normalises_raw_pixels_is_captured(compile):
    with torch.device("cuda"):
        model = chvit.channelvit_small(in_chans=3, depth=1, pixel_mean=[1, 2, 3], pixel_std=[4, 5, 6])
    step, counted = chvit.GraphedStep(model, torch.mean, chvit.adamw(model), compile=compile), []
    for _ in range(WARM_UP + 3):
        step(torch.empty(4, 3, 96, 96, dtype=torch.uint16, device="cuda"))
        counted.append(null_gpu.counts())
    assert step.compiled == compile
    assert_replayed(counted[-2:])


def test_a_constant_that_a_graph_reads_outlives_later_ones():
    constant = remembered(lambda size: torch.empty(size, device="cuda"))
    read = weakref.ref(constant(1))
    replay_of(lambda: constant(1) + 1, torch.device("cuda", 0))
    unread = weakref.ref(constant(2))
    for size in range(3, 100):
        constant(size)
    assert read() is not None and unread() is None


def reserved_after_a_batch():
    """As the loader's: it is made on one stream, and used on another."""
    with torch.cuda.stream(torch.cuda.default_stream()):
        batch = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    batch.record_stream(torch.cuda.Stream())
    return torch.cuda.memory_reserved()


def assert_torch_is_usable():
    offset = torch.cuda.default_generators[0].get_offset()
    torch.rand(8, device="cuda")
    assert torch.cuda.default_generators[0].get_offset() > offset
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert len({reserved_after_a_batch() for _ in range(4)}) == 1


def test_training_goes_on_after_a_failed_capture(caplog):
    step = stepper(lambda features: features.mean() * (1 + features.max().item()))
    take_steps(step, WARM_UP)
    with null_gpu.breaking_rules():
        (failed,) = take_steps(step, 1)
    assert failed["broken: the host waits for a capturing stream"] == 1
    assert "runs without: AcceleratorError: CUDA error: operation not permitted when stream is capturing" in caplog.text
    caplog.clear()

    for later in take_steps(step, 2):
        assert later["launch: attention_forward"] and not later["captures"] + later["replays"]
    assert_torch_is_usable()


def test_a_backend_that_spoils_its_timing_leaves_torch_usable():
    with null_gpu.breaking_rules(), pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
        replay_of(lambda: torch.rand(8, device="cuda").max().item(), torch.device("cuda", 0))
    assert_torch_is_usable()
