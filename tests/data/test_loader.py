import os
import pickle

import numpy as np
import pytest
import tifffile
import torch

from chvit.data import cache, store
from chvit.data.augment import Augmentation
from chvit.data.cache import PixelCache
from chvit.data.channels import matcher_for
from chvit.data.config import ReadConfig
from chvit.data.dataset import ImageSet
from chvit.data.images.reading import ReadOptions, Source
from chvit.data.loader import TrainingBatches, load, make_batch
from chvit.data.pipeline import Pipeline
from chvit.data.splits import VAL
from chvit.data.store import PixelStore, RecentImages
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.trained.inputs import IGNORE, Framing, MaskCoding, PixelStatistics
from chvit.training import measuring
from tests.data.plates import make_blobs, make_plate, plate_pixels, write_table


def image_set(path, pixels=None, label=None, masks=None, **options):
    manifest = Manifest(path, ReadConfig(**options))
    return ImageSet(manifest, pixels or PixelCache(path.parent / "cache"), matcher_for(manifest), label, masks=masks)


def raw(images, rows, framing):
    """The pixels of `rows`, through the loader, with statistics that change nothing."""
    unit = PixelStatistics([0.0] * len(images.channels), [1.0] * len(images.channels)).table()
    return Pipeline(unit, framing.img_size).images(make_batch(images, np.array(rows), framing)).numpy()


def test_the_cache_is_built_once_and_refreshed_where_a_source_changes(tmp_path):
    _, path = make_plate(tmp_path, 4)
    assert image_set(path).store.decoded == 12
    assert image_set(path).store.decoded == 0
    file, expected = tmp_path / "images/r2_ER.tif", np.stack([plate_pixels(row) for row in range(4)])
    before = file.stat()
    expected[2, 1] += 5
    tifffile.imwrite(file, expected[2, 1])
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would leave it
    images = image_set(path)
    assert images.store.decoded == 1
    np.testing.assert_array_equal(raw(images, range(4), Framing(16)), expected)
    np.testing.assert_array_equal(raw(pickle.loads(pickle.dumps(images)), range(4), Framing(16)), expected)


@pytest.mark.parametrize("damage", ["no index", "short pixels", "zeroed pixels", "short index", "all sources changed"])
def test_a_damaged_or_stale_pack_is_replaced(tmp_path, damage):
    _, path = make_plate(tmp_path, 2)
    image_set(path)
    (pack,) = tmp_path.glob("cache/*/*.pixels")
    if damage == "no index":
        pack.with_name("images.sqlite").unlink()
    elif damage == "zeroed pixels":
        pack.write_bytes(bytes(pack.stat().st_size))
    elif damage == "all sources changed":
        for file in tmp_path.glob("images/*"):
            os.utime(file, (1, 1))
    else:
        os.truncate(pack if damage == "short pixels" else pack.with_name("images.sqlite"), 50)
    np.testing.assert_array_equal(raw(image_set(path), [1], Framing(16))[0], plate_pixels(1))
    assert not pack.exists() and len(list(tmp_path.glob("cache/*/*.pixels"))) == 1


def test_many_packs_threads_and_no_cache_give_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_PACK_BYTES", 1000)
    _, path = make_plate(tmp_path, 5)
    for images in (image_set(path, workers=3), image_set(path, PixelStore())):
        np.testing.assert_array_equal(raw(images, range(5), Framing(16)), [plate_pixels(row) for row in range(5)])
    assert len(list(tmp_path.glob("cache/*/*.pixels"))) == 8


def test_cells_are_cut_from_a_field_that_is_decoded_once(tmp_path):
    field = np.arange(1, 1 + 40 * 50, dtype=np.uint16).reshape(40, 50)
    tifffile.imwrite(tmp_path / "f.tif", field)
    rows = [{"path": "f.tif", "x": x, "y": y} for x, y in ((30.4, 9.6), (1, 39))]
    images = image_set(write_table(tmp_path / "m.csv", rows))
    assert images.store.decoded == 1
    inner, corner = raw(images, [0, 1], Framing(8))[:, 0]
    np.testing.assert_array_equal(inner, field[6:14, 26:34])
    np.testing.assert_array_equal(corner, np.pad(field[35:, :5], ((0, 3), (3, 0))))
    with pytest.raises(InputError, match=r"row 3 .*x=10, y=45 lies outside .*f.tif"):
        image_set(write_table(tmp_path / "m.csv", [*rows, {"path": "f.tif", "x": 10, "y": 45}]))


