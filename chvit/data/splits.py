"""Which rows train and which validate, where the manifest does not say: by class, by group, or by region of a scene."""

import itertools
from collections.abc import Sequence

import numpy as np

from chvit.trained.inputs import CELL_SIDE

SPLITS = ("train", "val", "test")
STORED_SPLITS = (*SPLITS, "unused")  # A run leaves out the rows whose crops touch those that it validates on.
TRAIN, VAL, TEST, UNUSED = range(4)
NEW = -1  # of a row that an earlier run has not seen
NEAR = -2  # of such a row whose crop may overlap one that the run trained on
_SPELLINGS = {"training": "train", "valid": "val", "validate": "val", "validation": "val", "testing": "test"}
_LEAST_REGIONS, _LEAST_SIDE = 4, 16


def split_named(text: str) -> str | None:
    """The split that `text` spells, if any."""
    name = _SPELLINGS.get(text.lower(), text.lower())
    return name if name in SPLITS else None


def stratified_split(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Hold out `fraction` of each class: at least one row, and never a class's last."""
    splits = np.full(len(labels), TRAIN, np.int8)
    order = np.random.default_rng([seed, 1]).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        splits[rows[: min(len(rows) - 1, max(1, round(fraction * len(rows))))]] = VAL
    return splits


def group_split(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Hold out whole groups, as near to `fraction` of each class as they allow. Every class stays in training."""
    labels = np.unique(labels, return_inverse=True)[1]
    order = np.argsort(groups, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    totals = np.bincount(labels)
    held = np.zeros_like(totals)
    splits = np.full(len(labels), TRAIN, np.int8)
    spare = []
    # First the groups that bring the classes nearer their share; then, smallest first, any that give a class its
    # only validation rows.
    for group in np.random.default_rng([seed, 1]).permutation(len(members)):
        classes, counts = np.unique(labels[members[group]], return_counts=True)
        gap = fraction * totals[classes] - held[classes]
        if (held[classes] + counts < totals[classes]).all() and ((gap - counts) ** 2).sum() < (gap**2).sum():
            held[classes] += counts
            splits[members[group]] = VAL
        else:
            spare.append((members[group], classes, counts))
    for rows, classes, counts in sorted(spare, key=lambda item: len(item[0])):
        if (held[classes] + counts < totals[classes]).all() and not held[classes].any():
            held[classes] += counts
            splits[rows] = VAL
    return splits


def region_for(size: Sequence[int], side: int | None, has_points: bool) -> int:
    """0 for a scene that is too small to be split."""
    height, width = size
    least = 4 * (side or CELL_SIDE) if has_points else side or min(224, min(height, width) // 4)
    region = max(least, min(height, width) // 8, _LEAST_SIDE)
    return region if (height // region) * (width // region) >= _LEAST_REGIONS else 0


def edges_of(size: Sequence[int], region: int) -> list[np.ndarray]:
    return [np.linspace(0, length, max(1, length // region) + 1).astype(int) for length in size]


def split_points(
    points: np.ndarray, labels: np.ndarray, edges: list[np.ndarray], side: int, fraction: float, seed: int
) -> np.ndarray:
    """The split of each of `points` [n, 3]: its image, x and y. One whose crop reaches a held-out region is unused."""
    (images, xs, ys), rows, columns = points.T, len(edges[0]), len(edges[1])

    def region_at(down: int, across: int) -> np.ndarray:
        row = images * rows + np.digitize(ys + down, edges[0][1:-1])
        return row * columns + np.digitize(xs + across, edges[1][1:-1])

    own = region_at(0, 0)
    counts = np.zeros(((images.max() + 1) * rows * columns, labels.max() + 1))
    np.add.at(counts, (own, labels), 1)
    step = max(1, min(np.diff(edge).min() for edge in edges))
    reach = [*range(1 - side, side - 1, step), side - 1]
    near = np.stack([region_at(down, across) for down in reach for across in reach], 1)
    held = regions_held_out(counts, fraction, seed)
    for label in range(counts.shape[1]):  # A class whose every point would be lost gets its surroundings back.
        if (mine := labels == label).any() and held[near[mine]].any(1).all():
            held[near[mine.argmax()]] = False
    return np.where(held[own], VAL, np.where(held[near].any(1), UNUSED, TRAIN)).astype(np.int8)


def may_overlap(points: np.ndarray, others: np.ndarray, side: int) -> np.ndarray:
    """bool for each of `points`: whether its crop lies in a square of `side` next to that of one of `others`."""
    taken = set(map(tuple, (others // [1, side, side]).tolist()))
    around = list(itertools.product((-1, 0, 1), repeat=2))
    squares = (points // [1, side, side]).tolist()
    return np.array([any((image, x + i, y + j) in taken for i, j in around) for image, x, y in squares], bool)


def regions_held_out(counts: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """bool [n] of regions with these `counts` [n, K] of classes: about `fraction`, and at most half of any class."""
    shares, held = counts / np.maximum(counts.sum(0), 1), np.zeros(len(counts), bool)
    taken = np.zeros(counts.shape[1])
    order = [i for i in np.random.default_rng([seed, 1]).permutation(len(counts)) if counts[i].any()]
    for region in order:
        after = taken + shares[region]
        is_nearer = ((after - fraction) ** 2).sum() < ((taken - fraction) ** 2).sum()
        if after.max() <= max(0.5, fraction) and (is_nearer or not held.any()):
            held[region], taken = True, after
    return held
