"""The null GPU itself: it counts what the host does, and each of its rules can be broken."""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p
from functools import partial

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests import null_gpu
from tests.gpu_path.cards import cards
from tests.null_gpu.building import HERE

pytestmark = [pytest.mark.null_gpu, pytest.mark.oldest_torch]

cuda = ctypes.CDLL(None)  # PyTorch and Triton refuse some of these mistakes themselves, so the cases call the driver.
MAX_DYNAMIC_SHARED_BYTES, DEVICE_POINTER, FLOAT16, SWIZZLE_64_BYTES = 8, 3, 6, 2


def new(maker, *arguments):
    handle = c_void_p()
    assert maker(byref(handle), *arguments) == 0
    return handle


def new_stream():
    return new(cuda.cudaStreamCreate)


def new_kernel():
    return new(cuda.cuModuleGetFunction, None, b"kernel")


def recorded(stream):
    event = new(cuda.cudaEventCreate)
    cuda.cudaEventRecord(event, stream)
    return event


def launch(kernel=None, grid=(1, 1, 1), threads=32, shared_bytes=0, stream=None):
    return cuda.cuLaunchKernel(kernel or new_kernel(), *grid, threads, 1, 1, shared_bytes, stream, None, None)


@contextmanager
def capture():
    stream = new_stream()
    cuda.cudaStreamBeginCapture(stream, 0)
    yield stream
    cuda.cudaStreamEndCapture(stream, byref(c_void_p()))


def captured(work):
    with capture() as stream:
        work(stream)


def upload(stream, pinned):
    device, host = torch.empty(4, device="cuda"), torch.empty(4, pin_memory=pinned)
    cuda.cudaMemcpyAsync(c_void_p(device.data_ptr()), c_void_p(host.data_ptr()), c_size_t(16), 1, stream)


def fork(stream, joins):
    side = new_stream()
    cuda.cudaStreamWaitEvent(side, recorded(stream), 0)
    launch(stream=side)
    if joins:
        cuda.cudaStreamWaitEvent(stream, recorded(side), 0)


def ask_for_shared_bytes(count, arch=90):
    with torch.cuda.device(cards(arch)[0]):
        kernel = new_kernel()
        if cuda.cuFuncSetAttribute(kernel, MAX_DYNAMIC_SHARED_BYTES, count) == 0:
            launch(kernel, shared_bytes=count)


def launch_elsewhere():
    kernel = new_kernel()
    with torch.cuda.device(1):
        launch(kernel)


def pass_memory_of(device):
    tensor = torch.empty(1, device=device)
    cuda.cuPointerGetAttribute(byref(c_uint64()), DEVICE_POINTER, c_uint64(tensor.data_ptr()))


def tensor_map(address=4096, sides=(64, 64), stride=128, box=(32, 256), arch=90):
    layout = (c_uint64 * 2)(*sides), (c_uint64 * 1)(stride), (c_uint32 * 2)(*box)
    with torch.cuda.device(cards(arch)[0]):
        cuda.cuTensorMapEncodeTiled(c_void_p(64), FLOAT16, 2, c_void_p(address), *layout, None, 0, SWIZZLE_64_BYTES)


def use_in_a_forked_child():
    new_stream()
    if (child := os.fork()) == 0:
        cuda.cudaSetDevice(0)
        os._exit(null_gpu.counts()["broken: CUDA is used in a forked child"])
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


IN_A_CAPTURE = {
    "the host waits for a capturing stream": lambda stream: cuda.cudaStreamSynchronize(stream),
    "the host waits for the device during a capture": lambda _: cuda.cudaDeviceSynchronize(),
    "the host asks after a captured event": lambda stream: cuda.cudaEventQuery(recorded(stream)),
    "a capture copies pageable memory": partial(upload, pinned=False),
    "a graph holds a copy from or to the host": partial(upload, pinned=True),
    "work goes to a stream outside the capture": lambda _: launch(),
    "a capture waits for work outside it": lambda stream: cuda.cudaStreamWaitEvent(stream, recorded(None), 0),
    "the default stream joins a capture": lambda stream: cuda.cudaStreamWaitEvent(None, recorded(stream), 0),
    "a capture ends before a stream has joined it again": partial(fork, joins=False),
    "a capture begins inside another": lambda _: cuda.cudaStreamBeginCapture(new_stream(), 0),
    "cuBLAS starts up during a capture": lambda _: new(cuda.cublasCreate_v2),
}
MISTAKES = [
    *((rule, partial(captured, work)) for rule, work in IN_A_CAPTURE.items()),
    ("a grid is empty", partial(launch, grid=(1, 0, 1))),
    ("a grid is too large", partial(launch, grid=(1, 1, 65536))),
    ("a block has too many threads", partial(launch, threads=1025)),
    ("a launch takes more shared memory than its kernel asked for", partial(launch, shared_bytes=48 * 1024 + 1)),
    ("a kernel asks for more shared memory than the device has", partial(ask_for_shared_bytes, 227 * 1024 + 1)),
    ("a kernel asks for more shared memory than the device has", partial(ask_for_shared_bytes, 100 * 1024, 86)),
    ("a kernel is launched on a device that has not loaded it", launch_elsewhere),
    ("a kernel is given memory of another device", partial(pass_memory_of, "cuda:1")),
    ("a tensor map is made for a device that has none", partial(tensor_map, arch=89)),
    ("a tensor map or its tensor is misaligned", partial(tensor_map, address=4104)),
    ("a tensor map has an axis that is empty or too long", partial(tensor_map, sides=(64, 0))),
    ("a tensor map has a box that is empty or too large", partial(tensor_map, box=(32, 257))),
    ("a tensor map has a stride that is misaligned or too long", partial(tensor_map, stride=136)),
    ("a tensor map has rows that are misaligned or wider than their swizzle", partial(tensor_map, box=(4, 256))),
    ("a tensor map has rows that are misaligned or wider than their swizzle", partial(tensor_map, box=(64, 256))),
]


