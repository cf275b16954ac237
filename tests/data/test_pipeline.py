"""The fused route of the pipeline gives the pixels and masks of the plain one, and that gives those of the formula."""

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from chvit.data.augment import FLIPS, ROTATIONS, Augmentation
from chvit.data.batch import Batch
from chvit.data.loader import TrainingBatches
from chvit.data.pipeline import Pipeline
from chvit.data.windows import Window
from chvit.trained.inputs import Framing, MaskCoding, PixelStatistics
from tests.data.plates import write_table
from tests.data.test_loader import image_set

SIDE, MEAN, STD = 8, [400.0, 500.0, 600.0], [300.0, 200.0, 100.0]
seeds = st.integers(0, 2**31)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Three channels of uint16. An image's mask is its first channel, modulo 3."""
    folder, rng = tmp_path_factory.mktemp("masks"), np.random.default_rng(0)
    for i in range(6):
        pixels = rng.integers(1000, size=(3, SIDE, SIDE), dtype=np.uint16)
        tifffile.imwrite(folder / f"{i}.tif", pixels, photometric="minisblack", metadata={"axes": "CYX"})
        tifffile.imwrite(folder / f"{i}_mask.tif", (pixels[0] % 3).astype(np.uint8))
    rows = [{"path": f"{i}.tif", "mask": f"{i}_mask.tif"} for i in range(6)]
    return image_set(write_table(folder / "m.csv", rows), masks=MaskCoding())


def fed(pipeline, batch):
    """The normalised planes without their padding, and the targets."""
    pixels, targets = pipeline(pipeline.prepare(batch, training=True))
    return pixels[0, : int(batch.keep.sum())], targets


@settings(max_examples=60)
@given(
    seeds,
    st.sampled_from(FLIPS),
    st.sampled_from(["quarter", "none"]),
    st.sampled_from([0.0, 0.4]),
    st.sampled_from([None, "balanced", "sample"]),
    st.booleans(),
)
def test_the_fused_route_equals_the_plain_one(images, seed, flips, rotations, intensity, hcs, padded):
    augment, table = Augmentation(flips, rotations, (1, 1), intensity), PixelStatistics(MEAN, STD).table()
    batch = TrainingBatches(images, np.arange(6), Framing(SIDE), 5, hcs, seed, padded=padded)[0]
    (pixels, masks), fused = (
        fed(Pipeline(table, SIDE, False, augment, route), batch) for route in ("converted", "fused")
    )
    torch.testing.assert_close(fused, (pixels, masks), atol=1e-4, rtol=0)
    if hcs is None and not intensity:
        assert torch.equal((pixels[::3] * STD[0] + MEAN[0]).round().long() % 3, masks)


@settings(max_examples=60)
@given(seeds, st.sampled_from(ROTATIONS), st.sampled_from([4, 8, 12]), st.booleans(), st.booleans(), st.booleans())
def test_so_it_is_with_no_data_edges_clipping_and_resampling(seed, rotations, size, clips, per_image, padded):
    rng = np.random.default_rng(seed)
    raw, corners = rng.integers(1, 1000, (4, 3, SIDE, SIDE)).astype(np.int16), rng.integers(-3, 4, (4, 2))
    raw[rng.random(raw.shape) < 0.1] = 0
    keep = (rng.random((4, 3)) < 0.6) | np.eye(4, 3, dtype=bool) | (np.arange(4) == 3)[:, None]
    windows = [
        Window([(c, image[c], 0) for c in np.flatnonzero(kept)], top, left, SIDE)
        for image, kept, (top, left) in zip(raw, keep, corners.tolist(), strict=True)
    ]
    masks = torch.from_numpy(rng.integers(3, size=(4, size, size), dtype=np.int16))
    batch = Batch(windows, 3, masks, rng.integers(2**63, size=4, dtype=np.uint64), capacity=12 * padded)
    low, high = ([100.0] * 3, [900.0] * 3) if clips else (None, None)
    table, augment = PixelStatistics(MEAN, STD, low, high).table(), Augmentation(rotations=rotations)
    plain, fused = (Pipeline(table, size, per_image, augment, route) for route in ("converted", "fused"))
    torch.testing.assert_close(fed(fused, batch), fed(plain, batch))

    x = torch.from_numpy(np.where((raw != 0) & keep[..., None, None], raw, np.nan))
    x = torch.nn.functional.pad(x.clip(100, 900) if clips else x, [3] * 4, value=torch.nan)
    x = torch.stack([own[:, i : i + SIDE, j : j + SIDE] for own, (i, j) in zip(x, corners + 3, strict=True)])
    x = (x - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None]
    if per_image:
        x = x - x.nanmean((2, 3), keepdim=True)
        x = x / x.square().nanmean((2, 3), keepdim=True).sqrt()
    expected = torch.nn.functional.interpolate(x.nan_to_num(), size, mode="bilinear", antialias=True).float()
    torch.testing.assert_close(fused.images(batch), expected)
