"""A file means what its format says: axes by name, and whatever it declares about its pixels."""

import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from chvit.data.config import ReadConfig
from chvit.data.images.axes import ReadOptions
from chvit.data.images.opened import Source
from chvit.data.images.reading import read_image
from chvit.data.images.values import as_floats
from chvit.data.tables.manifest import Manifest
from chvit.errors import InputError
from chvit.trained.inputs import NO_LABEL, Framing
from tests.data.plates import REAL, needs_real_files, write_table
from tests.data.test_loader import image_set, raw

TZCYX = np.random.default_rng(0).integers(1, 4000, (2, 3, 2, 8, 8)).astype(np.uint16)
PLACE = {"crs": "EPSG:32616", "transform": rasterio.Affine(10, 0, 5e5, 0, -10, 448e4)}
equal = np.testing.assert_array_equal


def read(path, index=None, **options):
    return read_image(Source(str(path), index), ReadOptions(**options))


def floats(path, **options):
    info, pixels = read(path, **options)
    return as_floats(pixels, info.nodata)


def as_rasterio_reads(path):
    with rasterio.open(path) as file:
        bands = [i for i, kind in zip(file.indexes, file.colorinterp, strict=True) if kind.name != "alpha"]
        scale, offset = (np.array(values)[: len(bands), None, None] for values in (file.scales, file.offsets))
        return (file.read(bands, masked=True).astype(float) * scale + offset).filled(np.nan).astype(np.float32)


def write_raster(path, pixels, driver="GTiff", mask=None, scales=None, **profile):
    shape = dict(zip(("count", "height", "width"), pixels.shape, strict=True))
    with rasterio.open(path, "w", driver, dtype=pixels.dtype, **shape, **PLACE, **profile) as file:
        file.write(pixels)
        if mask is not None:
            file.write_mask(mask)
        if scales is not None:
            file.scales, file.offsets = scales, [-0.1] * len(scales)
    return path


def write_zarr(path, pixels, axes="tzcyx", version="0.5", names=("DNA", "ER")):
    kinds = {"t": "time", "c": "channel"}
    scales = {"axes": [{"name": a, "type": kinds.get(a, "space")} for a in axes], "datasets": [{"path": "s0"}]}
    group = write_group(path, version, multiscales=[scales], omero={"channels": [{"label": name} for name in names]})
    group.create_array("s0", data=pixels, chunks=[4 if axis in "yx" else 1 for axis in axes])
    return path


def write_group(path, version, **attributes):
    group = zarr.open_group(path, mode="a", zarr_format=3 if version == "0.5" else 2)
    group.attrs.update({"ome": attributes} if version == "0.5" else attributes)
    return group


@given(
    dtype=st.sampled_from(["u1", "i2", "u2", "f4", "f8"]),
    bands=st.sampled_from([1, 2, 3, 5]),
    absent=st.sampled_from(["nothing", "value", "mask"]),
    scaled=st.booleans(),
    interleave=st.sampled_from(["band", "pixel"]),
)
def test_drawn_rasters_agree_with_rasterio(tmp_path_factory, dtype, bands, absent, scaled, interleave):
    rng, nodata = np.random.default_rng(bands), {"u1": 255, "i2": -9999, "u2": 0, "f4": np.nan, "f8": -3e38}[dtype]
    pixels, gaps = rng.integers(1, 200, (bands, 6, 7)).astype(dtype), rng.random((6, 7)) < 0.3
    declared = {"nothing": {}, "value": {"nodata": nodata}, "mask": {"mask": ~gaps}}[absent]
    pixels[0, gaps] = nodata if absent == "value" else 7
    scales = rng.random(bands) if scaled else None
    path = write_raster(
        tmp_path_factory.mktemp("r") / "a.tif", pixels, scales=scales, interleave=interleave, **declared
    )
    equal(floats(path), as_rasterio_reads(path))
    assert np.isnan(floats(path)).any() == (absent != "nothing")
    if absent != "value":
        equal(read(path, as_stored=True)[1], pixels)


@needs_real_files
def test_the_real_files_agree_with_rasterio_and_tifffile():
    rasters, others = list(REAL.glob("rasterio/*.tif")), list(REAL.glob("cellprofiler/*/images/*.[tT][iI][fF]"))
    assert len(rasters) == 7 and others
    for path in rasters:
        equal(floats(path, nodata=np.nan), as_rasterio_reads(path), path.name)
    for path in others:
        equal(read(path)[1][0], tifffile.imread(path), path.name)