def test_scattered_cells_decode_a_field_at_most_twice(tmp_path, monkeypatch):
    make_plate(tmp_path, 4)
    decoded, read_image = [], store.read_image
    monkeypatch.setattr(store, "_KEPT_FILES", 1)
    monkeypatch.setattr(store, "read_image", lambda *request: decoded.append(request) or read_image(*request))
    images = RecentImages(spill=True)
    for row in list(range(4)) * 5:
        pixels = images.get((Source(str(tmp_path / f"images/r{row}_ER.tif")), ReadOptions()))[1]
        np.testing.assert_array_equal(pixels[0], plate_pixels(row)[1])
    assert max(map(decoded.count, decoded)) == 2


def test_channels_are_matched_by_name_and_may_be_absent(tmp_path):
    pixels = plate_pixels(0)
    tifffile.imwrite(tmp_path / "a.ome.tif", pixels[:2], metadata={"axes": "CYX", "Channel": {"Name": ["DNA", "ER"]}})
    np.save(tmp_path / "b.npy", pixels[[2, 0]])
    rows = [{"path": "a.ome.tif", "channels": ""}, {"path": "b.npy", "channels": "Mito | dna"}]
    images = image_set(write_table(tmp_path / "m.csv", rows))
    assert images.channels == ["DNA", "ER", "Mito"]
    has = np.array([[1, 1, 0], [1, 0, 1]], bool)
    np.testing.assert_array_equal(images.available(np.arange(2)), has)
    np.testing.assert_array_equal(raw(images, [0, 1], Framing(16)), pixels * has[..., None, None])


def test_statistics_come_from_training_rows_and_leave_out_no_data(tmp_path):
    planes = np.random.default_rng(0).integers(50, 200, (3, 16, 16)).astype(np.int16)
    planes[0, :4], planes[1, 0, 0], planes[2] = -9999, 30000, 5000
    for i, plane in enumerate(planes):
        tifffile.imwrite(tmp_path / f"{i}.tif", plane, extratags=[(42113, "s", 0, "-9999")])
    images = image_set(write_table(tmp_path / "m.csv", [{"path": f"{i}.tif"} for i in range(3)]))
    images.splits[2] = VAL
    values = planes[:2][planes[:2] != -9999].astype(float)
    plain, clipped = (measuring.of_training(images, Framing(16), clip) for clip in (None, 1))
    np.testing.assert_allclose([plain.mean[0], plain.std[0]], [values.mean(), values.std()], rtol=1e-12)
    bounded = values.clip(*np.percentile(values, [1, 99]))
    np.testing.assert_allclose([clipped.mean[0], clipped.std[0]], [bounded.mean(), bounded.std()], rtol=1e-12)
    seen = Pipeline(clipped.table(), 16).images(make_batch(images, np.arange(2), Framing(16)))[:, 0].numpy()
    assert not seen[0, :4].any()
    np.testing.assert_allclose(seen[planes[:2] != -9999], (bounded - bounded.mean()) / bounded.std(), atol=1e-5)


def test_images_of_other_sizes_are_resized_from_their_middle_square(tmp_path):
    ramp = np.tile(np.arange(96, dtype=np.float32), (32, 1))
    np.save(tmp_path / "a.npy", ramp)
    np.save(tmp_path / "b.npy", ramp[:8, :8])
    big, small = raw(
        image_set(write_table(tmp_path / "m.csv", [{"path": "a.npy"}, {"path": "b.npy"}])), [0, 1], Framing(8)
    )
    np.testing.assert_allclose(big[0, 3, 1:-1], 33.5 + 4 * np.arange(1, 7), atol=1e-4)
    np.testing.assert_array_equal(small[0], ramp[:8, :8])


