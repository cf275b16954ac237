"""The two walkthroughs with real files in place of their first step, which makes some up."""

import shlex

import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
from rasterio.enums import Resampling
from skimage import filters, measure
from typer.testing import CliRunner

from chvit.cli.app import app
from tests.data.plates import REAL, needs_real_files
from tests.test_docs import ROOT, blocks

pytestmark = needs_real_files


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def follow(page):
    names = {}
    for language, code in [block for block in blocks(ROOT / "docs" / page) if block[0] in ("python", "bash")][1:]:
        if language == "python":
            exec(code, names)
        for line in code.splitlines() if language == "bash" else ():
            result = CliRunner().invoke(app, shlex.split(line)[1:])
            assert result.exit_code == 0, result.output
    return names


@pytest.mark.slow
def test_the_screen_on_three_fields_of_fly_cells():
    """A field stands for a compound, and the nuclei of a strip of it for a well."""
    rows, folder = [], REAL / "cellprofiler/ExampleFly/images"
    for field, compound in ("002", "DMSO"), ("076", "a"), ("218", "b"):
        files = {f"FileName_{stain}": folder / f"01_POS{field}_{stain}.TIF" for stain in "DFR"}
        dna = tifffile.imread(files["FileName_D"])
        nuclei = measure.label(dna > filters.threshold_otsu(dna))
        cells = sorted((cell for cell in measure.regionprops(nuclei) if cell.area > 40), key=lambda c: c.centroid)
        for well, numbers in enumerate(np.array_split([cell.label for cell in cells], 8)):
            tifffile.imwrite(name := f"{field}_{well}.tif", np.where(np.isin(nuclei, numbers), nuclei, 0))
            rows.append(files | {"objects": name, "plate": "P", "well": f"{field}-{well}", "compound": compound})
    pd.DataFrame(rows).to_csv("fields.csv", index=False)
    assert len(follow("screens.md")["scores"]) == 2


@pytest.mark.slow
def test_the_scene_on_a_satellite_image():
    """Its bands are split into files of three resolutions. The labels are made from its brightness."""
    bands = {}
    with rasterio.open(REAL / "rasterio/RGB.byte.tif") as source:
        for band, step in (1, 3), (2, 6), (3, 12):
            height, width = source.height // step, source.width // step
            pixels = source.read(band, out_shape=(height, width), resampling=Resampling.average)
            transform = rasterio.transform.from_bounds(*source.bounds, width, height)
            profile = source.profile | {"count": 1, "height": height, "width": width, "transform": transform}
            layers = {f"{band}.tif": pixels}
            if band == 1:
                level, place = filters.gaussian(pixels, 1.5, preserve_range=True), transform
                layers["classes.tif"] = classes = ((1 + (level > 30)) * (pixels > 0)).astype(np.uint8)
            for name, layer in layers.items():
                with rasterio.open(name, "w", **profile) as file:
                    file.write(layer, 1)
            bands[f"FileName_B{band}"] = f"{band}.tif"
    pd.DataFrame([bands | {"mask": "classes.tif"}]).to_csv("scene.csv", index=False)
    down, across = np.random.default_rng(0).permutation(np.argwhere(classes))[:400].T
    x, y = rasterio.transform.xy(place, down, across)
    pd.DataFrame(bands | {"x": x, "y": y, "biomass": level[down, across]}).to_csv("points.csv", index=False)
    follow("scenes.md")
    with rasterio.open("cover.tif") as cover:
        assert 0.2 < cover.read(1, masked=True).mask.mean() <= (classes == 0).mean()
