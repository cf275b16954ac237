"""Sentinel-2's products, whose band files do not say that their numbers carry an offset, or that 0 is no data."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from chvit.files import stamp

_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")  # by `band_id`
_BAND_FILE = re.compile(rf"T\d\d[A-Z]{{3}}_\d{{8}}T\d{{6}}_({'|'.join(_BANDS)})(_\d0m)?")
_DEPTH = 5  # GRANULE/<tile>/IMG_DATA/R10m/<band> under the product's folder


class Band(NamedTuple):
    metadata: str
    offset: float


def band_of(path: str) -> Band | None:
    """None for any file but a band that lies in its product's folder."""
    if match := _BAND_FILE.fullmatch(Path(path).stem):
        for folder in Path(path).absolute().parents[:_DEPTH]:
            for metadata in filter(Path.is_file, (folder / "MTD_MSIL2A.xml", folder / "MTD_MSIL1C.xml")):
                return Band(str(metadata), _offsets(metadata, stamp(metadata)).get(_BANDS.index(match[1]), 0.0))
    return None


@lru_cache(maxsize=64)
def _offsets(metadata: Path, _stamp: str) -> dict[int, float]:
    """Products before processing baseline 04.00 list none."""
    root = ElementTree.parse(metadata).getroot()
    listed = root.findall(".//{*}BOA_ADD_OFFSET") or root.findall(".//{*}RADIO_ADD_OFFSET")
    return {int(own.attrib["band_id"]): float(own.text or 0) for own in listed}
