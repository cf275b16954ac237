"""A mask beside its image."""

from collections.abc import Sequence

import numpy as np

from chvit.data.windows import Window
from chvit.errors import InputError
from chvit.trained.inputs import IGNORE, MaskCoding


def window_ids(coding: MaskCoding, mask: np.ndarray, window: Window) -> np.ndarray:
    """The ids under a window, IGNORE past the image's edges."""
    ids = np.full((window.side, window.side), IGNORE, np.int16)
    part, top, left = window.inside(mask), max(-window.top, 0), max(-window.left, 0)
    ids[top : top + part.shape[0], left : left + part.shape[1]] = coding.class_ids(part)
    return ids


def check_mask_size(own: Sequence[int], shape: Sequence[int], mask_file: object, image_file: object) -> None:
    if tuple(own) != tuple(shape):
        raise InputError(
            f"the mask {mask_file} is {own[1]} x {own[0]} pixels and {image_file} is "
            f"{shape[1]} x {shape[0]}; they must be of one size"
        )
