"""Each primitive of csrc/ptx.cuh alone. On a GPU these check the emulator's reading of the PTX manual."""

import functools
import subprocess

import pytest
import torch

from tests.kernels.scale_attention.formula import short

HALVES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=short)
G, T = torch.arange(32) // 4, torch.arange(32) % 4


@pytest.fixture(scope="module", params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def probe(request, tmp_path_factory):
    """`probe(name, *columns)` gives lane i the bytes of row i of the columns, and returns its words: int32 [32, 4]."""
    from tests.kernels.scale_attention import emulator

    if request.param == "emulator":
        program = emulator.build() / "probe"
    else:
        program, arch = (
            tmp_path_factory.mktemp("probe") / "probe",
            "-arch=sm_{}{}".format(*torch.cuda.get_device_capability()),
        )
        subprocess.run(
            ["nvcc", "-std=c++17", arch, f"-I{emulator.ROOT}/csrc", emulator.PROBE, "-o", program], check=True
        )

    def run(name, *columns):
        words = torch.cat([column.contiguous().view(torch.int32) for column in columns], 1)
        words = torch.nn.functional.pad(words, (0, 16 - words.shape[1]))
        written = emulator.run(program, name, data=words.numpy().tobytes())
        return torch.frombuffer(bytearray(written), dtype=torch.int32).view(32, 4)

    return run


def pairs(matrix, row=0, column=0):
    """What each lane holds of the 8 x 8 block at (row, column): [32, 2]."""
    return torch.stack([matrix[row + G, column + 2 * T], matrix[row + G, column + 2 * T + 1]], 1)


assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)


def test_copy_async(probe):
    words = torch.arange(32 * 8, dtype=torch.int32).view(32, 8)
    assert_same(probe("copy", words), words.flip(0)[:, [0, 3, 4, 7]])


@pytest.mark.parametrize("name", ["load", "load_transposed"])
def test_load_matrices(probe, name):
    rows = torch.arange(256, dtype=torch.int16).view(32, 8)
    chosen = torch.randperm(32, dtype=torch.int32)
    chosen[5:8] = chosen[0]  # The kernels point all rows of padding at one address.
    matrices = rows[chosen].view(4, 8, 8)
    expected = torch.cat([pairs(m if name == "load" else m.T) for m in matrices], 1)
    assert_same(probe(name, rows, chosen[:, None]).view(torch.int16), expected)


@HALVES
def test_mma(probe, dtype):
    a, b, c = (torch.randint(-9, 10, shape).float() for shape in [(16, 16), (16, 8), (16, 8)])
    left = [pairs(a, row, column).to(dtype) for column in (0, 8) for row in (0, 8)]
    right = [pairs(b.T, 0, column).to(dtype) for column in (0, 8)]
    got = probe(f"mma_{short(dtype)}", *left, *right, pairs(c), pairs(c, 8)).view(torch.float32)
    assert_same(got, torch.cat([pairs(a @ b + c), pairs(a @ b + c, 8)], 1))


def awkward_values():
    values = torch.randn(32, 8) * 10.0 ** torch.randint(-8, 5, (32, 8))
    values[0] = torch.tensor([0, -torch.inf, torch.inf, torch.nan, 65519, 65520, 2**-24, 2**-25])
    values[1] = torch.tensor([1 + odd * 2.0**-bits for bits in (8, 11) for odd in (1, 3, 5, 7)])  # ties
    return values


@HALVES
def test_pack_rounds_to_nearest_even(probe, dtype):
    values = awkward_values()
    assert_same(probe(f"pack_{short(dtype)}", values).view(dtype), values.to(dtype))


@HALVES
def test_unpack(probe, dtype):
    values = awkward_values()[:, :4].to(dtype)
    assert_same(probe(f"unpack_{short(dtype)}", values).view(torch.float32), values.float())


def test_exp2(probe):
    x = -100 * torch.rand(32, 4)
    x[0] = torch.tensor([0, -torch.inf, -1e4, torch.nan])
    got = probe("exp2", x).view(torch.float32)
    torch.testing.assert_close(got, x.double().exp2().float(), rtol=4e-7, atol=0, equal_nan=True)
