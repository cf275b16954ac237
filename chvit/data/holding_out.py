"""Choosing the rows that validate, where no `split` column does. They share nothing with those that train."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from chvit.data import splits
from chvit.data.config import SplitConfig
from chvit.data.dataset import ImageSet
from chvit.data.splits import NEAR, NEW, SPLITS, TEST, TRAIN, UNUSED, VAL
from chvit.data.targets import LabelledRows
from chvit.errors import InputError
from chvit.trained.inputs import CELL_SIDE

log = logging.getLogger("chvit")

_FEWEST_FIELDS = 5  # With fewer, points are held out by region.
_REMEDY = "add a `split` column, name what belongs together with --group, or pass --split-by-row, whose score runs high"


class Earlier(NamedTuple):
    """The split that each row had in an earlier run, NEW or NEAR; and that run's `regions`, if it split one scene."""

    splits: np.ndarray
    regions: Sequence[Sequence[Any]] = ()


def choose_splits(
    rows: LabelledRows, config: SplitConfig, side: int | None, scene: Sequence[int] | None, earlier: Earlier | None
) -> int | None:
    """Set `rows.splits`. Returns the side of the regions that were held out, or 0.

    `side` is that of the crops, and `scene` the size of the one image that all rows are points or the mask of, if there
    is one. Rows that a model has met in an `earlier` run keep their side.
    """
    region = getattr(config, "region", None)  # `probe` has no such option.
    if earlier is None or (earlier.splits == NEW).all():
        return _split_afresh(rows, config, side, scene, region)
    if earlier.regions and rows.masks and len(rows) == 1:
        take_splits(rows, earlier)
        return region
    known, is_new = earlier.splits, earlier.splits < TRAIN
    trains, validates = (np.isin(rows.groups, rows.groups[known == split]) for split in (TRAIN, VAL))
    if (is_new & ~trains & ~validates).any():
        region = _split_afresh(rows, config, side, scene, region)
    rows.splits = np.select([~is_new, trains, validates], [known, TRAIN, VAL], rows.splits).astype(np.int8)
    if config.group:  # The earlier run may have gone by finer groups.
        rows.splits[trains] = TRAIN
    elif rows.centres is not None and len(added := np.flatnonzero(is_new & trains & validates)):
        points = _points(rows, rows.fields)
        rows.splits[added[splits.may_overlap(points[added], points[known == VAL], side or CELL_SIDE)]] = UNUSED
    rows.splits[(known == NEAR) & (rows.splits == VAL)] = UNUSED
    if VAL not in rows.splits and TEST not in rows.splits:
        raise InputError(
            f"the model has been trained on every row or group that could be held out; add rows, {_REMEDY}"
        )
    log.info(f"{(~is_new).sum():,} row(s) keep the split that they had when the model was trained.")
    return region


def take_splits(rows: LabelledRows, earlier: Earlier) -> None:
    if earlier.regions:
        assert isinstance(rows, ImageSet)
        boxes, names = np.array([own[:4] for own in earlier.regions]), [own[4] for own in earlier.regions]
        rows.cut_into(boxes, np.array([SPLITS.index(name) for name in names]))
    else:
        rows.splits = earlier.splits


def _split_afresh(
    rows: LabelledRows, config: SplitConfig, side: int | None, scene: Sequence[int] | None, region: int | None
) -> int:
    labels = np.zeros(len(rows), np.int32) if rows.labels is None else rows.labels
    fraction, has_points, by = config.val_fraction, rows.centres is not None, f"whole groups by {rows.grouped_by}"
    is_free = region is None and not (config.group or config.split_by_row)
    if region and not (scene or has_points):
        raise InputError("--region splits one scene with a mask, or points; for several images, use --group")
    if not fraction:
        return 0
    if has_points and (region or (is_free and _are_scenes(rows))):
        points = _points(rows, rows.fields if config.group else rows.groups)
        scene = scene or (points[:, :0:-1].max(0) + 1).tolist()
        region = region or splits.region_for(scene, side, True) or max(1, min(4 * (side or CELL_SIDE), max(scene) // 2))
        edges, by = splits.edges_of(scene, region), f"regions of about {region} px"
        rows.splits = splits.split_points(points, labels, edges, side or CELL_SIDE, fraction, config.seed)
    elif isinstance(rows, ImageSet) and scene and rows.masks and not has_points:
        if region := splits.region_for(scene, side, False) if is_free else region:
            rows.split_scene(splits.edges_of(scene, region), fraction, config.seed)
        if region and rows.boxes is None:
            fault = f"of {region} px can be held out without half of some class"
            if not is_free:
                raise InputError(f"no region {fault}; lower --region, or pass --region 0 to train on all of the scene")
            log.warning(f"No region {fault}, so there is no validation score; see `train --region`.")
        return region if region and rows.boxes is not None else 0
    elif not config.group and (config.split_by_row or rows.groups.max() + 1 == len(rows) or (region == 0 and scene)):
        rows.splits = splits.stratified_split(labels, fraction, config.seed)
        return 0
    elif not (config.group or rows.groups.any()):
        log.warning(f"All rows share one {rows.grouped_by}, so none is held out. For a validation score, {_REMEDY}.")
        return 0
    else:
        rows.splits = splits.group_split(labels, rows.groups, fraction, config.seed)
    if VAL not in rows.splits and np.bincount(labels).max() == 1:  # No split at all could keep every class in training.
        return 0
    if VAL not in rows.splits:
        smaller = f"lower --crop-size from {side or CELL_SIDE}, " if region else ""
        raise InputError(
            f"rows are held out in {by}, and none can be without taking a class out of training; {smaller}{_REMEDY}. "
            "`train` also takes --val-fraction 0"
        )
    log.info(f"Rows are held out in {by}.")
    return region or 0


def _are_scenes(rows: LabelledRows) -> bool:
    """Whether the points lie on too few images to hold one out, and do not just bear their image's label."""
    groups, targets = rows.groups.max() + 1, rows.labels if rows.values is None else rows.values
    if groups == 1 or targets is None:
        return bool(groups < min(_FEWEST_FIELDS, len(rows)))
    first_of_group = np.unique(rows.groups, return_index=True)[1]
    return bool(groups < _FEWEST_FIELDS and (targets != targets[first_of_group][rows.groups]).any())


def _points(rows: LabelledRows, images: np.ndarray) -> np.ndarray:
    return np.column_stack([images, rows.seen().pixels])
