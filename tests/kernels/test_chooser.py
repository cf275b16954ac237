"""The choice of backend, on the CPU, with backends that are slow, wrong and crashing on purpose.

Time is a counter that the backends advance, so no test depends on a clock.
"""

import json
import threading
import types
import warnings

import pytest
import torch

from chvit_kernels import BackendError, add_layer_norm, chooser, varlen_attention
from chvit_kernels.backends import preferring_capturable
from chvit_kernels.chain.choices import NORM
from chvit_kernels.trial import Trial

CPU = torch.device("cpu")


class Lab:
    def __init__(self):
        self.now, self.calls = 0.0, []

    def backend(self, name, cost=1.0, fault=None):
        def run(x):
            self.now += cost
            self.calls.append(name)
            torch.rand(1)  # Careless with the random state.
            if fault == "crash":
                raise RuntimeError("illegal instruction")
            if fault == "memory":
                raise torch.OutOfMemoryError
            return {None: 2 * x, "wrong": 2.01 * x, "nan": torch.nan * x}[fault]

        return run

    def choose(self, shape="small", for_graph=False, **backends):
        x = torch.arange(1.0, 9.0)
        trial = Trial(lambda backend: backend(x), lambda backend: [(backend(x), 2 * x.double())], torch.float32)
        made = {name: self.backend(name, *(s if isinstance(s, tuple) else (s,))) for name, s in backends.items()}
        return chooser.choose("op", shape, CPU, made, lambda: trial, for_graph=for_graph)

    def restart(self):
        chooser._known.clear()
        chooser._warned.clear()
        self.calls.clear()


@pytest.fixture
def lab(monkeypatch, tmp_path):
    lab = Lab()
    monkeypatch.setenv("CHVIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(chooser, "time", types.SimpleNamespace(perf_counter=lambda: lab.now))
    lab.restart()
    yield lab
    lab.restart()


def test_the_fastest_wins_and_is_measured_once(lab):
    assert lab.choose(slow=5.0, fast=1.0, torch=3.0) == "fast"
    lab.calls.clear()
    assert lab.choose(slow=5.0, fast=1.0, torch=3.0) == "fast"
    assert lab.choose(slow=5.0, torch=3.0) == "torch"  # The fastest declines this input.
    assert not lab.calls
    assert lab.choose("large", slow=0.5, fast=1.0, torch=3.0) == "slow"


@pytest.mark.parametrize(
    ("fault", "why"), [("wrong", "error is 5.0e-03"), ("nan", "error is inf"), ("crash", "illegal")]
)
def test_a_failing_backend_is_dropped_with_one_warning(lab, fault, why):
    with pytest.warns(UserWarning, match=f"dropped the quick backend of op.*{why}") as caught:
        for shape in "small", "small", "large":
            assert lab.choose(shape, quick=(0.1, fault), torch=3.0) == "torch"
    assert len(caught) == 1


def test_each_pass_takes_its_own_fastest_backend(lab):
    x = torch.arange(1.0, 9.0)
    costs = ("a", 1.0, 5.0), ("b", 3.0, 2.0), ("c", 2.0, 2.5)
    backends = {name: (lab.backend(name, first), lab.backend(name, second)) for name, first, second in costs}
    trial = Trial(
        lambda both: [one(x) for one in both], lambda both: [(both[0](x), 2 * x)], x.dtype, lambda both: both[0](x)
    )
    for _ in range(2):
        taken = [chooser.choose("op", "", CPU, backends, lambda: trial, False, way) for way in ("forward", "backward")]
        assert taken == ["a", "b"]
        lab.restart()


def test_when_all_fail_there_is_no_choice(lab):
    with pytest.warns(UserWarning):
        assert lab.choose(a=(1.0, "wrong"), b=(1.0, "crash")) is None


def test_with_no_memory_for_the_check_torch_still_runs(lab):
    with pytest.warns(UserWarning, match="dropped the a backend.*OutOfMemoryError"):
        assert lab.choose(a=(1.0, "memory"), torch=(1.0, "memory")) == "torch"


def test_the_next_process_reads_the_choice_but_retries_a_crash(lab):
    with pytest.warns(UserWarning):
        lab.choose(a=(1.0, "wrong"), b=2.0, torch=3.0)
        lab.choose("large", a=(1.0, "crash"), torch=3.0)
    lab.restart()
    with pytest.warns(UserWarning, match="dropped the a backend"):
        assert lab.choose(a=1.0, b=9.0, torch=3.0) == "b"
    assert not lab.calls
    assert lab.choose("large", a=1.0, torch=3.0) == "a"


def test_other_versions_measure_again(lab, monkeypatch):
    lab.choose(a=1.0, b=2.0)
    lab.restart()
    monkeypatch.setattr(chooser, "_software", lambda: ["another torch"])
    assert lab.choose(a=2.0, b=1.0) == "b"


@pytest.mark.parametrize(
    "content", [b"", b'{"a": 1.', b"[1]", b'{"a": null, "b": {}}', b'{"a": NaN, "b": -1.0}', b"\xff\xfe"]
)
def test_a_corrupt_cache_is_measured_again_and_mended(lab, content):
    lab.choose(a=1.0, b=2.0)
    (path,) = chooser.cache_folder().iterdir()
    path.write_bytes(content)
    lab.restart()
    assert lab.choose(a=2.0, b=1.0) == "b"
    assert json.loads(path.read_text()) == {"a": 2.0, "b": 1.0}


def test_a_cache_that_cannot_be_written(lab, tmp_path):
    (tmp_path / "backends").write_text("a file in the way stops even root")
    assert lab.choose(a=2.0, b=1.0) == "b"
    lab.calls.clear()
    assert lab.choose(a=2.0, b=1.0) == "b"
    assert not lab.calls


def test_ranks_that_measure_at_once_agree(lab):
    path, barrier, standing = chooser.cache_folder() / "op.json", threading.Barrier(8), []

    def rank(index):
        barrier.wait()
        standing.append(chooser._publish(path, {"a": 1.0 + index, "b": 4.5}))

    ranks = [threading.Thread(target=rank, args=(index,)) for index in range(8)]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in ranks:
            step(thread)
    assert standing == [json.loads(path.read_text())] * 8
    assert list(path.parent.iterdir()) == [path]


def test_the_random_state_is_left_alone(lab):
    before = torch.get_rng_state()
    lab.choose(a=1.0, b=2.0)
    assert lab.calls
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("owner", "name"), [(chooser, "capturing"), (torch.compiler, "is_compiling")])
def test_nothing_is_measured_in_a_capture_or_a_trace(lab, monkeypatch, owner, name):
    lab.choose("known", a=2.0, b=1.0)
    lab.calls.clear()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda: True)
        assert (lab.choose("known", a=2.0, b=1.0), lab.choose("new", a=2.0, b=1.0)) == ("b", "a")
    assert not lab.calls
    assert lab.choose("new", a=2.0, b=1.0) == "b"


