"""A run's metrics as a table, as pictures and as lines of text."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from chvit.data.tables.writers import write_csv
from chvit.errors import require
from chvit.files import atomic_write

History = Sequence[dict[str, float]]
Names = Sequence[str] | None


@contextmanager
def picture(path: Path, width: float, height: float, layout: str | None = "constrained") -> Iterator[Any]:
    """A figure of this size in inches, saved at the end. What lies between two dollar signs stays text."""
    with require("matplotlib", "plot").rc_context({"text.parse_math": False}), atomic_write(path) as draft:
        yield (figure := require("matplotlib.figure", "plot").Figure(figsize=(width, height), layout=layout))
        figure.savefig(draft, dpi=100)


def draw_matrix(axes: Any, values: np.ndarray, rows: Names, columns: Names, **style: Any) -> Any:
    """Without names, the axes are numbered."""
    if rows and columns:
        axes.set_xticks(range(len(columns)), columns, rotation=90, fontsize=8)
        axes.set_yticks(range(len(rows)), rows, fontsize=8)
    return axes.imshow(values, interpolation="nearest", **style)


def _columns(history: History) -> list[str]:
    return list(dict.fromkeys(name for row in history for name in row))


def write_metrics(path: Path, history: History) -> None:
    columns = _columns(history)
    write_csv(path, [columns, *([f"{row[name]:.8g}" if name in row else "" for name in columns] for row in history)])


def plot_curves(path: Path, history: History) -> None:
    """A panel per metric, with its training and validation curves."""
    panels: dict[str, list[str]] = {}
    for name in _columns(history):
        if name.startswith(("train_", "val_")):
            panels.setdefault(name.split("_", 1)[1], []).append(name)
    with picture(path, 4 * len(panels), 3.4, None) as figure:
        for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
            for name in names:
                rows, split = [row for row in history if name in row], name.split("_")[0]
                colour = "C0" if split == "train" else "C1"
                axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=split, color=colour)
            axes.set(title=title, xlabel="epoch")
            axes.xaxis.get_major_locator().set_params(integer=True)
            axes.legend(frameon=False)
        figure.subplots_adjust(left=0.16 / len(panels), right=0.98, bottom=0.15, wspace=0.25)


def plot_reconstructions(path: Path, images: np.ndarray, channels: Sequence[str]) -> None:
    """`images` [B, C, 3, S, S] holds each plane, what the model saw of it, and its reconstruction. NaN is not drawn."""
    with picture(path, 3.3 * len(images) + 0.4, 1.15 * len(channels) + 0.4, None) as figure:
        for (channel, image), axes in np.ndenumerate(figure.subplots(len(channels), len(images), squeeze=False)):
            views = np.pad(images[image, channel], [(0, 0), (0, 0), (1, 1)], constant_values=np.nan)
            low, high = np.percentile(np.nan_to_num(images[image, channel, 0]), [0.5, 99.5])
            axes.imshow(np.hstack(list(views)), "gray", vmin=low, vmax=high)
            axes.set(xticks=[], yticks=[], facecolor="C0")
            axes.set_title("true, seen, reconstructed" * (channel == 0), size=9)
            axes.set_ylabel(channels[channel][:14] * (image == 0), size=9)
        figure.subplots_adjust(0.04, 0.02, 0.99, 1 - 0.3 / figure.get_figheight(), 0.04, 0.06)


def plot_confusion(path: Path, counts: np.ndarray, names: list[str]) -> None:
    side, shares = min(14.0, 3.5 + 0.35 * len(names)), counts / np.maximum(counts.sum(1, keepdims=True), 1)
    with picture(path, side + 1, side) as figure:
        axes = figure.subplots(subplot_kw={"xlabel": "predicted", "ylabel": "true"})
        ticks = [name[:30] for name in names] if len(names) <= 60 else None
        shown = draw_matrix(axes, shares, ticks, ticks, cmap="Blues", vmin=0, vmax=1)
        figure.colorbar(shown, label="share of the true class")
        for (i, j), count in np.ndenumerate(counts) if len(names) <= 20 else ():
            colour = "white" if shares[i, j] > 0.5 else "black"
            axes.text(j, i, f"{count:,}", ha="center", va="center", size=8, color=colour)


def summary(best: dict[str, Any], history: History) -> str:
    """The last and the best validation score, beside that of a constant answer."""
    metric, last = best["metric"], history[-1][f"val_{best['metric']}"]
    text = f"Validation {metric}: {last:.4f} at the end, and {best['score']:.4f} at best, in epoch {best['epoch']}."
    if best["baseline"] is not None:
        usual = "mean" if metric == "r2" else "commonest class"
        text += f" Always answering the training rows' {usual} gets {best['baseline']:.4f}."
    return text


def epoch_line(row: dict[str, float], epochs: int) -> str:
    scores = "  ".join(f"{name} {value:.4f}" for name, value in row.items() if name.startswith(("train_", "val_")))
    speed = f"{row['images_per_second']:,.0f} images/s, {row['data_wait']:.0%} waiting for data"
    return f"epoch {row['epoch']:.0f}/{epochs}  {scores}  {speed}"
