"""The picture of `attn_seq_len.py`, from its JSON."""

from pathlib import Path
from typing import Any

from lib.harness import Row

TITLES = {"forward": "Forward", "both": "Forward and backward"}


def _per_token(row: Row) -> float:
    return 1000 * row["peak MB"] / row["tokens"]


def draw(saved: dict[str, Any], path: Path) -> None:
    """Operations a second stay level as sequences grow, so a linear axis can show them."""
    from matplotlib.figure import Figure

    rows: list[Row] = saved["rows"]
    unit, factor = ("TFLOP/s", 1) if max(row["TFLOP/s"] for row in rows) >= 1 else ("GFLOP/s", 1000)
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    *panels, memory = figure.subplots(1, 3)
    for number, name in enumerate(dict.fromkeys(row["peer"] for row in rows)):
        style = {"color": f"C{number}", "marker": "o", "markersize": 4}
        for axes, (kind, title) in zip(panels, TITLES.items(), strict=True):
            own = [row for row in rows if (row["peer"], row["pass"]) == (name, kind)]
            lengths, rates = [row["length"] for row in own], [factor * row["TFLOP/s"] for row in own]
            axes.plot(lengths, rates, **style)
            halves = [rate * min(row["spread"], 1) / 2 for row, rate in zip(own, rates, strict=True)]
            axes.errorbar(lengths, rates, halves, fmt="none", ecolor=style["color"], alpha=0.5, capsize=2)
            axes.set(title=title, ylabel=unit, ylim=(0, 1.25 * factor * max(row["TFLOP/s"] for row in rows)))
            for row, rate, half in zip(own, rates, halves, strict=True):
                if name == "chvit" and row["x best peer"]:
                    label, above = f"{row['x best peer']:.2f}x", {"xytext": (0, 7), "textcoords": "offset points"}
                    axes.annotate(label, (row["length"], rate + half), ha="center", size="small", color="C0", **above)
        memory.plot(lengths, [_per_token(row) for row in own], label=name, **style)
    memory.set(title="Peak memory of both passes", ylabel="kB per token", ylim=(0, 1.2 * max(map(_per_token, rows))))
    memory.legend(frameon=False, fontsize="small")
    lengths = sorted({row["length"] for row in rows})
    for axes in figure.axes:
        axes.set(xscale="log", xlabel="tokens in a sequence")
        axes.set_xticks(lengths, map(str, lengths), rotation=90 * (len(lengths) > 7))
        axes.minorticks_off()
        axes.margins(x=0.08)
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(f"Attention on {saved['device']}\n{saved['note']}", fontsize="medium")
    key = "Bars span the rounds' quartiles. A label says how many times as fast as the best peer chvit is."
    figure.supxlabel(key, fontsize="small", color="0.4")
    figure.savefig(path, dpi=100)
