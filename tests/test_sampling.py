import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import chvit
from chvit.sampling import MODES, balanced_capacity

modes = pytest.mark.parametrize("mode", MODES)


def draws(available, mode, count):
    generator = torch.Generator().manual_seed(0)
    return torch.stack([chvit.sample_channels(available, mode, generator) for _ in range(count)])


def fit(masks):
    """The p-values of the counts and of the subsets, against HCS's: m uniform, then any m channels alike."""
    chisquare = pytest.importorskip("scipy.stats").chisquare
    channels = masks.shape[1]
    subsets = np.bincount((masks.long() << torch.arange(channels)).sum(1), minlength=2**channels)
    assert subsets[0] == 0
    chances = np.array([1 / channels / math.comb(channels, code.bit_count()) for code in range(1, 2**channels)])
    return chisquare(masks.sum(1).bincount()[1:]).pvalue, chisquare(subsets[1:], chances * len(masks)).pvalue


@modes
@pytest.mark.parametrize(("images", "channels"), [(7, 4), (6, 5), (2, 3)])
def test_each_image_has_the_right_distribution(mode, images, channels):
    masks = draws(torch.ones(images, channels, dtype=torch.bool), mode, 2000)
    for image in 0, -1:
        assert min(fit(masks[:, image])) > 1e-3


@modes
def test_so_it_has_with_mixed_availability(mode):
    available = torch.tensor(
        [[1, 1, 1, 1, 1], [1, 0, 1, 0, 1], [0, 1, 1, 0, 0], [1, 1, 0, 1, 1], [0, 1, 1, 1, 1]]
    ).bool()
    masks = draws(available, mode, 2000)
    assert not (masks & ~available).any()
    for image, has in enumerate(available):
        assert min(fit(masks[:, image, has])) > 1e-3


def test_the_fit_rejects_independent_dropout():
    masks = torch.rand(3000, 4) < 0.6
    assert max(fit(masks[masks.any(1)])) < 1e-6


def test_batch_shares_one_draw_and_sample_does_not():
    available = torch.ones(16, 8, dtype=torch.bool)
    assert all(len(mask.unique(dim=0)) == 1 for mask in draws(available, "batch", 20))
    assert all(len(mask.unique(dim=0)) > 4 for mask in draws(available, "sample", 20))


@settings(max_examples=150)
@given(images=st.integers(0, 40), channels=st.integers(1, 9))
def test_balanced_totals(images, channels):
    counts = draws(torch.ones(images, channels, dtype=torch.bool), "balanced", 8).sum(2)
    capacity = balanced_capacity(images, channels, complete=True)
    if images % 2 == 0 or (channels % 2 and images >= channels):
        assert counts.sum(1).tolist() == [capacity] * 8 == [images * (channels + 1) / 2] * 8
    assert counts.sum(1).max() <= capacity
    if images and images % channels == 0:
        assert counts[0].bincount()[1:].tolist() == [images // channels] * channels


@settings(max_examples=150)
@given(st.lists(st.integers(1, 255), min_size=1, max_size=12))
def test_mixed_availability_never_overruns_the_capacity(codes):
    available = (torch.tensor(codes)[:, None] >> torch.arange(8) & 1).bool()
    assert draws(available, "balanced", 10).sum((1, 2)).max() <= balanced_capacity(len(codes), 8, complete=False)


@modes
def test_seeding(mode):
    available, before = torch.ones(9, 8, dtype=torch.bool), torch.get_rng_state()
    assert torch.equal(draws(available, mode, 5), draws(available, mode, 5))
    assert torch.equal(torch.get_rng_state(), before)
    first = chvit.sample_channels(available, mode)
    torch.set_rng_state(before)
    assert torch.equal(chvit.sample_channels(available, mode), first)


@pytest.mark.parametrize(
    ("available", "mode", "message"),
    [
        (torch.ones(2, 3), "batch", r"available is torch.float32 \[2, 3\]"),
        (torch.tensor([[True], [False]]), "sample", "image 1 has no channel"),
        (torch.ones(2, 3).bool(), "each", "mode is 'each'"),
    ],
)
def test_bad_input(available, mode, message):
    with pytest.raises(chvit.InputError, match=message):
        chvit.sample_channels(available, mode)
