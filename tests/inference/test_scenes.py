"""Bands on one grid, points on the map, regions, and maps of whole scenes."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.warp
import torch
from hypothesis import given
from hypothesis import strategies as st

import chvit
from chvit.analysis import probe
from chvit.data.images import rasters
from chvit.data.splits import TRAIN, VAL
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.inference import embed, evaluate, maps, predict, tiles
from chvit.runs.folder import RunFolder
from chvit.training import train
from chvit.training.backbones import BackboneChoice
from chvit.training.config import TrainConfig
from chvit.training.prepare import prepare
from tests.data.plates import TINY, read_table, write_table
from tests.inference.screens import bare, files_up_to, read

CRS, EAST, NORTH, SIDE = "EPSG:32633", 500_000, 5_000_000, 96
BANDS = {"B02": 10, "B05": 20, "B01": 60}
FILES = {f"FileName_{band}": f"{band}.tif" for band in BANDS}
SMALL = TINY | {"img_size": 12, "patch_size": 4}


def write(path, pixels, metres=10, east=EAST, **profile):
    place = {"crs": CRS, "transform": rasterio.Affine(metres, 0, east, 0, -metres, NORTH)}
    height, width = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, 1, dtype=pixels.dtype, **place | profile) as file:
        file.write(pixels, 1)


@pytest.fixture
def scene(tmp_path, monkeypatch):
    """Water (3) is dark in every band, and forest (8) bright. Returns the classes, and the bands at 10 m."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    classes, fine = np.kron(rng.choice([3, 8], (8, 8)), np.ones((12, 12))).astype(np.uint8), []
    for band, metres in BANDS.items():
        coarse = classes[:: metres // 10, :: metres // 10]
        pixels = (100 * coarse.astype(int) + rng.integers(1, 60, coarse.shape)).astype(np.uint16)
        write(f"{band}.tif", pixels, metres, nodata=0)
        fine.append(np.kron(pixels, np.ones((metres // 10,) * 2)))
    write("classes.tif", classes)
    write_table("scene.csv", [FILES | {"mask": "classes.tif"}])
    return classes, torch.tensor(np.stack(fine), dtype=torch.float32)


def model():
    return bare(list(BANDS), pixel_mean=[500.0] * 3, pixel_std=[200.0] * 3)


def embedded(rows, **options):
    embed(model(), write_table("points.csv", [FILES | row for row in rows]), "e.parquet", accelerator="cpu", **options)
    return torch.tensor(read("e.parquet")[1])


def points(classes, step=12):
    """A point in the middle of each square, in map coordinates."""
    places = [(x, y) for y in range(6, SIDE, step) for x in range(6, SIDE, step)]
    return [FILES | {"x": EAST + 10 * x + 5, "y": NORTH - 10 * y - 5, "label": classes[y, x]} for x, y in places]


@pytest.mark.parametrize("by_windows", [False, True])
def test_bands_of_three_resolutions_meet_on_the_finest_grid(scene, monkeypatch, by_windows):
    if by_windows:
        monkeypatch.setattr(rasters, "_MOST_VALUES_READ_ONCE", 0)
    crop, (east, north) = scene[1][None, :, 42:58, 23:39], (EAST + 315, NORTH - 505)
    (lon,), (lat,) = rasterio.warp.transform(CRS, "EPSG:4326", [east], [north])
    for row, options in [
        ({"x": 31, "y": 50}, {}),
        ({"x": east, "y": north}, {}),
        ({"lon": lon, "lat": lat}, {"x_column": "lon", "y_column": "lat"}),
        ({"x": lon, "y": lat}, {"coordinates": "4326"}),
        ({"x": lon, "y": lat}, {}),
    ]:
        torch.testing.assert_close(embedded([row], **options), model()(crop), atol=2e-5, rtol=0)
    coarse = embedded([{"x": 31, "y": 50}], channels=["B01"])  # at 10 m still
    torch.testing.assert_close(coarse, model()(crop[:, 2:], channels=["B01"]), atol=2e-5, rtol=0)


def test_a_band_is_placed_by_its_georeference_and_not_by_its_size(scene):
    expected = embedded([{"x": 50, "y": 50}])
    with rasterio.open("B05.tif") as file:
        pixels = file.read(1)
    write("B05.tif", np.roll(pixels, -3, 1), 20, east=EAST + 60, nodata=0)
    torch.testing.assert_close(embedded([{"x": 50, "y": 50}]), expected)
    write("B05.tif", pixels, 20, east=EAST + 50_000)
    with pytest.raises(InputError, match=r"B05\.tif.*does not overlap"):
        embedded([{"x": 50, "y": 50}])


def test_a_point_off_the_scene_is_named(scene):
    with pytest.raises(InputError, match=r"row 2.*lies outside"):
        embedded([{"x": EAST + 300, "y": NORTH - 300}, {"x": NORTH - 300, "y": EAST + 300}])


def test_a_channelvit_segments_with_any_bands_and_is_validated_by_region(scene, monkeypatch):
    trained = train("scene.csv", "run", **SMALL | {"epochs": 12, "repeats": 4, "batch_size": 16})
    regions, covered = json.loads(Path("run/run.json").read_text())["regions"], np.zeros((SIDE, SIDE), int)
    for top, left, height, width, _ in regions:
        covered[top : top + height, left : left + width] += 1
    held = sum(height * width for *_, height, width, split in regions if split == "val")
    assert (covered == 1).all() and 0.1 < held / SIDE**2 < 0.3
    scores = evaluate("run", "scene.csv", subsets=True)
    assert scores["split"] == "val" and np.sum(scores["confusion"]) == held
    assert min(own["mean"] for own in scores["subsets"]["by_count"]) > 0.85
    x = trained.normalize(scene[1][None, :, :24, :36])
    assert trained.feature_map(x[:, 1:], channels=["B05", "B01"]).shape == (1, 16, 6, 9)
    torch.testing.assert_close(chvit.load("run")(x), trained(x))

    for band, metres in BANDS.items():
        with rasterio.open(f"{band}.tif", "r+") as file:
            file.write(
                np.zeros((60 // metres, 120 // metres), np.uint16), 1, window=((0, 60 // metres), (0, 120 // metres))
            )
    predict("run", "scene.csv", "map.tif")
    with rasterio.open("map.tif") as file, rasterio.open("B02.tif") as band:
        assert (file.crs, file.transform, file.shape) == (band.crs, band.transform, band.shape)
        found = file.read(1, masked=True)
        assert np.array_equal(found.mask, band.read_masks(1) == 0) and found.mask.sum() == 6 * 12
    assert (found == scene[0]).mean() > 0.9
    monkeypatch.setattr(rasters, "_MOST_VALUES_READ_ONCE", 0)
    monkeypatch.setattr(tiles, "_WIDEST_PANEL", 36)
    predict("run", "scene.csv", "map.tif", batch_size=5)
    with rasterio.open("map.tif") as file:
        assert np.array_equal(file.read(1), found.data)


def test_no_training_crop_touches_a_validation_crop(scene):
    config = TrainConfig.build({"img_size": 8, "patch_size": 4, "region": 32})
    manifest = Manifest(write_table("p.csv", points(scene[0], 3)), config)
    images = prepare(manifest, config, BackboneChoice(config, RunFolder("run"))).images
    training, held = (images.centres[images.rows_of(split)] for split in (TRAIN, VAL))
    assert len(training) > 2 * len(held) > 100
    assert np.abs(training[:, None] - held).max(2).min() >= 8


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_a_classifiers_map_has_its_answer_for_each_point(scene, task):
    manifest = write_table("points.csv", points(scene[0]))
    train(manifest, "run", task=task, **SMALL | {"epochs": 4})
    predict("run", manifest, "points.parquet")
    predict("run", "scene.csv", "map.tif", stride=12)
    texts, values = read("points.parquet")
    with rasterio.open("map.tif") as file:
        found = np.array(list(file.sample((float(row["x"]), float(row["y"])) for row in read_table(manifest))))
        assert file.shape == (SIDE, SIDE) and file.nodata is not None
    if task == "classify":
        assert found[:, 0].tolist() == texts["Metadata_Prediction"].astype(int).tolist() and len(set(found[:, 0])) == 2
    else:
        np.testing.assert_allclose(found, values, atol=1e-4)


def test_a_stopped_map_goes_on_from_its_strips(scene, monkeypatch):
    train("scene.csv", "run", **SMALL | {"epochs": 2})
    predict("run", "scene.csv", "plain.tif")
    real, made = maps.strips, []

    def strips(*arguments):
        for strip in real(*arguments):
            made.append(strip.top)
            if len(made) == 5:
                raise KeyboardInterrupt
            yield strip

    monkeypatch.setattr(maps, "strips", strips)
    with pytest.raises(KeyboardInterrupt):
        predict("run", "scene.csv", "map.tif")
    predict("run", "scene.csv", "map.tif", resume=True)
    assert len(made) == len(set(made)) + 1 and Path("map.tif").read_bytes() == Path("plain.tif").read_bytes()
    with pytest.raises(InputError, match="was not written by `chvit predict`"):
        predict("run", "scene.csv", "classes.tif")
    with pytest.raises(InputError, match=r"a file that corrected\.csv lists"):
        predict("run", write_table("corrected.csv", [FILES | {"mask": "map.tif"}]), "map.tif")
    Path("map.tif.ovr").touch()
    predict("run", "scene.csv", "map.tif")
    assert not Path("map.tif.ovr").exists()


def test_a_full_disk_keeps_the_earlier_map_and_the_strips(scene, monkeypatch):
    train("scene.csv", "run", **SMALL | {"epochs": 1})
    predict("run", "scene.csv", "map.tif")
    earlier = Path("map.tif").read_bytes()
    with files_up_to(len(earlier) - 1), pytest.raises(OSError, match="could not write the whole map"):
        predict("run", "scene.csv", "map.tif")
    assert Path("map.tif").read_bytes() == earlier
    monkeypatch.setattr("chvit.inference.runner.Runner.outputs", None)  # Every strip is there.
    predict("run", "scene.csv", "map.tif")
    assert Path("map.tif").read_bytes() == earlier


def test_the_strips_of_a_band_that_has_changed_are_made_again(scene, monkeypatch):
    train("scene.csv", "run", **SMALL | {"epochs": 2})
    predict("run", "scene.csv", "before.tif")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(maps.grids, "new_geotiff", None)
        predict("run", "scene.csv", "map.tif")
    for band, metres in BANDS.items():
        write(f"{band}.tif", np.tri(SIDE * 10 // metres, dtype=np.uint16) * 300, metres, nodata=0)
    predict("run", "scene.csv", "map.tif", resume=True)
    predict("run", "scene.csv", "plain.tif")
    assert Path("map.tif").read_bytes() == Path("plain.tif").read_bytes() != Path("before.tif").read_bytes()


@given(*[st.integers(1, most) for most in (40, 40, 9, 12, 30, 30)], st.sets(st.integers(0, 9)))
def test_every_pixel_gets_the_window_round_its_square(height, width, side, stride, batch_size, resumed_size, kept):
    """Also where some strips are `kept` from a command with another batch size."""
    image, found = np.arange(height * width, dtype=np.float32).reshape(height, width), np.full((height, width), -1.0)

    def middles(windows):
        return torch.tensor(
            [[w.planes[0][1][:][w.top + side // 2 - stride // 2, w.left + side // 2 - stride // 2]] for w in windows]
        )

    classified = partial(tiles.classified, middles, [(0, image, None)], side, 1, stride)
    strips = [strip for number, strip in enumerate(classified(batch_size)) if number in kept]
    strips += classified(resumed_size, {(strip.top, strip.left): len(strip.has_data) for strip in strips})
    assert sum(strip.has_data.size for strip in strips) == image.size
    for top, left, values, _ in strips:
        found[top : top + values.shape[1], left : left + values.shape[2]] = values[0]
    tops, lefts = (np.minimum(np.arange(n) // stride * stride, max(0, n - stride)) for n in (height, width))
    assert np.array_equal(found, image[tops][:, lefts])


def test_degrees_are_found_by_name_and_refused_where_they_could_be_pixels(scene):
    (lon,), (lat,) = rasterio.warp.transform(CRS, "EPSG:4326", [EAST + 315], [NORTH - 505])
    rows = [{"lon": lon, "lat": lat}] * 2
    torch.testing.assert_close(embedded(rows), embedded([{"x": 31, "y": 50}] * 2))
    write(
        "world.tif", np.ones((180, 360), np.uint16), crs="EPSG:4326", transform=rasterio.Affine(1, 0, -180, 0, -1, 90)
    )
    with pytest.raises(InputError, match="--coordinates pixels or --coordinates map"):
        list(Manifest(write_table("world.csv", [{"path": "world.tif", "x": 20.5, "y": 30.5}])))
    with pytest.raises(InputError, match="swap"):
        embedded(rows, x_column="lat", y_column="lon")


def test_of_equally_fine_bands_the_largest_gives_the_grid(scene):
    write("B05.tif", np.ones((SIDE, 2 * SIDE), np.uint16))
    assert Manifest("scene.csv", TrainConfig()).grid[2:] == (SIDE, 2 * SIDE)


def test_the_values_of_a_map():
    assert maps.class_values(["01", "02", "10"]).tolist() == [1, 2, 10]
    assert maps.class_values(["01", "1", "5"]).tolist() == maps.class_values(["3", "a", "b"]).tolist() == [0, 1, 2]


def test_a_segmenter_embeds_all_tiles(scene):
    trained = train("scene.csv", "run", **SMALL | {"epochs": 1})
    embed("run", "scene.csv", "e.parquet", fit="tiles")
    squares = scene[1].unfold(1, 12, 12).unfold(2, 12, 12).flatten(1, 2).transpose(0, 1)
    np.testing.assert_allclose(
        read("e.parquet")[1][0], trained.features(trained.normalize(squares)).mean(0).detach(), atol=1e-5
    )


def test_a_probe_holds_out_the_regions_that_training_does(scene):
    manifest = write_table("points.csv", points(scene[0], 6))
    train(manifest, "run", **SMALL | {"epochs": 1, "img_size": 8})
    assert list(probe("run", manifest, "probe", epochs=1)) == ["val"]
    assert read_table("probe/splits.csv") == read_table("run/splits.csv")
    assert "unused" in Path("run/splits.csv").read_text()
