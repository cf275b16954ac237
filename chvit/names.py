"""Comparing names, and picking channels by name, by position or in ranges."""

import re
import unicodedata
from collections.abc import Sequence

from chvit.errors import InputError

SO2SAT_BANDS = {
    "sen1": ("VH_real", "VH_imag", "VV_real", "VV_imag", "VH_lee", "VV_lee", "cov_real", "cov_imag"),
    "sen2": ("B2", "B3", "B4", "B5", "B6", "B7", "B8", "B8a", "B11", "B12"),
}


def fold(text: str) -> str:
    """The form in which names are compared: letter case and Unicode composition do not count."""
    return unicodedata.normalize("NFC", text).casefold()


def expand_ranges(wanted: Sequence[str | int], channels: Sequence[str]) -> list[str | int]:
    """`wanted`, with each FIRST-LAST or FIRST-LAST:STEP replaced by those of `channels`, both ends included.

    The ends are two names, or else two positions. An item that is a channel's name, or no such range, stays.
    """
    by_name = {fold(name): place for place, name in enumerate(channels)}
    by_position = {str(place): place for place in range(len(channels))}
    expanded: list[str | int] = []
    for item in wanted:
        match = None if fold(str(item)) in by_name else re.fullmatch(r"(.+?)(?::([1-9]\d*))?", fold(str(item)))
        text, step = (match[1], int(match[2] or 1)) if match else ("", 1)
        pairs = [(text[:at].strip(), text[at + 1 :].strip()) for at, letter in enumerate(text) if letter == "-"]
        ends = [(own[a], own[b]) for own in (by_name, by_position) for a, b in pairs if a in own and b in own]
        if not ends and re.fullmatch(r"\d+ *- *\d+", text):
            raise InputError(
                f"--channels has the range {item}, and the channels run from {channels[0]} to {channels[-1]}; "
                f"positions run from 0 to {len(channels) - 1}"
            )
        if ends and ends[0][0] > ends[0][1]:
            raise InputError(f"--channels has the range {item}, which runs backwards; swap its ends")
        expanded += channels[ends[0][0] : ends[0][1] + 1 : step] if ends else [item]
    return expanded


def select_channels(wanted: Sequence[str | int], channels: Sequence[str]) -> list[str]:
    """The members of `channels` that `wanted` gives by name, by position or in ranges."""
    wanted = expand_ranges(wanted, channels)
    by_name = {str(i): name for i, name in enumerate(channels)} | {fold(name): name for name in channels}
    for name in wanted:
        if fold(str(name)) not in by_name:
            raise InputError(f"--channels names the unknown channel {name!r}; the model has {', '.join(channels)}")
    if not wanted:
        raise InputError("--channels is empty; name at least one channel")
    return list(dict.fromkeys(by_name[fold(str(name))] for name in wanted))
