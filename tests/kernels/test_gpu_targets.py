"""Every shipped tile entry, dtype and head size, compiled for sm_80 and sm_90 with no device.

By default the cases cover each table entry, each dtype and each head size on each architecture. CHVIT_COMPILE_ALL=1
takes their whole product, which is twice as slow.
"""

import itertools
import os
import re

import pytest
import torch

from chvit_kernels import tiles
from tests.kernels import launches
from tests.kernels.aot import ARCHS, OTHER_ARCHS, compiled

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
EVERYTHING = os.environ.get("CHVIT_COMPILE_ALL") == "1"
archs = pytest.mark.parametrize("arch", ARCHS)
# Totals and counts that Triton would specialise on: 1, multiples of 16, and neither.
BATCHES = ((56_512, 64), (1, 1), (4_097, 7))
HEADLINE = [
    (launches.attention, BF16, 64),
    (launches.axial_attention, BF16, 64),
    (launches.patch_embed, BF16, 16, torch.uint16),
    (launches.linear, BF16, 384),
]


def cases(covering, *axes):
    return list(itertools.product(*axes)) if EVERYTHING else covering


@pytest.mark.slow_except(arch=90, dtype=BF16, size=64)
@archs
@pytest.mark.parametrize(
    ("dtype", "size"),
    cases(
        [
            (BF16, 16),
            (FP16, 32),
            (FP16, 48),
            (BF16, 64),
            (BF16, 80),
            (FP16, 128),
            *((FP32, s) for s in (16, 32, 48, 128)),
        ],
        [BF16, FP16, FP32],
        [16, 32, 48, 64, 80, 128],
    ),
    ids=str,
)
def test_attention(arch, dtype, size):
    kernels = compiled(launches.attention, arch, dtype, size, BATCHES)
    assert len({kernel.hash for kernel in kernels}) == 3, "a change of lengths compiled something again"
    for kernel in kernels[:3]:
        assert kernel.fits(), kernel.name
        assert kernel.has_wide_loads(), kernel.name
        if dtype != FP32:
            assert kernel.uses_tensor_cores(), kernel.name
            assert ("wgmma" in kernel.ptx) == (arch == 90), kernel.name
        if (dtype, size) == (BF16, 64):
            assert kernel.spilled_bytes() == 0, kernel.name
            assert kernel.narrowest_tile_load() == 16, kernel.name
            assert "atom." not in kernel.ptx


@pytest.mark.slow
@archs
def test_attention_on_short_sequences(arch):
    for kernel in compiled(launches.attention, arch, BF16, 64, BATCHES[:1], False, 289):
        assert kernel.fits() and kernel.uses_tensor_cores() and kernel.spilled_bytes() == 0, kernel.name


def test_several_blocks_of_each_attention_kernel_share_an_h100s_multiprocessor():
    forward, dq, dkv = (kernel.blocks_per_sm() for kernel in compiled(launches.attention, 90, BF16, 64))
    assert forward >= 2 and dq >= 3 and dkv >= 2


def test_attentions_loops_keep_their_descriptors_in_uniform_registers():
    for kernel in compiled(launches.attention, 90, BF16, 64):
        whole_steps, *_ = loops = kernel.loops()
        assert len(whole_steps) <= 360 and not any("R2UR" in loop for loop in loops), kernel.name


def test_the_mlp_divides_nowhere_and_its_epilogue_overlaps_another_blocks_product():
    for kernel in compiled(launches.linear, 90, BF16, 384)[:2]:
        assert kernel.blocks_per_sm() >= 2 and not re.search(r"\b(div|rcp)\.", kernel.ptx), kernel.name


def test_the_kernels_that_sum_over_rows_fill_an_h100_in_one_wave():
    table = tiles.table(90)["tiles"]
    norm, layer = compiled(launches.layer_norm, 90, BF16, 384)[1], compiled(launches.linear, 90, BF16, 384)[3]
    assert table["layer_norm_backward"]["PROGRAMS"] == 132 * norm.blocks_per_sm()
    assert table["linear_dweight/half"]["PROGRAMS"] == 132 * layer.blocks_per_sm()


