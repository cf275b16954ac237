"""A table means what the tool that wrote it meant."""

import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from PIL import Image

from chvit.data.config import ReadConfig
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.trained.inputs import Framing
from tests.data.plates import write_table
from tests.data.test_declared import TZCYX, equal, write_group, write_raster, write_zarr
from tests.data.test_loader import image_set, raw

LABELS = np.zeros((8, 8), np.uint16)
LABELS[1:3, 0:3], LABELS[5:8, 4:7] = 1, 2
CENTRES = [(1, 1.5), (5, 6)]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tifffile.imwrite("dna.tif", TZCYX[0, 0, 0])
    tifffile.imwrite("cells.tif", LABELS)
    tifffile.imwrite("all.ome.tif", TZCYX, metadata={"axes": "TZCYX", "Channel": {"Name": ["DNA", "ER"]}})


def centres(*rows, **options):
    manifest = Manifest(write_table("m.csv", rows), ReadConfig(**options))
    manifest.check_crop(None)
    return [row.centre for row in manifest]


def pixels(folder, row, **options):
    images = image_set(write_table(folder / "m.csv", [row]), **options)
    return images.channels, raw(images, [0], Framing(8))[0]


@pytest.mark.parametrize("channel", ["C", "Channel"])
def test_cellprofiler_5_picks_a_plane_by_its_axes(tmp_path, channel):
    picks = {"Series": "0", "SeriesName": "a", "Frame": "nan", channel: 1, "Z": 2, "T": 1}
    row = {"FileName_ER": "all.ome.tif"} | {f"{kind}_ER": cell for kind, cell in picks.items()}
    equal(pixels(tmp_path, row)[1], TZCYX[1, 2, 1:])


@pytest.mark.parametrize("frame", ["1.00E+00", "1,0", "\uff11"])
def test_a_frame_is_a_number_however_a_spreadsheet_spells_it(tmp_path, frame):
    equal(pixels(tmp_path, {"path": "all.ome.tif", "frame": frame}, stack="max")[1], TZCYX[1].max(0))


def test_flat_fields_and_objects_are_found_in_a_header_of_words():
    row = {"File Name Dna": "dna.tif", "File Name Illum Dna": "dna.tif", "Objects File Name Nuclei": "cells.tif"}
    assert centres(row) == CENTRES
    assert Manifest("m.csv").channels == Manifest("m.csv").files.flat_fields == ["Dna"]
    (cell,) = Manifest(write_table("m.csv", [row | {"Object Number": 2, "x": 5, "y": 6}]))
    assert cell.cell.number == 2


def test_a_header_alone_lists_no_images(tmp_path):
    (tmp_path / "m.csv").write_text("FileName_DNA,ObjectsFileName_Nuclei\n")
    with pytest.raises(InputError, match="lists no images"):
        list(Manifest("m.csv"))


def test_a_score_is_no_slice(tmp_path):
    equal(pixels(tmp_path, {"FileName_DNA": "dna.tif", "Z_DNA": -1.7})[1], TZCYX[0, 0, :1])


def test_an_image_that_was_loaded_with_all_its_planes(tmp_path):
    row = {"FileName_Stack": "all.ome.tif", "Frame_Stack": 1, "Channel_Stack": -2}
    names, found = pixels(tmp_path, row, stack="max")
    assert names == ["DNA", "ER"]
    equal(found, TZCYX[1].max(0))
    with pytest.raises(InputError, match="--path-column FileName_Stack"):
        pixels(tmp_path, row := row | {"FileName_Probabilities": "dna.tif"}, stack="max")
    equal(pixels(tmp_path, row, stack="max", path_column="FileName_Stack")[1], found)


@pytest.mark.parametrize(
    ("others", "stains"),
    [
        ({"FileName_Mask": "cells.tif"}, ["DNA"]),
        ({"FileName_CellMask": "cells.tif"}, ["DNA", "CellMask"]),
        ({"FileName_Saved": "cells.tif", "Width_DNA": 8, "MD5Digest_DNA": "0"}, ["DNA"]),
    ],
)
def test_masks_and_saved_pictures_are_no_stains(tmp_path, others, stains):
    assert pixels(tmp_path, {"FileName_DNA": "dna.tif"} | others)[0] == stains
    assert len(pixels(tmp_path, {"FileName_DNA": "dna.tif"} | others, literal=True)[0]) == 2


def test_the_columns_of_label_images(tmp_path):
    field = {"FileName_DNA": "dna.tif"}
    assert centres(field | {"ObjectsFileName_Spots": "cells.tif", "ObjectsPathName_Spots": tmp_path}) == CENTRES
    assert centres(field | {"FileName_Mask": "cells.tif"}, objects_column="FileName_Mask") == CENTRES
    assert centres(field | {"ObjectsFileName_Spots": "no.tif", "ObjectsFileName_Nuclei": "cells.tif"}) == CENTRES
    with pytest.raises(InputError, match="--objects-column"):
        centres(field | {"ObjectsFileName_Spots": "no.tif", "ObjectsFileName_Worms": "cells.tif"})
    assert centres(field | {"objects": "1.5"}) == [None]


def test_a_mean_over_a_field_s_cells_is_no_centre():
    means = {f"Image_Mean_Nuclei_Location_Center_{axis}": 3 for axis in "XY"}
    assert centres({"Image_FileName_DNA": "dna.tif", "Image_ObjectsFileName_Nuclei": "cells.tif"} | means) == CENTRES


