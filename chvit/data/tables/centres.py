"""The centres of a manifest's crops: CellProfiler's columns for them, and what they are measured in."""

import logging
import re
from contextlib import suppress

from chvit.data.config import ReadConfig
from chvit.data.images import grids
from chvit.data.images.opened import Grid
from chvit.data.tables.sheet import Sheet, column_key
from chvit.data.windows import Point
from chvit.errors import InputError
from chvit.trained.reading import Reading

log = logging.getLogger("chvit")

# In a table of images, Mean_Nuclei_Location_Center_X is no cell's place.
_LOCATION = re.compile(r"(?!(?:mean|median|stdev)_)(?:(.+)_)?location_center_x")
_PREFERRED_OBJECTS = ("", "nuclei", "nucleus", "cells", "cell")
_LONGITUDES, _LATITUDES, _DEGREES = ("lon", "long", "lng", "longitude"), ("lat", "latitude"), "EPSG:4326"
_ANY_X = re.compile(rf"(.+_)?({'|'.join(_LONGITUDES)}|easting|(cent(er|re|roid)_?x)|x_?cent(er|re|roid)|centroid_1)")
PIXELS, MAP = "pixels", "map"


def find_columns(sheet: Sheet, config: ReadConfig, trained: Reading, by_location: bool) -> tuple[int, int] | None:
    """The columns as given, else `x` and `y`, else those of training, else CellProfiler's if `by_location`."""
    names = config.x_column, config.y_column
    if not config.x_column and sheet.find("x") is None:
        if all(name and sheet.locate(name) is not None for name in (trained.x_column, trained.y_column)):
            names = trained.x_column, trained.y_column
        elif by_location and not config.y_column and sheet.find("y") is None:
            names = _location_columns(sheet) or names
    x = sheet.column(names[0], "--x-column") if names[0] else sheet.find("x")
    y = sheet.column(names[1], "--y-column") if names[1] else sheet.find("y")
    if (x is None) != (y is None):
        raise InputError(f"{sheet.path} has only one of the columns `x` and `y`; the centre of a crop needs both")
    if x is None or y is None:
        return None
    if column_key(sheet.columns[x]).removeprefix("metadata_") in _LATITUDES:
        raise InputError(f"x is east and y is north, so swap --x-column and --y-column for {sheet.path}")
    return x, y


def _location_columns(sheet: Sheet) -> tuple[str, str] | None:
    """The names of `Location_Center_X` and `_Y`."""
    path, matches = sheet.path, ((name, _LOCATION.fullmatch(column_key(name))) for name in sheet.columns)
    found = {match[1] or "": (name, name[:-1] + "Y") for name, match in matches if match}
    if len(found) <= 1:
        return next(iter(found.values()), None)
    listed = ", ".join(x for x, _ in found.values())
    chosen = next((found[name] for name in _PREFERRED_OBJECTS if name in found), None)
    if chosen is None:
        raise InputError(f"{path} has the centres of several objects ({listed}); choose with --x-column and --y-column")
    log.warning(f"{path} has {listed}; the crops lie round {chosen[0]}. --x-column and --y-column name another.")
    return chosen


def check_coordinates(coordinates: str | None) -> str | None:
    if coordinates is None or coordinates.lower() in (PIXELS, MAP):
        return coordinates and coordinates.lower()
    coordinates = f"EPSG:{coordinates}" if coordinates.isdecimal() else coordinates
    grids.system(coordinates)
    return coordinates


def possible_x(sheet: Sheet) -> str | None:
    """A column that may hold horizontal positions, to judge by its name."""
    return next((column for column in sheet.columns if _ANY_X.fullmatch(column_key(column))), None)


def guess_coordinates(x_column: str, point: Point, grid: Grid, path: object) -> str:
    """What a table's centres are given in, by the name of its column and by its first row."""
    if column_key(x_column).removeprefix("metadata_") in _LONGITUDES:
        return _DEGREES
    for system, crs in (MAP, None), (_DEGREES, _DEGREES):
        with suppress(InputError):  # It is no point of that system.
            if _lies_on(grids.to_pixels(grid, point, crs), grid):
                if not _lies_on(point, grid):
                    return system
                chosen = PIXELS if all(float(at).is_integer() for at in point) else system
                log.warning(f"The centres in {path} fit both {PIXELS} and {system}; taking --coordinates {chosen}.")
                return chosen
    return PIXELS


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