@pytest.mark.slow_except(arch=90, dtype=BF16, size=64)
@pytest.mark.parametrize(
    ("arch", "dtype", "size"),
    cases(
        [(80, BF16, 64), (90, BF16, 64), (90, FP16, 80), (80, FP32, 32)],
        ARCHS,
        [BF16, FP16, FP32],
        [16, 32, 48, 64, 80, 128],
    ),
    ids=str,
)
def test_axial_attention(arch, dtype, size):
    kernels = compiled(launches.axial_attention, arch, dtype, size, BATCHES, 1 if size == 64 else 5)
    assert len({kernel.hash for kernel in kernels}) == 6, "a change of lengths compiled something again"
    for kernel in kernels[:6]:
        assert kernel.fits() and kernel.has_wide_loads() and "atom." not in kernel.ptx, kernel.name
        assert kernel.uses_tensor_cores() == (dtype != FP32), kernel.name
        assert ("wgmma" in kernel.ptx) == (arch == 90 and dtype != FP32), kernel.name
        if (dtype, size) == (BF16, 64):
            assert kernel.spilled_bytes() == 0 and kernel.narrowest_tile_load() == 16, kernel.name


@pytest.mark.slow
def test_attention_with_tensor_descriptors():
    kernels = compiled(launches.attention, 90, BF16, 64, BATCHES, False, 1569, True)
    assert len({kernel.hash for kernel in kernels}) == 3
    for kernel in kernels[:3]:
        assert kernel.fits() and "cp.async.bulk.tensor" in kernel.ptx and kernel.spilled_bytes() == 0, kernel.name


@pytest.mark.slow
@pytest.mark.other_gpus
@pytest.mark.parametrize("arch", OTHER_ARCHS)
def test_the_tables_of_other_gpus_at_the_headline_shapes(arch):
    for launch, *args in HEADLINE:
        for kernel in compiled(launch, arch, *args):
            assert kernel.fits(), kernel.name
            assert kernel.uses_tensor_cores() == ("tt.dot" in kernel.ttgir or "tc_gen5" in kernel.ttgir), kernel.name
            assert kernel.spilled_bytes() == 0, kernel.name


def test_a_gpu_without_a_table_takes_the_nearest():
    assert [tiles.table(arch) for arch in (87, 103, 121, 130)] == [tiles.table(arch) for arch in (86, 100, 120, 86)]
    assert all(tiles.table(arch)["tiles"].keys() == tiles.table(80)["tiles"].keys() for arch in ARCHS + OTHER_ARCHS)


@pytest.mark.slow_except(arch=90, dtype=BF16, width=384)
@archs
@pytest.mark.parametrize(
    ("dtype", "width"),
    cases([(BF16, 384), (FP16, 512), (FP32, 192)], [BF16, FP16, FP32], [192, 384, 512]),
    ids=str,
)
def test_linear_layers(arch, dtype, width):
    kernels = compiled(launches.linear, arch, dtype, width, BATCHES)
    assert len({kernel.hash for kernel in kernels}) == 4, "a change of the token total compiled something again"
    for kernel in kernels[:4]:
        assert kernel.fits() and "atom." not in kernel.ptx, kernel.name
        assert kernel.has_wide_loads() or "cp.async.bulk.tensor" in kernel.ptx, kernel.name
        assert kernel.uses_tensor_cores() == (dtype != FP32), kernel.name
        if dtype == BF16 and width == 384:
            assert kernel.spilled_bytes() == 0, kernel.name
            assert ("wgmma" in kernel.ptx) == (arch == 90), kernel.name


