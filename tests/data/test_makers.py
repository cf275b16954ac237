"""An image file means what the tool that wrote it meant."""

import json
import struct

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from chvit.data.images.axes import ReadOptions
from chvit.data.images.opened import RGB, Source
from chvit.data.images.reading import read_image
from chvit.errors import InputError
from tests.data.test_declared import equal, floats, read, write_raster

PLANES = np.random.default_rng(0).integers(1, 250, (4, 8, 8)).astype(np.uint8)
PLANE = PLANES[0]


@pytest.mark.parametrize(
    ("calibration", "meaning"),
    [
        ({"cf": 0, "c0": -32768.0, "c1": 1.0}, lambda x: x - 32768),
        ({"cf": 0, "c0": 5.0, "c1": -0.5}, lambda x: 5 - x / 2),
        ({"cf": 1, "c0": 1.0, "c1": 2.0, "c2": 0.25}, lambda x: 1 + 2 * x + x * x / 4),
        ({"cf": 20}, lambda x: x),
    ],
)
def test_imagej_s_calibration(tmp_path, calibration, meaning):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANE.astype(np.uint16), imagej=True, metadata=calibration)
    equal(floats(path)[0], meaning(PLANE.astype(float)))
    equal(floats(path, literal=True)[0], PLANE)


def test_what_is_valid_and_cannot_be_read_is_called_unsupported(tmp_path):
    tifffile.imwrite(tmp_path / "rodbard.tif", PLANE, imagej=True, metadata={"cf": 7, "c0": 1.0})
    tifffile.imwrite(tmp_path / "jbig.tif", PLANE)
    with tifffile.TiffFile(tmp_path / "jbig.tif", mode="r+") as file:
        file.pages[0].tags["Compression"].overwrite(34661)
    (tmp_path / "a.czi").write_bytes(b"ZISRAWFILE" + bytes(100))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="unsupported") as error:
            read(path)
        assert "damaged" not in str(error.value)


def test_min_is_white_is_a_negative_unless_it_is_only_a_display(tmp_path):
    tifffile.imwrite(tmp_path / "white.tif", PLANE, photometric="miniswhite", metadata=None)
    equal(read(tmp_path / "white.tif")[1][0], Image.open(tmp_path / "white.tif"))
    equal(read_image(Source(str(tmp_path / "white.tif"), is_mask=True), ReadOptions())[1][0], PLANE)
    tifffile.imwrite(
        tmp_path / "imagej.tif", PLANE, photometric="miniswhite", description="ImageJ=1.54f\n", metadata=None
    )
    equal(read(tmp_path / "imagej.tif")[1][0], PLANE)
    tifffile.imwrite(tmp_path / "bool.tif", PLANE > 100)
    equal(read(tmp_path / "bool.tif")[1][0], PLANE > 100)


@pytest.mark.parametrize("colours", [2, 64])
def test_a_palette_gives_its_picture(tmp_path, colours):
    picture = Image.fromarray(PLANES[:3].transpose(1, 2, 0)).quantize(colours)
    picture.save(tmp_path / "a.tif")
    info, pixels = read(tmp_path / "a.tif")
    assert info.names == RGB
    equal(pixels, np.asarray(picture.convert("RGB")).transpose(2, 0, 1))
    equal(read(tmp_path / "a.tif", literal=True)[1][0], picture)


def test_a_stain_s_lookup_table_leaves_its_numbers(tmp_path):
    ramp = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
    ramp[:, -1] = 65535, 0, 0  # marks saturation
    tifffile.imwrite(tmp_path / "ramp.tif", PLANE, photometric="palette", colormap=ramp)
    fire = np.random.default_rng(0).integers(0, 65536, (3, 256), np.uint16)
    tifffile.imwrite(tmp_path / "fire.tif", PLANE, imagej=True, colormap=fire)
    for path in tmp_path.iterdir():
        equal(read(path)[1], PLANE[None])


