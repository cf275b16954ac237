import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from chvit.data.images.reading import ReadOptions, Source, read_image
from chvit.errors import InputError
from tests.data.plates import REAL, needs_real_files

PIXELS = np.random.default_rng(0).integers(0, 65536, (5, 20, 24)).astype(np.uint16)


def read(path, index=None, **options):
    return read_image(Source(str(path), index), ReadOptions(**options))


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "u4", "f4", "f8"])
@pytest.mark.parametrize(("compression", "planar"), [(None, "separate"), ("lzw", "contig"), ("zlib", "separate")])
def test_tiff_layouts_keep_every_value(tmp_path, dtype, compression, planar):
    pixels = PIXELS.astype(dtype)
    stored = pixels if planar == "separate" else pixels.transpose(1, 2, 0)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=planar, compression=compression)
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[1], pixels)


def test_packed_12_bit_tiff(tmp_path):
    pixels = PIXELS[0] >> 4
    bits = np.unpackbits(pixels.astype(">u2").view(np.uint8).reshape(-1, 2), axis=1)[:, 4:]
    data = np.packbits(bits).tobytes()
    tags = {256: 24, 257: 20, 258: 12, 259: 1, 262: 1, 273: 8, 278: 20, 279: len(data)}
    directory = struct.pack("<H", len(tags)) + b"".join(struct.pack("<HHII", t, 4, 1, v) for t, v in tags.items())
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory + bytes(4))
    np.testing.assert_array_equal(read(tmp_path / "a.tif")[1][0], pixels)


def test_channel_names_come_from_the_file(tmp_path):
    names = ["DNA", "ER", "RNA", "AGP", "Mito"]
    tifffile.imwrite(tmp_path / "a.ome.tif", PIXELS, metadata={"axes": "CYX", "Channel": {"Name": names}})
    tifffile.imwrite(tmp_path / "b.tif", PIXELS, imagej=True, metadata={"axes": "CYX", "Labels": names})
    items = "".join(f'<Item name="DESCRIPTION" sample="{i}" role="description">{n}</Item>' for i, n in enumerate(names))
    gdal = [(42112, "s", 0, f"<GDALMetadata>{items}</GDALMetadata>"), (42113, "s", 0, "0")]
    tifffile.imwrite(tmp_path / "c.tif", PIXELS, photometric="minisblack", planarconfig="separate", extratags=gdal)
    for name in ("a.ome.tif", "b.tif", "c.tif"):
        info, pixels = read(tmp_path / name)
        assert info.names == tuple(names)
        np.testing.assert_array_equal(pixels, PIXELS)
    assert info.nodata == 0


@pytest.mark.parametrize("planes", [1, 2, 3, 4])
def test_16_bit_png_is_not_cut_to_8(tmp_path, planes):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(PIXELS[:planes].transpose(1, 2, 0).squeeze().copy()))
    np.testing.assert_array_equal(read(tmp_path / "a.png")[1], PIXELS[:planes])


def test_palettes_are_colours_in_a_picture_and_classes_in_a_mask(tmp_path):
    picture = Image.fromarray(np.array([[0, 1]], np.uint8))
    picture.putpalette([10, 20, 30, 40, 50, 60])
    picture.save(tmp_path / "a.png")
    assert read(tmp_path / "a.png")[1].tolist() == [[[10, 40]], [[20, 50]], [[30, 60]]]
    assert read_image(Source(str(tmp_path / "a.png"), is_mask=True), ReadOptions())[1].tolist() == [[[0, 1]]]
    picture.putpalette([9, 9, 9, 70, 70, 70])
    picture.save(tmp_path / "a.png")
    assert read(tmp_path / "a.png")[1].tolist() == [[[9, 70]]]
    assert read(tmp_path / "a.png", rgb=True)[1].tolist() == [[[9, 70]]] * 3


