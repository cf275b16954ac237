"""The ladder's ratios and targets, from whichever of its rows have finished."""

from collections.abc import Sequence

from lib import ladder
from lib.harness import ON_GPU, Row, beside_target
from lib.ladder import EAGER, FROM_FILES, HALF, OURS, PEER, RUNGS, SWAPPED, TRIMMED, VARIANTS


def _group(rows: Sequence[Row], workload: str, mode: str) -> dict[str, Row]:
    return {row["rung"]: row for row in rows if (row["workload"], row["mode"]) == (workload, mode)}


def compared(rows: Sequence[Row]) -> list[Row]:
    """Each row with its ratios to the rows of the same workload and mode."""
    return [row | _ratios(row, _group(rows, row["workload"], row["mode"])) for row in rows]


def _ratios(row: Row, group: dict[str, Row]) -> Row:
    setups = ladder.setups(row["mode"] == "training")
    best = max((other["images/s"] for name, other in group.items() if not setups[name].ours), default=None)
    ratios = {"x best peer": best and row["images/s"] / best}
    if row["rung"] == FROM_FILES:
        return ratios | ({"x bare step": row["images/s"] / group[OURS]["images/s"]} if OURS in group else {})
    eager = next((other for name, other in group.items() if setups[name] == EAGER), None)
    if eager and setups[row["rung"]].ours:
        ratios["x eager chvit"] = row["TFLOP/s"] / eager["TFLOP/s"]
    return ratios


def targets(rows: Sequence[Row]) -> list[Row]:
    if not (group := _group(rows, "jump16", "training")):
        return []

    def ratio(ours: str, peer: str) -> float | None:
        """Against the fastest row whose name starts with `peer`."""
        peers = [row["images/s"] for name, row in group.items() if name.startswith(peer)]
        return group[ours]["images/s"] / max(peers) if ours in group and peers else None

    from_files = beside_target("chvit train from files, x the bare step", ratio(FROM_FILES, OURS), 0.9)
    if not ON_GPU:
        return [from_files, beside_target("CPU step, x rung 3", ratio(OURS, "3"), 1.3)]
    absent = [name for name in RUNGS | VARIANTS if name.startswith(PEER) and name not in group]
    lacking = f" (not timed: {', '.join(name.partition(', ')[2] or 'default' for name in absent)})" if absent else ""
    per_image = [group[name]["peak MB"] / group[name]["batch"] for name in (OURS, "2 bfloat16") if name in group]
    share = per_image[0] / per_image[1] if len(per_image) == 2 else None
    return [
        beside_target("jump16 with HCS, images/s", group.get(OURS, {}).get("images/s"), 2500),
        beside_target(f"jump16 with HCS, x rung 4 in its fastest mode{lacking}", ratio(OURS, PEER), 1.5),
        beside_target("jump16 with HCS, x rung 4 with its last block trimmed", ratio(OURS, TRIMMED), None),
        beside_target("with half the patches, x rung 4 with all", ratio(HALF, PEER), 3.0),
        beside_target("jump16 with HCS, x rung 2", ratio(OURS, "2"), 4.0),
        beside_target("jump16 with HCS, x rung 1", ratio(OURS, "1"), 10.0),
        beside_target("the swapped import, x rung 3", ratio(SWAPPED, "3"), 1.4),
        from_files,
        beside_target("peak memory, share of rung 2's", share, 0.25, at_most=True),
    ]
