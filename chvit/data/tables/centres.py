"""The centres of a manifest's crops: the columns that hold them, and what they are measured in."""

import logging
import re
from collections.abc import Callable

from chvit.data.config import ReadConfig
from chvit.data.images import grids
from chvit.data.images.opened import Grid
from chvit.data.tables.columns import preferred_object
from chvit.data.tables.sheet import Sheet, column_key
from chvit.data.windows import Point
from chvit.errors import InputError
from chvit.trained.reading import Reading

log = logging.getLogger("chvit")

# In a table of images, Mean_Nuclei_Location_Center_X is no cell's place.
_OBJECT, _CENTRE = r"(?!(?:image_)?(?:mean|median|stdev)_)(?:(.+?)_)??", "(?:cent(?:er|re|roid))"
_LOCATION = re.compile(rf"{_OBJECT}location_center_x")
_LONGITUDES, _LATITUDES, _DEGREES = ("lon", "long", "lng", "longitude"), ("lat", "latitude"), "EPSG:4326"
_OTHER_X = re.compile(
    rf"{_OBJECT}((?:areashape_)?{_CENTRE}_?x|x_?{_CENTRE}|centroid_[12]|easting|{'|'.join(_LONGITUDES)})(_px|_[uμ]m)?"
)
# scikit-image's last axis is x.
_PARTNERS = {"centroid_1": ["centroid_0"], "centroid_2": ["centroid_1"], "easting": ["northing"]}
_MICROMETRES = "_um", "_μm"
_WIDE = 3  # units of a coordinate system
PIXELS, MAP = "pixels", "map"


def find_columns(
    sheet: Sheet, config: ReadConfig, trained: Reading, by_location: bool, are_cells: Callable[[], bool]
) -> tuple[int, int] | None:
    """The columns as given, else `x` and `y`, else those of training, else CellProfiler's if `by_location`.

    Else those of other tools, if the rows `are_cells`: beside crops that are cut already, they place nothing.
    """
    names = config.x_column, config.y_column
    if not config.x_column and sheet.find("x") is None:
        if all(name and sheet.locate(name) is not None for name in (trained.x_column, trained.y_column)):
            names = trained.x_column, trained.y_column
        elif by_location and not config.y_column and sheet.find("y") is None:
            others = _other_columns(sheet, trained.with_options(config).is_literal)
            names = _one_of(_location_columns(sheet) or (others if others and are_cells() else {}), sheet) or names
    x = sheet.column(names[0], "--x-column") if names[0] else sheet.find("x")
    y = sheet.column(names[1], "--y-column") if names[1] else sheet.find("y")
    if (x is None) != (y is None):
        raise InputError(f"{sheet.path} has only one of the columns `x` and `y`; the centre of a crop needs both")
    if x is None or y is None:
        return None
    if column_key(sheet.columns[x]).removeprefix("metadata_") in _LATITUDES:
        raise InputError(f"x is east and y is north, so swap --x-column and --y-column for {sheet.path}")
    return x, y


def _location_columns(sheet: Sheet) -> dict[str, tuple[str, str]]:
    """The names of `Location_Center_X` and `_Y`, by their object."""
    matches = ((name, _LOCATION.fullmatch(column_key(name))) for name in sheet.columns)
    return {match[1] or "": (name, name[:-1] + "Y") for name, match in matches if match}


def _other_columns(sheet: Sheet, literal: bool) -> dict[str, tuple[str, str]]:
    """Pairs as scikit-image, MCMICRO, QuPath or a survey names them, by what stands in front."""
    names, found = {column_key(name): name for name in sheet.columns}, {}
    for key in sorted(names):
        if (match := _OTHER_X.fullmatch(key)) and not (literal and match[3] in _MICROMETRES):
            partners = _LATITUDES if match[2] in _LONGITUDES else _PARTNERS.get(match[2], [match[2].replace("x", "y")])
            for partner in (key[: match.start(2)] + own + (match[3] or "") for own in partners):
                if partner in names:
                    found[match[1] or ""] = names[key], names[partner]
    return found


def _one_of(found: dict[str, tuple[str, str]], sheet: Sheet) -> tuple[str, str] | None:
    if not found:
        return None
    listed, name = ", ".join(x for x, _ in found.values()), preferred_object(found)
    if name is None:
        raise InputError(
            f"{sheet.path} has the centres of several objects ({listed}); choose with --x-column and --y-column"
        )
    if column_key(x := found[name][0]).endswith(_MICROMETRES):
        raise InputError(
            f"{sheet.path} has `{x}` in micrometres; add the centres in pixels as `x` and `y`, or pass --literal to "
            "give each row its whole image"
        )
    if len(found) > 1:
        log.info(f"{sheet.path} has {listed}; the crops lie round {x}. --x-column and --y-column name another.")
    return found[name]


def check_coordinates(coordinates: str | None) -> str | None:
    if coordinates is None or coordinates.lower() in (PIXELS, MAP):
        return coordinates and coordinates.lower()
    coordinates = f"EPSG:{coordinates}" if coordinates.isdecimal() else coordinates
    grids.system(coordinates)
    return coordinates


def guess_coordinates(x_column: str, point: Point, grid: Grid, path: object, literal: bool) -> str:
    """What a table's centres are given in, by the name of its column and by its first row."""
    if column_key(x_column).removeprefix("metadata_") in _LONGITUDES:
        return _DEGREES
    for system, crs in (MAP, None), (_DEGREES, _DEGREES):
        if _fits(point, grid, crs):
            if not _lies_on(point, grid):
                return system
            # Only on a scene that is many units wide would a place in pixels fit by chance.
            if not literal and any(_fits((point[0] + step, point[1]), grid, crs) for step in (-_WIDE, _WIDE)):
                raise InputError(
                    f"the centres in {path} fit both; pass --coordinates {PIXELS} or --coordinates {system}"
                )
            return PIXELS if all(float(at).is_integer() for at in point) else system
    return PIXELS


def _fits(point: Point, grid: Grid, crs: str | None) -> bool:
    try:
        return _lies_on(grids.to_pixels(grid, point, crs), grid)
    except InputError:  # It is no point of that system.
        return False


def in_pixels(point: Point, coordinates: str, grid: Grid | None, file: object) -> Point:
    if coordinates == PIXELS:
        return point
    if grid is None:
        raise InputError(f"{file} has no georeference, so x and y cannot be in map coordinates; see --coordinates")
    if not _lies_on(centre := grids.to_pixels(grid, point, None if coordinates == MAP else coordinates), grid):
        where = "its own map coordinates" if coordinates == MAP else coordinates
        raise InputError(
            f"x={point[0]:.10g}, y={point[1]:.10g}, read in {where}, lies outside {file}; x is east and y is north, "
            "and --coordinates names another system"
        )
    return centre


def _lies_on(centre: Point, grid: Grid) -> bool:
    return -0.5 <= centre[0] <= grid.width and -0.5 <= centre[1] <= grid.height
