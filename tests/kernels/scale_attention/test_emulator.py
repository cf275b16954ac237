"""What only the emulator can show: other schedules, smaller shared memory, and that it catches a broken kernel."""

import shutil

import pytest
import torch

from chvit_kernels.scale_attention import scale_attention
from tests.kernels.scale_attention import emulator
from tests.kernels.scale_attention.formula import ALL_DTYPES, check, check_first_token, draw, formula, short
from tests.proof import assert_error_rule

CPU = torch.device("cpu")


def packed(patches, tokens, heads, head_size, dtype):
    return draw(patches, tokens, 3, heads, head_size, dtype=dtype, device=CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short)
@pytest.mark.parametrize(("tokens", "heads", "head_size"), [(6, 5, 64), (22, 3, 64), (86, 1, 64), (100, 1, 128)])
def test_every_schedule_gives_the_same_bits(emulated, dtype, tokens, heads, head_size):
    qkv, emulated.arch = packed(1, tokens, heads, head_size, dtype), "sm_86"
    d_out, results = torch.randn(1, tokens, heads, head_size).to(dtype), []
    for emulated.order in ("up", "down", "shuffled"):
        results.append(check("cuda", qkv, d_out))
    for other in results[1:]:
        assert all(map(torch.equal, results[0], other))


@pytest.mark.parametrize("dtype", ALL_DTYPES[:2], ids=short)
@pytest.mark.parametrize(
    ("arch", "tokens"), [("sm_86", 16), ("sm_86", 48), ("sm_86", 86), ("sm_86", 128), ("sm_80", 128)]
)
def test_head_size_128_fits_smaller_devices(emulated, arch, tokens, dtype):
    emulated.arch = arch
    check("cuda", packed(1, tokens, 1, 128, dtype))


def test_first_token_in_chunks(emulated):
    emulated.arch = "sm_86"
    check_first_token("cuda", torch.randn(1, 1, 128), torch.randn(1, 128, 2, 1, 128))


@pytest.mark.slow
def test_more_than_65535_problems(emulated):
    qkv, emulated.order = torch.randn(5462, 2, 3, 12, 32).bfloat16(), "up"
    assert_error_rule(scale_attention(qkv, backend="cuda"), formula(qkv), formula(qkv.double()))


def test_the_launcher_refuses_what_would_fault(emulated):
    rows = torch.zeros(4096)
    good, odd = (rows.data_ptr(), 0, 0, 0), (rows.data_ptr() + 4, 0, 0, 0)
    for q, sizes, message in [
        (odd, (1, 1, 6, 6, 64), "multiples of 16 bytes"),
        (good, (1, 1, 129, 129, 64), "keys <= 128"),
        (good, (1, 1, 6, 6, 48), "32, 64 or 128"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            emulated.forward(q, good, good, good, (*sizes, "float32"), 1.0, 0, 0)


@pytest.mark.slow
def test_a_missing_barrier_and_a_stray_read_are_caught(emulated, tmp_path):
    """One broken copy of the source, with a fault for each pass, since a build takes seconds."""
    csrc = shutil.copytree(emulator.ROOT / "csrc", tmp_path / "csrc")
    for name, line, fault in [
        ("kernels.cuh", "team.sync();  // dS is whole", ""),
        ("team.cuh", "row < input.global.count;", "row < input.global.count + (input.global.count == 5);"),
    ]:
        source = (csrc / name).read_text()
        assert source.count(line) == 1
        (csrc / name).write_text(source.replace(line, fault))
    emulated.driver = emulator.build(csrc, tmp_path / "build") / "driver"

    with pytest.raises(AssertionError, match="gradient 1"):
        check("cuda", packed(1, 22, 1, 32, torch.float16))
    with pytest.raises(RuntimeError, match="AddressSanitizer"):
        scale_attention(packed(1, 5, 1, 32, torch.float16), backend="cuda")