def broken_by(work):
    with null_gpu.breaking_rules():
        work()
    return [name.removeprefix("broken: ") for name in null_gpu.counts() if name.startswith("broken: ")]


@pytest.mark.parametrize(("rule", "mistake"), MISTAKES, ids=[rule for rule, _ in MISTAKES])
def test_a_mistake_breaks_its_rule(rule, mistake):
    assert broken_by(mistake) == [rule]


def test_a_forked_child_may_not_use_cuda():
    with null_gpu.breaking_rules():
        assert use_in_a_forked_child() == 1


def test_every_rule_has_a_mistake():
    source = "".join(path.read_text() for path in (HERE / "driver").glob("*.cpp"))
    rules = re.findall(r'(?:break_rule\(|break_capture\(|refuse\(|return )"((?:a|the|work|CUDA|cuBLAS) .+?)"', source)
    assert set(rules) == {rule for rule, _ in MISTAKES} | {"CUDA is used in a forked child"}


def test_work_at_the_limits_breaks_no_rule():
    def work():
        launch(grid=(2**31 - 1, 65535, 65535), threads=1024, shared_bytes=48 * 1024)
        ask_for_shared_bytes(227 * 1024)
        pass_memory_of("cuda:0")
        tensor_map()
        captured(partial(fork, joins=True))

    assert broken_by(work) == []


@triton.jit
def copy_tile(source, target):
    tl.store(target + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :], source.load([0, 0]))


def test_it_counts_what_torch_and_triton_do():
    x = torch.empty(16, 16, device=cards(90)[0])
    tiles, graph = TensorDescriptor.from_tensor(x, [16, 16]), torch.cuda.CUDAGraph()
    copy_tile[(1,)](tiles, x)
    x.sum().item()
    expected = {"launch: copy_tile": 1, "launches": 3, "tensor maps": 1, "waits": 1, "wait: stream": 1}
    assert null_gpu.counts().items() >= expected.items()
    with torch.cuda.graph(graph):
        copy_tile[(1,)](tiles, x)
    graph.replay()
    graph.replay()
    assert null_gpu.counts().items() >= {"captures": 1, "replays": 2, "replayed: copy_tile": 2}.items()
    assert not null_gpu.counts()
    with null_gpu.breaking_rules(), pytest.raises(RuntimeError, match="invalid argument"):
        copy_tile[(1, 65536)](tiles, x)


def test_what_values_read_as():
    lengths = torch.tensor([0, 5, 9]).cuda()
    assert lengths.tolist() == [0, 5, 9]
    assert lengths.sum().item() == lengths.float().mean().item() == 0
    assert torch.full((7,), 3.0, device="cuda").cpu().tolist() == [1.0] * 7


def test_the_launcher_fails_if_a_child_breaks_a_rule_and_keeps_no_verdicts(tmp_path):
    child = "import ctypes; cuda = ctypes.CDLL(None); cuda.cudaStreamBeginCapture(16, 0); cuda.cudaDeviceSynchronize()"
    script = tmp_path / "parent.py"
    script.write_text(
        "import os, subprocess, sys\n"
        "print(os.environ['CHVIT_CACHE_DIR'])\n"
        "subprocess.run([sys.executable, '-c', sys.argv[1]], check=True)\n"
    )

    def run(code):
        words = [sys.executable, "-m", "tests.null_gpu", "--arch", "80", script, code]
        return subprocess.run(words, capture_output=True, text=True)

    good, bad = run("pass"), run(child)
    assert (good.returncode, bad.returncode) == (0, 1)
    assert "broken 1 time(s): the host waits for the device during a capture" in bad.stderr
    cache = good.stdout.strip()
    assert cache != os.environ["CHVIT_CACHE_DIR"] and not os.path.exists(cache)