@pytest.mark.slow
def test_linear_layers_with_tensor_descriptors():
    kernels = compiled(launches.linear, 90, BF16, 384, BATCHES, True)
    assert len({kernel.hash for kernel in kernels}) == 4
    for kernel in kernels[:4]:
        assert kernel.fits() and kernel.spilled_bytes() == 0, kernel.name
        assert "wgmma" in kernel.ptx and "cp.async.bulk.tensor" in kernel.ptx, kernel.name


def test_clearing_padding():
    assert all(kernel.fits() for kernel in compiled(launches.clear_padding, 90))


@pytest.mark.slow
def test_float32_takes_tensor_cores_only_when_pytorch_allows_tf32():
    assert not any(kernel.uses_tensor_cores() for kernel in compiled(launches.attention, 90, FP32, 16))
    assert all(kernel.uses_tensor_cores() for kernel in compiled(launches.attention, 90, FP32, 16, BATCHES[:1], True))


@pytest.mark.slow_except(arch=90, dtype=BF16, size=16)
@archs
@pytest.mark.parametrize(
    ("dtype", "size", "pixels"),
    cases(
        [(BF16, 16, FP32), (BF16, 8, torch.uint16), (FP16, 14, torch.uint8), (FP32, 8, FP32)],
        [BF16, FP16, FP32],
        [8, 14, 16],
        [FP32, torch.uint8, torch.uint16],
    ),
    ids=str,
)
def test_patch_embed(arch, dtype, size, pixels):
    kernels = compiled(launches.patch_embed, arch, dtype, size, pixels, ((288, 64), (1, 1), (33, 7)))
    assert len({kernel.hash for kernel in kernels}) == len(kernels) // 3, "a new draw compiled something again"
    for kernel in kernels[: len(kernels) // 3]:
        assert kernel.fits(), kernel.name
        assert kernel.has_wide_loads(), kernel.name
        if dtype != FP32 and kernel.name != "patch_dembed":
            assert kernel.uses_tensor_cores(), kernel.name
        if dtype == BF16 and size != 14 and pixels != torch.uint8:
            assert kernel.spilled_bytes() == 0, kernel.name
            assert kernel.narrowest_tile_load(small=True) == 16, kernel.name


@pytest.mark.slow
@archs
def test_patch_embed_of_chosen_patches_after_memory_tokens(arch):
    kernels = [
        kernel
        for chosen in (49, 96)
        for kernel in compiled(launches.patch_embed, arch, BF16, 16, FP32, ((288, 64),), chosen)
    ]
    assert len({kernel.hash for kernel in kernels}) == 4, "another share of patches compiled something again"
    for kernel in kernels[:4]:
        assert kernel.fits() and kernel.spilled_bytes() == 0 and "atom." not in kernel.ptx, kernel.name
        assert kernel.narrowest_tile_load(small=True) == 16, kernel.name
        assert kernel.uses_tensor_cores() == (kernel.name != "patch_dembed"), kernel.name


@pytest.mark.slow_except(arch=90, dtype=BF16)
@archs
@pytest.mark.parametrize(
    ("launch", "dtype", "size"),
    [
        *(
            (launches.cls_attention, *case)
            for case in cases([(BF16, 64), (FP16, 80), (FP32, 16)], [BF16, FP16, FP32], [16, 48, 64, 128])
        ),
        *(
            (launches.layer_norm, *case)
            for case in cases([(BF16, 384), (FP16, 8192), (FP32, 192)], [BF16, FP16, FP32], [192, 384, 1024, 8192])
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_kernels_bound_by_memory(arch, launch, dtype, size):
    kernels = compiled(launch, arch, dtype, size, BATCHES)
    assert len({kernel.hash for kernel in kernels}) == 2
    for kernel in kernels[:2]:
        assert kernel.fits(), kernel.name
        assert kernel.has_wide_loads(), kernel.name
        if dtype == BF16 and size in (64, 384):
            assert kernel.spilled_bytes() == 0, kernel.name
            assert kernel.narrowest_tile_load(small=True) == 16, kernel.name
