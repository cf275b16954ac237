"""What the makers' kinds of TIFF say beside their pixels: channel names, pixel size, and what a stored number means."""

import os
from collections.abc import Callable
from typing import Any
from xml.etree import ElementTree

import numpy as np

from chvit.data.images.opened import RGB, OpenImage, in_metres
from chvit.errors import InputError, require

_MIN_IS_WHITE, _PALETTE = 0, 3  # values of PhotometricInterpretation
_PLAIN_KINDS = ("generic", "uniform", "shaped")  # In a maker's own kind, those two only say how to display a stain.
_POLYNOMIAL_DEGREES, _UNCALIBRATED = {0: 1, 1: 2, 2: 3, 3: 4}, 20  # by the number of ImageJ's function
_SHORTEST_RAMP = 32


def companion(file: Any) -> tuple[str, str] | None:
    """The path and the OME-XML of the file that describes this one, if it is a BinaryOnly part of a set."""
    if not file.is_ome or "BinaryOnly" not in file.ome_metadata:
        return None
    own = ElementTree.fromstring(file.ome_metadata)
    if (pointer := own.find("{*}BinaryOnly")) is None:
        return None
    path = os.path.join(file.filehandle.dirname, pointer.get("MetadataFile", ""))
    if not os.path.isfile(path):
        raise InputError(f"its metadata lies in {path}, which is missing; copy that too, or pass --literal")
    is_tiff = path.lower().endswith((".tif", ".tiff", ".tf2", ".tf8", ".btf"))
    root = (
        ElementTree.fromstring(require("tifffile", "data").tiffcomment(path))
        if is_tiff
        else ElementTree.parse(path).getroot()
    )
    root.attrib.pop("UUID", None)  # tifffile would take it for that of the open file, which it then finds by name.
    return path, ElementTree.tostring(root, encoding="unicode")


def channel_names(file: Any, series: Any, described: Any, literal: bool) -> tuple[str, ...] | None:
    """`described` is the series' Pixels element of OME-XML."""
    page = series.keyframe
    if described is not None:
        names = tuple(channel.get("Name") or channel.get("Fluor") or "" for channel in described.findall("{*}Channel"))
        if (all(names) if literal else any(names)) and names and page.samplesperpixel == 1:
            return names
    elif series.kind == "ndtiff" and not literal and (listed := _ndtiff_names(file)):
        return listed
    elif series.kind == "qpi" and not literal and page.samplesperpixel == 1:
        pages = (ElementTree.fromstring(one.description.encode()[one.description.index("<Perkin") :]) for one in series)
        return tuple((own.findtext("Biomarker") or "").strip() or own.findtext("Name", "") for own in pages)
    elif file.is_micromanager and (listed := file.micromanager_metadata["Summary"].get("ChNames")):
        return tuple(listed)
    elif file.is_imagej and (labels := file.imagej_metadata.get("Labels")):
        names = tuple(label.split("\n")[0] for label in ([labels] if isinstance(labels, str) else labels))
        # ImageJ labels slices with their position or the file they came from, when nobody has named them.
        if not any(name.startswith("c:") or name.lower().endswith((".tif", ".tiff", ".png")) for name in names):
            first = names[: file.imagej_metadata.get("channels", len(names))]
            return first if not literal and first * (len(names) // len(first)) == names else tuple(dict.fromkeys(names))
    if page.photometric in (2, 6) and page.samplesperpixel in (3, 4):  # RGB, or YCbCr that decodes to it
        return (*RGB, "alpha" if any(page.extrasamples) else "3")[: page.samplesperpixel]
    return ("grey", "alpha") if page.samplesperpixel == 2 and any(page.extrasamples) else None


def _ndtiff_names(file: Any) -> tuple[str, ...]:
    """tifffile numbers the channels in the order in which the index first names them."""
    index = require("tifffile", "data").read_ndtiff_index(os.path.join(file.filehandle.dirname, "NDTiff.index"))
    return tuple(dict.fromkeys(name for axes, *_ in index if isinstance(name := axes.get("channel"), str)))


def pixel_size(file: Any, page: Any, described: Any) -> float | None:
    """In metres. Other TIFFs state the resolution of a screen or a printer."""
    if described is not None:
        return in_metres(float(described.get("PhysicalSizeX", 0)), described.get("PhysicalSizeXUnit", "µm"))
    pixels, length = page.tags.valueof("XResolution", (0, 1))
    return in_metres(length / pixels, str(file.imagej_metadata.get("unit"))) if file.is_imagej and pixels else None


def as_meant(file: Any, image: OpenImage) -> OpenImage:
    """The image with its calibration, its palette or MinIsWhite applied; the very same one if it has none."""
    series = file.series[0]
    page = series.keyframe
    if file.is_imagej:
        function = file.imagej_metadata.get("cf", _UNCALIBRATED)
        is_calibrated = function != _UNCALIBRATED and page.dtype.kind == "u"
        return _through(_calibration(function, file.imagej_metadata), image) if is_calibrated else image
    if series.kind not in _PLAIN_KINDS or file.is_geotiff:
        return image
    if page.photometric == _MIN_IS_WHITE and page.dtype.kind == "u":  # tifffile writes any bool array with this flag.
        return _through(lambda stored: stored.dtype.type(2**page.bitspersample - 1) - stored, image)
    if page.photometric == _PALETTE and page.colormap is not None and not _is_ramp(page.colormap):
        return _in_colour(image, (page.colormap.T >> 8 * int(page.colormap.max() > 255)).astype(np.uint8))
    return image


def _through(meaning: Callable[[np.ndarray], np.ndarray], image: OpenImage) -> OpenImage:
    return image._replace(decode=lambda selection: meaning(image.decode(selection)))


def _calibration(function: int, metadata: dict[str, Any]) -> Callable[[np.ndarray], np.ndarray]:
    if function not in _POLYNOMIAL_DEGREES:
        raise InputError(
            f"ImageJ's calibration function {function} is unsupported, as it is no polynomial; convert the image to "
            "32-bit in ImageJ, or pass --literal for its stored numbers"
        )
    coefficients = [float(metadata.get(f"c{power}", 0)) for power in range(_POLYNOMIAL_DEGREES[function] + 1)]
    if coefficients == [-32768, 1]:  # ImageJ's way to hold signed pixels
        return lambda stored: (stored.astype(np.int32) - 32768).astype(np.int16)
    return lambda stored: np.polynomial.polynomial.polyval(stored.astype(np.float64), coefficients).astype(np.float32)


def _is_ramp(colormap: np.ndarray) -> bool:
    """Whether the colours only rise or only fall with the stored number. The two ends may mark saturation."""
    steps = np.diff(colormap[:, 1:-1].astype(np.int64))
    return bool(
        ((steps >= 0).all() or (steps <= 0).all())
        and np.count_nonzero(steps.any(0)) >= min(_SHORTEST_RAMP, steps.shape[1] // 2)
    )


def _in_colour(image: OpenImage, colours: np.ndarray) -> OpenImage:
    if (colours == colours[:, :1]).all():
        return _through(lambda stored: colours[stored.astype(np.intp), 0], image)
    return image._replace(
        shape=(*image.shape, 3),
        axes=image.axes + "C",
        names=RGB,
        decode=lambda selection: colours[:, selection[-1]][image.decode(selection[:-1]).astype(np.intp)],
    )
