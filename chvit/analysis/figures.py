"""The pictures of `explain`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from chvit.runs.report import draw_matrix, picture

_PLANES_PER_LINE = 10
_LEAST_RANGE = 3  # from black to white, in the channel's standard deviations, so that an empty plane stays dark
_FILTERS, _FILTERS_PER_CHANNEL = 64, 24
_OVERLAY = {"vmin": 0, "vmax": 1, "alpha": 0.65, "interpolation": "nearest"}


def draw_maps(
    path: Path, title: str, image: np.ndarray, names: Sequence[str], maps: Mapping[str, np.ndarray], patch: int
) -> None:
    """The planes of `image` [m, H, W] and, under them, each of `maps` [m or 1, h, w] drawn over them.

    One colour scale serves all planes of a map, so that channels can be compared.
    """
    across, bands, kinds = min(len(names), _PLANES_PER_LINE), math.ceil(len(names) / _PLANES_PER_LINE), 1 + len(maps)
    width, height = max(5.2, 1.2 + 1.6 * across, min(40, 0.1 * len(title))), 0.5 + 1.8 * bands * kinds
    with picture(path, width, height, None) as figure:
        figure.subplots_adjust(0.4 / width, 0.1 / height, 1 - 0.8 / width, 1 - 0.65 / height, 0.05, 0.2)
        grid = figure.add_gridspec(bands * kinds, across)
        for plane, name in enumerate(names):
            band, column = divmod(plane, across)
            low, high = np.percentile(image[plane], [0.5, 99.5])
            high = max(high, low + _LEAST_RANGE)
            for kind, label in enumerate(["image", *maps]):
                axes = figure.add_subplot(grid[band * kinds + kind, column], xticks=[], yticks=[])
                axes.imshow(image[plane], "gray", vmin=low, vmax=high, extent=(0, image.shape[2], image.shape[1], 0))
                if kind:
                    heat = maps[label] / (maps[label].max() or 1)
                    own = heat[plane if len(heat) > 1 else 0]
                    extent = (0, own.shape[1] * patch, own.shape[0] * patch, 0)
                    shown = axes.imshow(own, "inferno", extent=extent, **_OVERLAY)
                else:
                    axes.set_title(name, fontsize=10, y=1)
                if column == 0:
                    shared = kind and len(maps[label]) < len(names)
                    axes.set_ylabel(label + (", all channels" if shared else ""), fontsize=9)
        bar = figure.add_axes((1 - 0.7 / width, 0.1 / height, 0.1 / width, 1.6 / height))
        figure.colorbar(shown, bar, ticks=[0, 1]).set_label("share of the highest", fontsize=9)
        figure.suptitle(title, y=1 - 0.08 / height, fontsize=11)


def draw_table(path: Path, table: np.ndarray, labels: Sequence[str], channels: Sequence[str]) -> None:
    with picture(path, min(60, 3.5 + 0.35 * len(channels)), min(160, 2 + 0.16 * len(labels))) as figure:
        shown = draw_matrix(figure.subplots(), table, labels, channels, cmap="viridis", vmin=0, aspect="auto")
        figure.colorbar(shown, label="highest relevance", shrink=min(1, 25 / len(labels)))


def draw_correlations(path: Path, matrices: Mapping[str, np.ndarray], channels: Sequence[str]) -> None:
    side = min(40, 3 + 0.16 * len(channels))
    with picture(path, side * len(matrices) + 1, side) as figure:
        panels = figure.subplots(1, len(matrices), squeeze=False)[0]
        for axes, (title, matrix) in zip(panels, matrices.items(), strict=True):
            shown = draw_matrix(axes, matrix, channels, channels, cmap="RdBu_r", vmin=-1, vmax=1)
            axes.set(title=title, facecolor="0.6")
        figure.colorbar(shown, ax=panels, label="correlation")


def draw_filters(path: Path, filters: np.ndarray, channels: Sequence[str]) -> None:
    """The strongest of `filters` [D, 1 or C, P, P], each on its own scale; a line per channel where they differ."""
    shared, patch = filters.shape[1] == 1, filters.shape[2]
    order = np.argsort(-np.square(filters).sum((1, 2, 3)))[: _FILTERS if shared else _FILTERS_PER_CHANNEL]
    tiles = filters[order] / np.abs(filters[order]).max((1, 2, 3), keepdims=True).clip(1e-12)
    if shared:
        across = math.ceil(math.sqrt(len(tiles)))
        tiles = np.pad(tiles[:, 0], ((0, -len(tiles) % across), (0, 0), (0, 0)), constant_values=np.nan)
        tiles = tiles.reshape(-1, across, patch, patch)
    else:
        tiles = tiles.swapaxes(0, 1)
    framed = np.pad(tiles, ((0, 0), (0, 0), (0, 1), (0, 1)), constant_values=np.nan)
    sheet = framed.swapaxes(1, 2).reshape(len(tiles) * (patch + 1), -1)[:-1, :-1]
    with picture(path, 1.5 + 0.5 * tiles.shape[1], min(160, 1 + 0.5 * len(tiles))) as figure:
        axes = figure.subplots(subplot_kw={"xticks": [], "yticks": [], "frame_on": False})
        axes.imshow(sheet, "gray", vmin=-1, vmax=1, interpolation="nearest")
        axes.set_title(f"the {len(order)} strongest of {len(filters)} filters")
        if not shared:
            axes.set_yticks(np.arange(len(channels)) * (patch + 1) + (patch - 1) / 2, channels)
