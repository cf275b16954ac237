"""What the scripts share: each reads a download's folder, and writes a manifest into it."""

import argparse
import csv
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from chvit.data.tables.writers import write_csv
from chvit.errors import InputError, MissingExtraError

Table = Iterable[Sequence[object]]


def run(description: str | None, convert: Callable[[Path], Table]) -> None:
    """Write the rows of `convert(folder)`, the header first, to manifest.csv in that folder."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the unpacked download")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier manifest.csv")
    options = parser.parse_args()
    manifest = options.folder / "manifest.csv"
    try:
        if not options.folder.is_dir():
            raise InputError(f"{options.folder} is not a folder; name the unpacked download")
        if manifest.exists() and not options.overwrite:
            raise InputError(f"{manifest} exists; pass --overwrite to replace it")
        rows = list(convert(options.folder))
        write_csv(manifest, rows)
    except (InputError, MissingExtraError, OSError) as error:
        sys.exit(f"error: {error}")
    print(f"Wrote {len(rows) - 1:,} rows to {manifest}.")


def find(folder: Path, pattern: str) -> Path:
    """The first file or folder that fits a glob pattern."""
    if (found := min(folder.glob(pattern), default=None)) is None:
        raise InputError(f"{folder} has no {pattern}; --help says what it must hold")
    return found


def read_rows(path: Path, *columns: str) -> list[dict[str, str]]:
    """The rows of a table that has these columns: a .csv file, or else one with tabs."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, delimiter="," if path.suffix == ".csv" else "\t")
        for column in set(columns) - set(reader.fieldnames or ()):
            raise InputError(f"{path} has no column `{column}`; download it again")
        return list(reader)


def random_splits(rows: int, **held_out: int) -> list[str]:
    """A split for each row: `val=6` holds out six at random, the same ones every time. The rest train."""
    names = [name for name, count in held_out.items() for _ in range(count)]
    names += ["train"] * (rows - len(names))
    return [names[i] for i in np.random.default_rng(0).permutation(rows)]