def test_the_verdicts_for_a_graph_are_kept_apart(lab, monkeypatch):
    assert lab.choose(fused=2.0, plain=1.0) == "plain"  # Its launch costs more than it saves.
    assert lab.choose(for_graph=True, fused=0.5, plain=1.0) == "fused"
    lab.choose("only eager", fused=2.0, plain=1.0)
    lab.restart()
    monkeypatch.setattr(chooser, "capturing", lambda: True)
    assert [lab.choose(for_graph=graph, fused=1.0, plain=1.0) for graph in (False, True)] == ["plain", "fused"]
    assert lab.choose("only eager", for_graph=True, fused=1.0, plain=1.0) == "plain"
    assert not lab.calls


def test_deterministic_mode_takes_the_first_that_is_right(lab, monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    with warnings.catch_warnings(action="ignore"):
        assert lab.choose(a=(1.0, "wrong"), b=5.0, c=1.0) == "b"


def test_a_real_op_drops_a_backend_whose_backward_is_wrong(lab, monkeypatch):
    right = NORM.backends["torch"]
    wrong = right._replace(backward=lambda *args: [1.01 * grad for grad in right.backward(*args)])
    example = NORM.examples(CPU, torch.float32)[0]
    with pytest.warns(UserWarning, match="dropped the triton backend of add_layer_norm"):
        chosen = chooser.choose(NORM.name, "any", CPU, {"triton": wrong, "torch": right}, lambda: NORM.trial(*example))
    assert chosen == "torch"


def test_on_a_gpu_each_form_of_call_is_resolved_once(monkeypatch):
    asked, (x, *rest) = [], NORM.examples(CPU, torch.float32)[0]
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    monkeypatch.setattr(NORM, "resolve", lambda requested, *_, **__: asked.append(requested) or "torch")
    for _ in range(2):
        for requested, lead in ("auto", x), ("auto", x.clone()), ("auto", x.half()), ("auto", x[1:]), ("torch", x):
            NORM.select(requested, lead, *rest)
        with preferring_capturable():
            NORM.select("auto", x, *rest)
    assert asked == ["auto", "auto", "auto", "torch", "auto"]


def test_a_backend_can_be_pinned_for_all_ops_or_for_one(monkeypatch):
    qkv, edges = torch.randn(4, 3, 1, 8, dtype=torch.float64), torch.tensor([0, 4], dtype=torch.int32)
    rows = torch.randn(4, 8, dtype=torch.float64)
    monkeypatch.setenv("CHVIT_BACKEND", "triton, varlen_attention=torch")
    varlen_attention(qkv, edges, 4)
    with pytest.raises(BackendError, match="add_layer_norm: the triton backend cannot run"):
        add_layer_norm(rows, rows, rows[0], rows[0])
    monkeypatch.setenv("CHVIT_BACKEND", "tritn")
    with pytest.raises(ValueError, match="CHVIT_BACKEND has 'tritn'"):
        varlen_attention(qkv, edges, 4)


@pytest.mark.gpu
def test_auto_on_a_gpu_drops_no_backend(lab):
    qkv = torch.randn(3000, 3, 6, 64, device="cuda", dtype=torch.bfloat16)
    edges = torch.tensor([0, 1569, 2354, 2551], dtype=torch.int32, device="cuda")
    before = torch.cuda.get_rng_state()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "chvit dropped")
        varlen_attention(qkv, edges, 1569)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert chooser._known