@pytest.mark.parametrize("suffix", ["tif", "png", "jpg"])
def test_a_stain_that_was_exported_in_colour_keeps_its_brightness(tmp_path, suffix):
    smooth = np.add.outer(np.arange(0, 128, 4), np.arange(0, 128, 4)).astype(np.uint8)
    Image.fromarray(np.dstack([0 * smooth, smooth // 2, smooth])).save(path := tmp_path / f"a.{suffix}")
    equal(floats(path, one_plane=True)[0], np.asarray(Image.open(path)).max(2) if suffix == "jpg" else smooth)


def test_several_stains_in_one_picture_are_mixed_only_where_the_table_says_so(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES[:3].transpose(1, 2, 0), photometric="rgb")
    with pytest.raises(InputError, match="Channel_"):
        read(path, one_plane=True)
    equal(read(path, one_plane=True, frame=2)[1][0], PLANES[2])
    luminance = np.tensordot([0.2125, 0.7154, 0.0721], PLANES[:3], 1)
    np.testing.assert_allclose(read(path, one_plane=True, frame=0, grey=True)[1][0], luminance, rtol=1e-6)


def test_a_dark_fourth_band_hides_nothing_unless_the_others_are_blank(tmp_path):
    dark = PLANES * np.array([1, 1, 1, 0], np.uint8)[:, None, None]
    for name, pixels in ("dark", dark), ("blank", 0 * dark):
        tifffile.imwrite(tmp_path / f"{name}.tif", pixels, photometric="rgb", planarconfig="separate")
    equal(floats(tmp_path / "dark.tif"), dark)
    equal(floats(tmp_path / "blank.tif"), np.full((3, 8, 8), np.nan))


@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_a_name_that_comes_again_is_numbered(tmp_path, kind):
    names = ["DAPI", "CD3", "DAPI", "CD8"]
    metadata = {"axes": "CYX"} | ({"Channel": {"Name": names}} if kind == "ome" else {"Labels": names})
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, photometric="minisblack", metadata=metadata, **{kind: True})
    assert read(path)[0].names == ("DAPI", "CD3", "DAPI_2", "CD8")
    assert read(path, literal=True)[0].names is None


def test_qptiff_names_its_markers(tmp_path):
    root = "PerkinElmer-QPI-ImageDescription"
    with tifffile.TiffWriter(path := tmp_path / "a.qptiff") as file:
        for plane, fields in zip(
            PLANES, ["<Name>DAPI</Name><Biomarker/>", "<Name>Cy5</Name><Biomarker>CD8</Biomarker>"], strict=False
        ):
            description = f'<?xml version="1.0" encoding="utf-16"?>\r\n<{root}>{fields}</{root}>'
            file.write(plane, software="PerkinElmer-QPI", description=description, metadata=None)
    info, pixels = read(path)
    assert info.names == ("DAPI", "CD8")
    equal(pixels, PLANES[:2])


def write_ndtiff(folder, planes):
    """`planes` maps the axes of each, as JSON, to its uint8 pixels."""
    summary, index = b'{"Prefix":"a"}', b""
    data = bytearray(b"II*\0" + struct.pack("<6I", 28 + len(summary), 483729, 3, 3, 2355492, len(summary)) + summary)
    for number, (axes, plane) in enumerate(planes.items(), 1):
        start = len(data) + 2 + 9 * 12 + 4
        tags = [(256, 4, 1, 8), (257, 4, 1, 8), (258, 3, 1, 8), (259, 3, 1, 1), (262, 3, 1, 1), (273, 4, 1, start)]
        tags += [(278, 4, 1, 8), (279, 4, 1, 64), (51123, 2, len(summary), start + 64)]
        data += struct.pack("<H", 9) + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        data += struct.pack("<I", (start + 64 + len(summary)) * (number < len(planes))) + plane.tobytes() + summary
        index += b"".join(struct.pack("<I", len(text)) + text for text in (axes.encode(), b"a_NDTiffStack.tif"))
        index += struct.pack("<IiiiiIii", start, 8, 8, 0, 0, start + 64, len(summary), 0)
    (folder / "NDTiff.index").write_bytes(index)
    (folder / "a_NDTiffStack.tif").write_bytes(data)
    return folder / "a_NDTiffStack.tif"


def test_ndtiff_names_its_channels_in_its_index(tmp_path):
    axes = [json.dumps({"time": time, "channel": name}) for time in (0, 1) for name in ("GFP", "DAPI")]
    info, pixels = read(write_ndtiff(tmp_path, dict(zip(axes, PLANES, strict=True))), frame=1)
    assert info.names == ("GFP", "DAPI")
    equal(pixels, PLANES[2:])


def test_a_series_is_a_stage_position_and_a_frame_a_time_point(tmp_path):
    axes = [json.dumps({"time": time, "position": place}) for time in (0, 1) for place in (0, 1)]
    path = write_ndtiff(tmp_path, dict(zip(axes, PLANES, strict=True)))
    equal([read(path, place, frame=time)[1][0] for time in (0, 1) for place in (0, 1)], PLANES)
    with pytest.raises(InputError, match="column `series`"):
        read(path, frame=1)
    with pytest.raises(InputError, match="no series 2"):
        read(path, 2, frame=1)


@pytest.mark.parametrize("holder", ["set.companion.ome", "0.ome.tif"])
def test_a_binary_only_file_follows_its_pointer(tmp_path, holder):
    head = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{}">'
    planes = '<TiffData FirstC="{0}" IFD="0" PlaneCount="1"><UUID FileName="{0}.ome.tif">urn:uuid:{0}</UUID></TiffData>'
    whole = (
        f'{head.format(0 if holder == "0.ome.tif" else 9)}<Image ID="Image:0"><Pixels ID="Pixels:0" Type="uint8" '
        'DimensionOrder="XYCZT" SizeX="8" SizeY="8" SizeZ="1" SizeC="2" SizeT="1" PhysicalSizeX="0.65">'
        f'<Channel Name="DNA"/><Channel Name="ER"/>{planes.format(0)}{planes.format(1)}</Pixels></Image></OME>'
    )
    (tmp_path / "set.companion.ome").write_text(whole)
    for own in range(2):
        pointer = f'{head.format(own)}<BinaryOnly MetadataFile="{holder}" UUID="urn:uuid:9"/></OME>'
        description = whole if holder == f"{own}.ome.tif" else pointer
        tifffile.imwrite(tmp_path / f"{own}.ome.tif", PLANES[own], description=description, metadata=None)
    info, pixels = read(tmp_path / "1.ome.tif")
    assert (info.names, info.pixel_size) == (("DNA", "ER"), pytest.approx(0.65e-6))
    assert str(tmp_path / holder) in info.touched
    equal(pixels, PLANES[:2])
    equal(read(tmp_path / "1.ome.tif", one_plane=True)[1], PLANES[1:2])
    (tmp_path / holder).unlink()
    with pytest.raises(InputError, match=f"{holder}, which is missing"):
        read(tmp_path / "1.ome.tif")


@pytest.mark.parametrize(("level", "tag", "below"), [("2A", "BOA", "IMG_DATA/R20m"), ("1C", "RADIO", "IMG_DATA")])
def test_sentinel_2_s_offset_and_no_data(tmp_path, level, tag, below):
    stored = (PLANES[:1] + np.uint16(1000)) * (PLANE > 50)
    (folder := tmp_path / "GRANULE/tile" / below).mkdir(parents=True)
    path = write_raster(folder / "T33TWL_20220601T100031_B8A.jp2", stored, "JP2OpenJPEG", quality=100, reversible=True)
    listed = "".join(f'<{tag}_ADD_OFFSET band_id="{i}">{-1000 * (i == 8)}</{tag}_ADD_OFFSET>' for i in range(13))
    (tmp_path / f"MTD_MSIL{level}.xml").write_text(f'<n1:Product xmlns:n1="psd"><List>{listed}</List></n1:Product>')
    equal(floats(path)[0], np.where(PLANE > 50, PLANE, np.nan))
    equal(floats(path, literal=True), stored)


@pytest.mark.parametrize("axes", [None, list("tczyx"), [{"name": name, "unit": "nanometer"} for name in "tczyx"]])
def test_each_version_of_ome_zarr_s_axes(tmp_path, axes):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=2)
    group.create_array("0", data=PLANES[None, :, None])
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 1, 325, 325]}]}
    group.attrs["multiscales"] = [{"datasets": [level]} | ({"axes": axes} if axes else {})]
    info, pixels = read(tmp_path / "a.zarr")
    equal([pixels[channel][:, :] for channel in range(4)], PLANES)
    assert info.pixel_size == (pytest.approx(325e-9) if axes and "unit" in axes[0] else None)


def test_imagej_s_pixel_size(tmp_path):
    for unit, size in ("\\u00B5m", pytest.approx(0.25e-6)), ("inch", None):
        tifffile.imwrite(tmp_path / "a.tif", PLANE, imagej=True, resolution=(4, 4), metadata={"unit": unit})
        assert read(tmp_path / "a.tif")[0].pixel_size == size
