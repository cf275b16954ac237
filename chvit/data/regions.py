"""A validation split of one large scene, by region. No pixel that is validated on is trained on."""

import itertools
from collections.abc import Sequence

import numpy as np

from chvit.data.dataset import ImageSet
from chvit.data.splits import TRAIN, UNUSED, VAL
from chvit.errors import InputError

_LEAST_REGIONS = 4
_LEAST_SIDE = 16


def default_region(images: ImageSet, side: int | None, is_georeferenced: bool) -> int:
    """An eighth of the scene's shorter side, but large enough for windows of `side`. 0 where it does not apply."""
    has_points = images.has_centres and images.masks is None and is_georeferenced
    if images.image_count > 1 or images.groups is not None or not (has_points or (len(images) == 1 and images.masks)):
        return 0
    return region_for(images.sizes(np.zeros(1, int))[0].tolist(), side, images.has_centres)


def region_for(size: Sequence[int], side: int | None, has_points: bool) -> int:
    """0 for a scene that is too small to be split."""
    height, width = size
    least = 4 * (side or 96) if has_points else side or min(224, min(height, width) // 4)
    region = max(least, min(height, width) // 8, _LEAST_SIDE)
    return region if (height // region) * (width // region) >= _LEAST_REGIONS else 0


def split_by_region(images: ImageSet, region: int, side: int, fraction: float, seed: int) -> bool:
    """Set the splits of `images`, and say whether any could be held out. `side` is that of the crops round points."""
    if images.image_count > 1 or not (images.has_centres or (images.masks and len(images) == 1)):
        raise InputError("--region splits one scene with a mask or with points; for several images, use --group")
    edges = edges_of(images.sizes(np.zeros(1, int))[0].tolist(), region)
    if images.centres is None:
        return _split_mask(images, edges, fraction, seed)
    labels = np.zeros(len(images), int) if images.labels is None else images.labels
    images.splits = split_points(images.centres, labels, edges, side, fraction, seed)
    return VAL in images.splits


def edges_of(size: Sequence[int], region: int) -> list[np.ndarray]:
    return [np.linspace(0, length, max(1, length // region) + 1).astype(int) for length in size]


def _split_mask(images: ImageSet, edges: list[np.ndarray], fraction: float, seed: int) -> bool:
    spans = itertools.product(*(itertools.pairwise(own.tolist()) for own in edges))
    boxes = np.array([(top, left, bottom - top, right - left) for (top, bottom), (left, right) in spans])
    images.cut_into(boxes)
    counts = np.stack([images.class_sizes(np.array([row])) for row in range(len(boxes))])
    labelled = counts.any(1)
    held = _held_out(counts[labelled], fraction, seed)
    images.cut_into(boxes[labelled] if held.any() else None)
    if held.any():
        images.splits[held] = VAL
    return bool(held.any())


def split_points(
    centres: np.ndarray, labels: np.ndarray, edges: list[np.ndarray], side: int, fraction: float, seed: int
) -> np.ndarray:
    """Each point's split. One whose crop would overlap a crop that is held out is unused."""
    ys, xs = np.floor(centres[:, ::-1] + 0.5).T

    def region_at(down: int, across: int) -> np.ndarray:
        return np.digitize(ys + down, edges[0][1:-1]) * len(edges[1]) + np.digitize(xs + across, edges[1][1:-1])

    own = region_at(0, 0)
    counts = np.zeros((len(edges[0]) * len(edges[1]), labels.max() + 1))
    np.add.at(counts, (own, labels), 1)
    step = max(1, min(np.diff(edge).min() for edge in edges))
    reach = [*range(1 - side, side - 1, step), side - 1]
    near = np.stack([region_at(down, across) for down in reach for across in reach], 1)
    held = _held_out(counts, fraction, seed)
    for label in range(counts.shape[1]):  # A class whose every point would be lost gets its surroundings back.
        if (mine := labels == label).any() and held[near[mine]].any(1).all():
            held[near[mine.argmax()]] = False
    return np.where(held[own], VAL, np.where(held[near].any(1), UNUSED, TRAIN)).astype(np.int8)


def _held_out(counts: np.ndarray, fraction: float, seed: int) -> np.ndarray:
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