def test_other_forms_of_label_images():
    zarr.save_array("plain.zarr", LABELS)
    assert centres({"path": "dna.tif", "objects": "plain.zarr"}) == CENTRES
    Image.fromarray(np.uint8(255) * (LABELS > 0)).save("lossy.jpg")
    tifffile.imwrite("classes.tif", np.uint8(2) - (LABELS > 0))
    for name, cause in ("lossy.jpg", "JPEG"), ("classes.tif", "background of 0"):
        with pytest.raises(InputError, match=cause):
            centres({"path": "dna.tif", "objects": name})


def test_labels_inside_a_zarr_store_under_another_root(tmp_path):
    write_group(tmp_path / "images/plate.zarr", "0.5")
    write_zarr(tmp_path / "images/plate.zarr/A/1/0", TZCYX[0, 0], "cyx")
    write_zarr(tmp_path / "images/plate.zarr/A/1/0/labels/nuclei", LABELS, "yx", names=())
    row = {"path": "D:\\plate.zarr\\A\\1\\0", "objects": "D:\\plate.zarr\\A\\1\\0\\labels\\nuclei"}
    assert centres(row, image_root="images") == CENTRES


@pytest.mark.parametrize("value", [True, 1, 255])
def test_each_piece_of_a_binary_image_is_a_cell(tmp_path, value):
    tifffile.imwrite("binary.tif", (LABELS > 0) * np.array(value, bool if value is True else np.uint8))
    assert centres({"path": "dna.tif", "objects": "binary.tif"}) == CENTRES
    binary, numbered = (
        raw(image_set(write_table(tmp_path / "m.csv", [row]), blank_outside=True), [0, 1], Framing(16))
        for row in ({"path": "dna.tif", "objects": name} for name in ("binary.tif", "cells.tif"))
    )
    equal(binary, numbered)


def test_a_binary_zarr_image_is_numbered_too(tmp_path):
    write_zarr(tmp_path / "binary.zarr", np.uint8(255) * (LABELS > 0), "yx", names=())
    assert centres({"path": "dna.tif", "objects": "binary.zarr"}) == CENTRES


def test_a_stack_or_a_film_of_labels_is_reduced_as_its_image_is():
    apart, above = np.stack([LABELS == 1, 0 * LABELS, 2 * (LABELS == 2)]), np.stack([LABELS, LABELS, LABELS + 3])
    for name, labels, axes in ("apart", apart, "ZYX"), ("above", above, "ZYX"), ("film", apart[::2], "TYX"):
        tifffile.imwrite(f"{name}.tif", labels.astype(np.uint16), imagej=True, metadata={"axes": axes})
    assert centres({"path": "dna.tif", "objects": "apart.tif"}, stack="max") == CENTRES
    with pytest.raises(InputError, match="--stack middle"):
        centres({"path": "dna.tif", "objects": "above.tif"}, stack="max")
    assert centres({"path": "dna.tif", "objects": "above.tif"}, stack="middle") == CENTRES
    assert centres({"path": "all.ome.tif", "frame": 1, "objects": "film.tif"}) == CENTRES[1:]


def test_objects_are_placed_by_their_georeference():
    write_raster("scene.tif", TZCYX[0, 0])
    with rasterio.open(write_raster("moved.tif", np.roll(LABELS, 1, 1)[None], nodata=0), "r+") as file:
        file.transform = rasterio.Affine(10, 0, file.transform.c - 10, 0, -10, file.transform.f)
    assert centres({"path": "scene.tif", "objects": "moved.tif"}) == CENTRES


@pytest.mark.parametrize(
    "names",
    [
        ("centroid-1", "centroid-0"),
        ("centroid-2", "centroid-1", "centroid-0"),
        ("X_centroid", "Y_centroid"),
        ("Centroid X px", "Centroid Y px"),
        (
            "Nuclei_AreaShape_Center_X",
            "Nuclei_AreaShape_Center_Y",
            "Cells_AreaShape_Center_X",
            "Cells_AreaShape_Center_Y",
        ),
    ],
)
def test_other_tools_centres_count_where_rows_share_an_image(names):
    rows = [dict(zip(names, (*centre, 0, 0), strict=False)) | {"path": "dna.tif"} for centre in CENTRES]
    assert centres(*rows) == CENTRES
    assert centres(rows[0], rows[1] | {"path": "cells.tif"}) == [None, None]


@pytest.mark.parametrize(
    ("rows", "remedy", "options"),
    [
        (
            [{"path": "dna.tif", "Centroid X µm": 1, "Centroid Y µm": 2}] * 2,
            "micrometres.*--literal",
            {"literal": True},
        ),
        ([{"FileName_DNA": "dna.tif", "FileName_ER": "dna.tif"}], "both DNA and ER.*--literal", {"literal": True}),
        ([{"FileName_DNA": "dna.tif", "FileName_IllumDNA": ""}], "no flat field.*--literal", {"literal": True}),
        ([{"FileName_DNA": "dna.tif", "FileName_IllumDAPI": "cells.tif"}], "no stain.*--literal", {"literal": True}),
        (
            [{"path": name, "objects": "cells.tif", "x": 1, "y": 1} for name in ("dna.tif", "cells.tif")],
            "--x-column x --y-column y",
            {"x_column": "x", "y_column": "y"},
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_a_flag_that_settles_it(rows, remedy, options):
    with pytest.raises(InputError, match=remedy):
        centres(*rows)
    assert len(centres(*rows, **options)) == len(rows)