def augmented(augment, images, seeds, size=None):
    """Images [B, C, S, S] through the first view, and that view."""
    view = augment.draw(seeds, images.shape[1], images.device)
    planes = images.flatten(0, 1)
    return view.of_planes(planes, torch.arange(len(planes)), size or images.shape[2]).unflatten(
        0, images.shape[:2]
    ), view


def test_a_step_is_the_same_however_it_is_shared_and_its_parts_are_balanced(tmp_path):
    images = image_set(make_plate(tmp_path, 24)[1], label="label")

    def contents(batch):
        pixels = Pipeline(PixelStatistics([0] * 3, [1.0] * 3).table(), 16).images(batch)
        x = augmented(Augmentation(), pixels, batch.seeds)[0]
        return {int(seed): (x[i].tolist(), int(batch.targets[i])) for i, seed in enumerate(batch.seeds)}

    def batches(**sharing):
        return TrainingBatches(images, np.arange(24), Framing(16), 16, "balanced", **sharing)

    for step in range(3):
        whole = batches()[step]
        parts = [batches(accumulate=2, rank=rank, world_size=2)[2 * step + i] for rank in (0, 1) for i in (0, 1)]
        assert {seed: image for part in parts for seed, image in contents(part).items()} == contents(whole)
        assert [int(part.keep.sum()) for part in parts] == [8] * 4
        assert sum(len(group.pixels) for group in whole.groups) == 32  # of 48: unsampled planes are not read
    from_workers = list(
        load(batches(), range(12), 2, torch.device("cpu"))
    )  # all held while the workers' memory is reused
    assert [contents(batch) for batch in from_workers] == [contents(batches()[step]) for step in range(12)]


def test_flips_and_turns_give_the_eight_symmetries_and_masks_follow():
    image = torch.arange(16.0).view(4, 4)
    images, seeds = torch.stack([image, 2 * image]).expand(200, 2, 4, 4), np.arange(200, dtype=np.uint64)
    out, view = augmented(Augmentation(area=(1, 1), intensity=0), images, seeds)
    masks = view.of_masks(image.long().expand(200, 4, 4))
    symmetries = {tuple(side.rot90(k).flatten().tolist()) for side in (image, image.T) for k in range(4)}
    assert {tuple(mask.flatten().tolist()) for mask in masks} == symmetries
    torch.testing.assert_close(out, torch.stack([masks, 2 * masks], 1).float())


def test_intensity_varies_by_channel():
    seeds = np.arange(100, dtype=np.uint64)
    out = augmented(Augmentation(intensity=0.1), torch.ones(100, 2, 4, 4), seeds, size=2)[0][..., 0, 0]
    assert 0.1 < (out[:, :2] - 1).abs().max() <= 0.2 and torch.corrcoef(out[:, :2].T)[0, 1].abs() < 0.3


def test_masks_become_class_ids(tmp_path):
    table, path = make_blobs(tmp_path, [(12, 16), (16, 16)])
    images = image_set(path, masks=MaskCoding())
    assert images.classes == ["0", "255"]
    ids = make_batch(images, np.array([0]), Framing(16, "crop")).targets[0].numpy()
    expected = np.pad(
        tifffile.imread(tmp_path / "m0.tif") // 255 * np.int16(1), ((2, 2), (0, 0)), constant_values=IGNORE
    )
    np.testing.assert_array_equal(ids, expected)
    tifffile.imwrite(tmp_path / "m1.tif", np.arange(256, dtype=np.uint16).reshape(16, 16))
    with pytest.raises(InputError, match=r"row 2 .*--binary-masks"):
        image_set(path, masks=MaskCoding())
    assert image_set(path, masks=MaskCoding(binary=True)).classes == ["0", "1"]
    table[0]["mask"] = "m1.tif"
    with pytest.raises(InputError, match=r"row 1 .*m1.tif is 16 x 16 pixels and .*i0.tif is 16 x 12"):
        image_set(write_table(path, table), masks=MaskCoding(binary=True))