@pytest.mark.parametrize(("axes", "what"), [("ZYX", "z-stack of 5 slices"), ("TYX", "time series of 5 frames")])
@pytest.mark.parametrize("kind", ["imagej", "ome"])
def test_a_stack_is_never_channels_in_silence(tmp_path, axes, what, kind):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS, metadata={"axes": axes}, **{kind: True})
    for options in ({}, {"planes": 5}, {"channel_axis": "first"}):
        with pytest.raises(InputError, match=f"a.tif: it is a {what}; pass --stack"):
            read(tmp_path / "a.tif", **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif", stack="max")[1], PIXELS.max(0)[None])
    np.testing.assert_array_equal(read(tmp_path / "a.tif", channel_axis=axes[0].lower())[1], PIXELS)


def test_a_hyperstack_keeps_its_channels(tmp_path):
    stack = np.stack([PIXELS, PIXELS // 2, PIXELS // 3])
    tifffile.imwrite(tmp_path / "a.tif", stack, imagej=True, metadata={"axes": "ZCYX"})
    np.testing.assert_array_equal(read(tmp_path / "a.tif", stack="middle")[1], PIXELS // 2)


@pytest.mark.parametrize("how", ["array", "pages", "series"])
def test_pages_of_no_stated_kind_are_ambiguous(tmp_path, how):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for part in [PIXELS] if how == "array" else PIXELS:
            file.write(part, metadata=None if how == "pages" else {})
    with pytest.raises(InputError, match="--channel-axis first"):
        read(tmp_path / "a.tif")
    for options in ({"channel_axis": "first"}, {"planes": 5}):
        np.testing.assert_array_equal(read(tmp_path / "a.tif", **options)[1], PIXELS)


def test_a_cube_whose_shortest_end_may_be_a_side_is_not_guessed(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((83, 86, 224), np.uint8))
    with pytest.raises(InputError, match="--channel-axis first or last"):
        read(tmp_path / "a.npy")
    assert read(tmp_path / "a.npy", literal=True)[0].shape == (83, 86, 224)
    np.save(tmp_path / "a.npy", np.zeros((200, 180, 20), np.uint8))
    assert read(tmp_path / "a.npy")[0].shape == (20, 200, 180)


def test_npy_axes(tmp_path):
    for axis, stored in (("first", PIXELS), ("last", PIXELS.transpose(1, 2, 0))):
        np.save(tmp_path / "a.npy", stored)
        info, pixels = read(tmp_path / "a.npy")
        assert info.guessed_axis == axis
        np.testing.assert_array_equal(pixels, PIXELS)
    np.save(tmp_path / "a.npy", PIXELS[:, :5, :5])
    with pytest.raises(InputError, match=r"5 x 5 x 5.*--channel-axis first or last"):
        read(tmp_path / "a.npy")
    np.testing.assert_array_equal(
        read(tmp_path / "a.npy", channel_axis="last")[1], PIXELS[:, :5, :5].transpose(2, 0, 1)
    )
    np.save(tmp_path / "a.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="pickled"):
        read(tmp_path / "a.npy")


def test_so2sat(tmp_path):
    bands = np.random.default_rng(0).normal(size=(3, 32, 32, 18))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["sen1"], file["sen2"] = bands[..., :8], bands[..., 8:]
    info, pixels = read(tmp_path / "a.h5", 2)
    np.testing.assert_array_equal(pixels, bands[2].transpose(2, 0, 1).astype(np.float32))
    assert info.names[8] == "B2"
    with pytest.raises(InputError, match="`index` is 3, and the file holds 3"):
        read(tmp_path / "a.h5", 3)


def test_threads_share_hdf5_files_and_notice_one_that_is_replaced(tmp_path):
    def write(name, first):
        with h5py.File(tmp_path / "new.h5", "w") as file:
            file["images"] = np.arange(first, first + 50)[:, None, None] * np.ones((8, 9), int)
        (tmp_path / "new.h5").replace(tmp_path / name)

    def values(rows):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda row: read(tmp_path / f"{row[0]}.h5", row[1])[1].mean(), rows))

    for file in range(12):
        write(f"{file}.h5", 100 * file)
    rows = [(file, index) for index in range(50) for file in range(12)]
    assert values(rows) == [100 * file + index for file, index in rows]
    write("11.h5", 5000)
    assert values([(11, 3)]) == [5003]


WRITERS = {
    "a.tif": lambda path: tifffile.imwrite(path, PIXELS[0]),
    "lzw.tif": lambda path: tifffile.imwrite(path, PIXELS[0], compression="lzw", rowsperstrip=4),
    "imagej.tif": lambda path: tifffile.imwrite(path, PIXELS, imagej=True, metadata={"axes": "CYX"}),
    "a.ome.tif": lambda path: tifffile.imwrite(path, PIXELS, metadata={"axes": "CYX"}, compression="zlib"),
    "a.png": lambda path: Image.fromarray(PIXELS[0]).save(path),
    "a.jpg": lambda path: Image.fromarray(PIXELS.reshape(100, 24).astype(np.uint8)).save(path),
    "a.npy": lambda path: np.save(path, PIXELS),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("kept", [0, 0.01, 0.3, 0.6, 0.8])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    WRITERS[name](path := tmp_path / name)
    read(path)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: (it is truncated or damaged|the file is empty)"):
        read(path)


def test_nan_needs_asking_for(tmp_path):
    pixels = np.ones((4, 6), np.float32)
    pixels[2, 5] = np.nan
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match=r"1 NaN pixel.*x=5, y=2; pass --nodata nan"):
        read(tmp_path / "a.tif")
    assert np.isnan(read(tmp_path / "a.tif", nodata=float("nan"))[1]).sum() == 1
    pixels[0, 0] = np.inf
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    with pytest.raises(InputError, match="1 infinite pixel"):
        read(tmp_path / "a.tif", nodata=float("nan"))


def test_limits_are_read_from_the_header(tmp_path):
    """None of these files holds its pixels: a reader that decoded first would call them truncated."""
    for shape, message in (
        ((40000, 40000), "40,000 x 40,000 pixels, past the limit"),
        ((2000, 8, 8), "2,000 channels"),
    ):
        with open(tmp_path / "a.npy", "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": shape})
        with pytest.raises(InputError, match=message):
            read(tmp_path / "a.npy", channel_axis="first")
    Image.new("L", (1, 1)).save(tmp_path / "a.png")
    png, header = (tmp_path / "a.png").read_bytes(), b"IHDR" + struct.pack(">IIBBBBB", 40000, 40000, 8, 0, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((2, 8, 8), np.uint8), metadata=None)  # One page is read by windows.
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as file:
        for page in file.pages:
            for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                page.tags[tag].overwrite(40000)
    for name in ("a.png", "a.tif"):
        with pytest.raises(InputError, match="40,000 x 40,000 pixels, past the limit"):
            read(tmp_path / name, stack="max")


@needs_real_files
def test_real_files():
    scene = [read(REAL / "rasterio" / name) for name in ("RGB.byte.tif", "rgb_lzw.tif", "rgb_deflate.tif")]
    for info, pixels in scene:
        assert info[:4] == ((3, 718, 791), "uint8", ("red", "green", "blue"), 0)
        np.testing.assert_array_equal(pixels, scene[0][1])
    assert read(REAL / "rasterio/RGBA.uint16.tif", as_stored=True)[0][:3] == (
        (4, 411, 634),
        "uint16",
        ("blue", "green", "red", "alpha"),
    )
    assert read(REAL / "rasterio/cogeo.tif")[0][:3] == ((3, 1024, 1024), "uint8", ("red", "green", "blue"))
    pixels = read(REAL / "rasterio/float_raster_with_nodata.tif")[1]
    assert np.isnan(pixels).any() and np.nanmin(pixels) > -1e6
    assert np.isnan(read(REAL / "rasterio/float_nan.tif")[1]).any()
    found = {path.parts[-3]: read(path)[0][:2] for path in REAL.glob("cellprofiler/*/images/*")}
    assert found == {
        "ExampleColocalization": ((1, 1040, 1392), "uint16"),
        "ExampleFly": ((1, 1006, 1000), "uint8"),
        "ExampleHuman": ((1, 512, 512), "uint8"),
        "ExampleStraightenWorms": ((1, 520, 696), "uint16"),
        "ExampleTumor": ((3, 1200, 1600), "uint8"),
    }
