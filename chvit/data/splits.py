"""Which rows train and which validate, where the manifest does not say."""

import numpy as np

from chvit.errors import InputError

SPLITS = ("train", "val", "test")
STORED_SPLITS = (*SPLITS, "unused")  # A run leaves out the rows whose crops touch those that it validates on.
TRAIN, VAL, TEST, UNUSED = range(4)
_SPELLINGS = {"training": "train", "valid": "val", "validate": "val", "validation": "val", "testing": "test"}


def split_named(text: str) -> str | None:
    """The split that `text` spells, if any."""
    name = _SPELLINGS.get(text.lower(), text.lower())
    return name if name in SPLITS else None


def stratified_split(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Hold out `fraction` of each class: at least one row, and never a class's last."""
    splits = np.full(len(labels), TRAIN, np.int8)
    if fraction == 0:
        return splits
    order = np.random.default_rng([seed, 1]).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        splits[rows[: min(len(rows) - 1, max(1, round(fraction * len(rows))))]] = VAL
    return splits


def group_split(labels: np.ndarray, groups: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Hold out whole groups, as near to `fraction` of each class as they allow. Every class stays in training."""
    if fraction == 0:
        return np.full(len(labels), TRAIN, np.int8)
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
    if not held.any():
        raise InputError(
            f"none of the {len(members)} group(s) of --group can be held out without taking a whole class out of "
            "training; name a finer column (well, not plate), or add a `split` column. "
            "`train` also takes --val-fraction 0"
        )
    return splits
