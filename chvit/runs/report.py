"""A run's metrics as a table, a plot and a line of text."""

from collections.abc import Sequence
from pathlib import Path

from chvit.data.tables.writers import write_csv
from chvit.errors import require
from chvit.files import atomic_write

History = Sequence[dict[str, float]]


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
    figure = require("matplotlib.figure", "train").Figure(figsize=(4 * len(panels), 3.4))
    for axes, (title, names) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name in names:
            rows, split = [row for row in history if name in row], name.split("_")[0]
            colour = "C0" if split == "train" else "C1"
            axes.plot([row["epoch"] for row in rows], [row[name] for row in rows], ".-", label=split, color=colour)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(frameon=False)
    figure.subplots_adjust(left=0.16 / len(panels), right=0.98, bottom=0.15, wspace=0.25)
    with atomic_write(path) as draft:
        figure.savefig(draft, dpi=110)


def epoch_line(row: dict[str, float], epochs: int) -> str:
    scores = "  ".join(f"{name} {value:.4f}" for name, value in row.items() if name.startswith(("train_", "val_")))
    speed = f"{row['images_per_second']:,.0f} images/s, {row['data_wait']:.0%} waiting for data"
    return f"epoch {row['epoch']:.0f}/{epochs}  {scores}  {speed}"
