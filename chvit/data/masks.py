"""From the values in mask files to class ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from chvit.data.batch import IGNORE
from chvit.data.images.values import NO_LABEL
from chvit.data.windows import Window
from chvit.errors import InputError

_COUNTED_AT_ONCE = 1 << 24  # pixels


@dataclass(frozen=True)
class MaskCoding:
    """Class i is the mask value `values[i]`. With `binary`, every value but 0 and `ignore` counts as 1."""

    values: Sequence[int] = ()
    binary: bool = False
    ignore: int | None = None

    def counts(self, mask: np.ndarray) -> Counter[int]:
        """The values that count in a mask, and their pixels."""
        found: Counter[int] = Counter()
        lines = max(1, _COUNTED_AT_ONCE // mask.shape[1])
        for top in range(0, mask.shape[0], lines):
            values, pixels = np.unique(mask[top : top + lines, :], return_counts=True)
            for value, count in zip(values.tolist(), pixels.tolist(), strict=True):
                if value in (self.ignore, NO_LABEL):
                    continue
                if value < 0:
                    raise InputError(
                        f"the mask has the value {value}; if it marks pixels without a label, "
                        f"pass --ignore-value {value}"
                    )
                found[min(value, 1) if self.binary else value] += count
        return found

    def class_ids(self, mask: np.ndarray) -> np.ndarray:
        """int16 ids of the same shape, IGNORE where the mask is `ignore` or has no data."""
        ignored = np.isin(mask, [NO_LABEL, NO_LABEL if self.ignore is None else self.ignore])
        mask, values = np.minimum(mask, 1) if self.binary else mask, np.asarray(self.values)
        ids = np.searchsorted(values, mask).clip(max=len(values) - 1).astype(np.int16)
        if (unknown := (values[ids] != mask) & ~ignored).any():
            raise InputError(
                f"the mask has the value {mask[unknown][0]}, and the model's classes are "
                f"{', '.join(map(str, self.values))}; correct the mask"
            )
        return np.where(ignored, np.int16(IGNORE), ids)

    def window_ids(self, mask: np.ndarray, window: Window) -> np.ndarray:
        """The ids under a window, IGNORE past the image's edges."""
        ids = np.full((window.side, window.side), IGNORE, np.int16)
        part, top, left = window.inside(mask), max(-window.top, 0), max(-window.left, 0)
        ids[top : top + part.shape[0], left : left + part.shape[1]] = self.class_ids(part)
        return ids


def check_mask_size(own: Sequence[int], shape: Sequence[int], mask_file: object, image_file: object) -> None:
    if tuple(own) != tuple(shape):
        raise InputError(
            f"the mask {mask_file} is {own[1]} x {own[0]} pixels and {image_file} is "
            f"{shape[1]} x {shape[0]}; they must be of one size"
        )
