"""`chvit cache`: show and clear the pixel cache."""

from pathlib import Path
from typing import Annotated

import typer

from chvit.data import cache


def cache_command(
    cache_dir: Annotated[Path | None, typer.Option(metavar="PATH", help="A --cache-dir. Default: all others.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Delete it, once no run is filling it.")] = False,
) -> None:
    """Show how much room the pixel cache takes, or clear it."""
    total = 0
    for folder in sorted(cache.cache_root().glob("*")) if cache_dir is None else [cache_dir.expanduser()]:
        if files := cache.cached_files(folder):
            total += (size := sum(file.stat().st_size for file in files))
            print(f"{size / 1e6:12,.1f} MB  {folder}")
            if clear:
                cache.clear(folder)
    print(f"{total / 1e6:12,.1f} MB  {'cleared' if clear else 'in all'}, under {cache_dir or cache.cache_root()}")
