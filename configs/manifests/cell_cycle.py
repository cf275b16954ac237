"""Cells of imaging flow cytometry, labelled with their phase of the cell cycle. The folder holds cells.npz, with
`images` [N, 3, S, S], `channels` and `phases`.

The images and labels are the work of Blasi, Hennig, Summers, Theis, Davies, Filby, Carpenter and Rees (Nature
Communications 7, 10256, 2016). The cells are laid side by side in cells.ome.tif, and the four phases of mitosis become
one class, M. A fifth of the cells is held out for testing, and a tenth for validation.
"""

import math
from pathlib import Path

import numpy as np
from common import Table, find, random_splits, run

from chvit.errors import InputError, require
from chvit.files import atomic_write

INTERPHASE = ("G1", "S", "G2")
_MONTAGE = "cells.ome.tif"


def convert(folder: Path) -> Table:
    tifffile, source = require("tifffile", "data"), find(folder, "cells.npz")
    try:
        with np.load(source) as content:
            images, channels, phases = (content[name] for name in ("images", "channels", "phases"))
        count, planes, side, _ = images.shape
    except (ValueError, KeyError, OSError) as error:
        raise InputError(f"{source} does not hold images, channels and phases ({error}); copy it again") from None
    across = math.ceil(math.sqrt(count))
    grid = np.pad(images, [(0, across**2 - count), (0, 0), (0, 0), (0, 0)]).reshape(across, across, planes, side, side)
    montage = grid.transpose(2, 0, 3, 1, 4).reshape(planes, across * side, across * side)
    with atomic_write(folder / _MONTAGE) as draft:
        metadata = {"axes": "CYX", "Channel": {"Name": channels.tolist()}}
        tifffile.imwrite(draft, montage, photometric="minisblack", ome=True, metadata=metadata)
    splits = random_splits(count, val=count // 10, test=count // 5)
    yield "path", "x", "y", "label", "split"
    for cell, (phase, split) in enumerate(zip(phases.tolist(), splits, strict=True)):
        y, x = (place * side + side // 2 for place in divmod(cell, across))
        yield _MONTAGE, x, y, phase if phase in INTERPHASE else "M", split


if __name__ == "__main__":
    run(__doc__, convert)
