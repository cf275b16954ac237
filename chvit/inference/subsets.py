"""Combinations of channels: which to score, and the paper's table of them."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np


def choose_subsets(channels: Sequence[int], limit: int) -> list[tuple[int, ...]]:
    """Every non-empty combination; past `limit`, a fixed sample of that many, spread evenly over the counts."""
    rng = random.Random(0)
    subsets: list[tuple[int, ...]] = []
    counts = {round(count) for count in np.linspace(len(channels), 1, min(limit, len(channels)))}
    sizes = sorted(sorted(counts), key=lambda size: math.comb(len(channels), size))
    for done, size in enumerate(sizes):
        quota = max(1, (limit - len(subsets)) // (len(sizes) - done))
        if math.comb(len(channels), size) <= 2 * quota:
            every = list(itertools.combinations(channels, size))
            subsets += rng.sample(every, min(quota, len(every)))
        else:
            drawn: set[tuple[int, ...]] = set()
            while len(drawn) < quota:
                drawn.add(tuple(sorted(rng.sample(channels, size))))
            subsets += drawn
    return sorted(subsets, key=lambda subset: (-len(subset), subset))


def summarise(
    subsets: Sequence[tuple[int, ...]],
    scores: Sequence[float],
    images: Sequence[int],
    names: Sequence[str],
    metric: str,
) -> dict[str, Any]:
    """Mean and std per channel count, over the combinations that at least one image has."""
    count = max(map(len, subsets))
    scored = [(subset, score, n) for subset, score, n in zip(subsets, scores, images, strict=True) if n]
    by_count = []
    for size in range(count, 0, -1):
        if values := [score for subset, score, _ in scored if len(subset) == size]:
            spread = {"mean": float(np.mean(values)), "std": float(np.std(values))}
            by_count.append({"channels": size, **spread, "scored": len(values), "of": math.comb(count, size)})
    return {
        "metric": metric,
        "sampled": len(subsets) < 2**count - 1,
        "by_count": by_count,
        "combinations": [
            {"channels": [names[i] for i in subset], metric: float(score), "images": int(n)}
            for subset, score, n in scored
        ],
    }