@pytest.mark.parametrize(
    ("driver", "name", "options"),
    [("ENVI", "a.img", {}), ("JP2OpenJPEG", "a.jp2", {"reversible": True, "quality": 100})],
)
def test_envi_and_jpeg_2000(tmp_path, driver, name, options):
    path = write_raster(tmp_path / name, TZCYX[0, :, 0], driver, **options)
    equal(read(path)[1], TZCYX[0, :, 0])
    path.write_bytes(path.read_bytes()[:-70])
    with pytest.raises(InputError, match="truncated or damaged"):
        read(path)


def test_alpha_is_a_mask_unless_it_holds_a_stain_or_is_named(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 250, (8, 8, 4), np.uint8)
    tifffile.imwrite(tmp_path / "stain.tif", pixels)  # which calls the fourth band alpha
    tifffile.imwrite(tmp_path / "nir.tif", pixels, photometric="rgb", extrasamples=["unspecified"])
    equal(read(tmp_path / "stain.tif")[1], pixels.transpose(2, 0, 1))
    assert [read(tmp_path / "nir.tif", as_stored=old)[0].names[3] for old in (False, True)] == ["3", "alpha"]
    pixels[..., 3], pixels[:2, :, 3] = 255, 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    info, got = read(tmp_path / "a.png")
    assert info.names == ("red", "green", "blue") and np.isnan(got[:, :2]).all()
    equal(got[:, 2:], pixels.transpose(2, 0, 1)[:3, 2:])
    for options in {"planes": 4}, {"as_stored": True}:
        equal(read(tmp_path / "a.png", **options)[1], pixels.transpose(2, 0, 1))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(tmp_path, orientation):
    pixels, exif = np.arange(12, dtype=np.uint8).reshape(3, 4), Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    tifffile.imwrite(tmp_path / "a.tif", pixels, extratags=[(274, "H", 1, orientation)])
    for name in "a.png", "a.tif":
        equal(read(tmp_path / name)[1][0], ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
        equal(read(tmp_path / name, as_stored=True)[1][0], pixels)


@pytest.mark.parametrize(("dtype", "nodata"), [("i2", -9999), ("u1", 255), ("f4", np.nan)])
def test_a_label_mask_s_no_data(tmp_path, dtype, nodata):
    path = write_raster(tmp_path / "m.tif", np.array([[[0, 3, nodata]]], dtype), nodata=nodata)
    equal(read_image(Source(str(path), is_mask=True), ReadOptions())[1], [[[0, 3, NO_LABEL]]])


def test_no_data_stays_out_of_a_stack_s_projection(tmp_path):
    tifffile.imwrite(
        tmp_path / "z.tif", np.uint8([[[9, 255]], [[255, 255]], [[3, 255]]]), imagej=True, metadata={"axes": "ZYX"}
    )
    equal(
        [floats(tmp_path / "z.tif", stack=how, nodata=255)[0, 0] for how in ("max", "mean")], [[9, np.nan], [6, np.nan]]
    )


@given(order=st.permutations("TZC"), time=st.integers(0, 1), kind=st.sampled_from(["ome", "0.4", "0.5"]))
def test_drawn_axis_orders_are_read_by_name(tmp_path_factory, order, time, kind):
    stored, axes = TZCYX.transpose(*("TZC".index(axis) for axis in order), 3, 4), "".join(order) + "YX"
    path = tmp_path_factory.mktemp("axes") / ("a.ome.tif" if kind == "ome" else "a.zarr")
    if kind == "ome":
        tifffile.imwrite(
            path, stored, photometric="minisblack", metadata={"axes": axes, "Channel": {"Name": ["DNA", "ER"]}}
        )
    else:
        write_zarr(path, stored, axes.lower(), kind)
    info, pixels = read(path, stack="max", frame=time)
    assert info.names == ("DNA", "ER")
    equal([pixels[channel][:, :] for channel in range(2)], TZCYX[time].max(0))
    equal(read(path, one_plane=True, stack="max", frame=time, channel=1)[1][0][:, :], TZCYX[time, :, 1].max(0))
    equal(read(path, one_plane=True, frame=7)[1][0][:, :], stored.reshape(-1, 8, 8)[7])
    with pytest.raises(InputError, match=r"several time points.*`frame`"):
        read(path, stack="max")


def write_set(folder, axis, planes):
    """An OME-TIFF set with a file for each place along `axis`, and the description of the whole in each."""
    ids = [f"urn:uuid:00000000-0000-4000-8000-{i:012d}" for i in range(len(planes))]
    sizes = " ".join(f'Size{a}="{len(planes) if a == axis else 1}"' for a in "CZT")
    data = "".join(
        f'<TiffData First{axis}="{i}" IFD="0" PlaneCount="1"><UUID FileName="{i}.ome.tif">{id_}</UUID></TiffData>'
        for i, id_ in enumerate(ids)
    )
    for i, plane in enumerate(planes):
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{ids[i]}"><Image ID="Image:0">'
        xml += f'<Pixels DimensionOrder="XYCZT" Type="uint16" SizeX="8" SizeY="8" {sizes}>{data}</Pixels></Image></OME>'
        tifffile.imwrite(folder / f"{i}.ome.tif", plane, description=f'<?xml version="1.0"?>{xml}', metadata=None)


@pytest.mark.parametrize("axis", "CTZ")
def test_each_file_of_a_set_gives_its_own_planes(tmp_path, axis):
    write_set(tmp_path, axis, planes := TZCYX[0, :, 0])
    for frame in None, 0, 1:
        equal(read(tmp_path / "1.ome.tif", one_plane=True, frame=frame)[1], planes[1:2])
    equal(read(tmp_path / "1.ome.tif", stack="max")[1], {"C": planes, "T": planes[1:2], "Z": planes.max(0)[None]}[axis])


def test_a_change_to_any_file_that_a_read_touched_is_noticed(tmp_path):
    write_set(tmp_path, "C", planes := TZCYX[0, :, 0].copy())
    write_raster(tmp_path / "r.tif", planes)
    manifest = write_table(tmp_path / "m.csv", [{"path": "0.ome.tif"}, {"path": "r.tif"}])
    image_set(manifest)
    planes[2] += 1
    tifffile.memmap(tmp_path / "2.ome.tif", page=0)[:] = planes[2]
    band = '<PAMDataset><PAMRasterBand band="1"><Scale>2</Scale></PAMRasterBand></PAMDataset>'
    (tmp_path / "r.tif.aux.xml").write_text(band)
    (tmp_path / "2.ome.tif").touch()
    got = raw(image_set(manifest), [0, 1], Framing(8))
    equal(got[0], planes)
    equal(got[1, 0], 2 * planes[0])


def test_positions_are_images_of_their_own(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as file:
        for position in TZCYX[0]:
            file.write(position, metadata={"axes": "CYX"})
    with pytest.raises(InputError, match=r"3 images \(positions or scenes\).*`series`"):
        read(tmp_path / "a.ome.tif", stack="max")
    rows = [{"FileName_ER": "a.ome.tif", "Series_ER": at, "Channel_ER": 1, "Frame_ER": -1} for at in (2, 0)]
    equal(raw(image_set(write_table(tmp_path / "m.csv", rows)), [0, 1], Framing(8))[:, 0], TZCYX[0, [2, 0], 1])


def test_a_header_that_claims_millions_of_planes_is_refused(tmp_path):
    xml = '<OME><Image><Pixels DimensionOrder="XYCZT" SizeX="8" SizeY="8" '
    xml += 'SizeC="1" SizeZ="20000" SizeT="20000"/></Image></OME>'
    tifffile.imwrite(tmp_path / "a.tif", TZCYX[0, 0, 0], description=xml, metadata=None)
    with pytest.raises(InputError, match="400,000,000 planes, past the limit"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_plate_is_a_manifest_and_a_window_reads_only_its_chunks(tmp_path, version):
    plate = tmp_path / "plate.zarr"
    write_group(plate, version, plate={"wells": [{"path": "B/3"}]})
    write_group(plate / "B/3", version, well={"images": [{"path": "0"}, {"path": "1"}]})
    for field in range(2):
        write_zarr(plate / f"B/3/{field}", TZCYX[field, 0], "cyx", version)
    assert [row.cells for row in Manifest(plate)] == [["B/3/0", "B3", "0"], ["B/3/1", "B3", "1"]]
    equal(raw(image_set(plate), [0, 1], Framing(8)), TZCYX[:, 0])
    (plate / "B/3/1/s0" / ("c/0/1/1" if version == "0.5" else "0.1.1")).write_bytes(b"damaged")
    cells = image_set(write_table(tmp_path / "m.csv", [{"path": "plate.zarr/B/3/1", "x": x, "y": x} for x in (2, 6)]))
    equal(raw(cells, [0], Framing(4))[0], TZCYX[1, 0, :, :4, :4])
    with pytest.raises(InputError, match="B/3/1: it is truncated or damaged"):
        raw(cells, [1], Framing(4))


def test_stains_are_divided_by_their_flat_fields(tmp_path):
    flat = 1 + np.random.default_rng(0).random((8, 8), np.float32)
    np.save(tmp_path / "flat.npy", flat)
    tifffile.imwrite(tmp_path / "a.tif", stain := TZCYX[0, 0, 0])
    row = {"FileName_OrigDNA": "a.tif", "FileName_IllumDNA": "flat.npy"}
    images = image_set(
        manifest := write_table(tmp_path / "m.csv", [row, row | {"FileName_IllumDNA": ""}]), literal=True
    )
    assert images.channels == ["OrigDNA"] and Manifest(manifest, ReadConfig(as_stored=True)).channels == [
        "OrigDNA",
        "IllumDNA",
    ]
    equal(raw(images, [0, 1], Framing(8))[:, 0], [stain / flat, stain])
    np.save(tmp_path / "flat.npy", flat[:4])
    with pytest.raises(InputError, match=r"its flat field .*flat\.npy is 8 x 4"):
        image_set(manifest, literal=True)


def test_no_data_in_its_rarer_forms(tmp_path):
    lowest = np.float32([[[np.finfo("f4").min, 1]]])
    tifffile.imwrite(tmp_path / "rounded.tif", lowest[0], extratags=[(42113, "s", 0, "-3.40282e+38")])
    equal(floats(tmp_path / "rounded.tif"), [[[np.nan, 1]]])
    pixels = np.uint8([[[1, 2]], [[1, 2]]])
    bands = "".join(f'<PAMRasterBand band="{i}"><NoDataValue>{i}</NoDataValue></PAMRasterBand>' for i in (1, 2))
    write_raster(tmp_path / "bands.tif", pixels)
    (tmp_path / "bands.tif.aux.xml").write_text(f"<PAMDataset>{bands}</PAMDataset>")
    equal(floats(tmp_path / "bands.tif"), [[[np.nan, 2]], [[1, np.nan]]])
    equal(floats(tmp_path / "bands.tif", as_stored=True), pixels)
    tifffile.imwrite(tmp_path / "pages.tif", pixels, imagej=True, extratags=[(42113, "s", 0, "2")])
    Image.fromarray(pixels[0]).save(tmp_path / "a.png", transparency=2)
    assert [read(tmp_path / name)[0].nodata for name in ("pages.tif", "a.png")] == [2, 2]


def test_alpha_beside_named_bands(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.uint8([[[5, 6]]] * 3 + [[[0, 255]]]), photometric="rgb", alpha="yes")
    with rasterio.open(path, "r+") as file:
        file.descriptions = "R", "G", "B", "A"
    equal(floats(path), [[[np.nan, 6]]] * 3)
    assert [read(path, as_stored=old)[0].names for old in (False, True)] == [tuple("RGB"), tuple("RGBA")]


def test_stack_never_overrides_a_frame(tmp_path):
    for axis in "TZ":
        tifffile.imwrite(tmp_path / f"{axis}.tif", TZCYX[0], imagej=True, metadata={"axes": f"{axis}CYX"})
    images = image_set(write_table(tmp_path / "m.csv", [{"path": "T.tif", "frame": "2.0"}]), stack="max")
    equal(raw(images, [0], Framing(8))[0], TZCYX[0, 2])
    with pytest.raises(InputError, match="use one of the two"):
        read(tmp_path / "Z.tif", stack="max", frame=1)


def test_as_stored_holds_for_rasters_that_are_no_tiff(tmp_path):
    pixels = np.uint16([[[1, 2], [3, 4]]])
    path = write_raster(tmp_path / "a.img", pixels, driver="ENVI", scales=[0.5])
    np.testing.assert_allclose(floats(path), pixels / 2 - 0.1, rtol=1e-6)
    equal(floats(path, as_stored=True), pixels)
