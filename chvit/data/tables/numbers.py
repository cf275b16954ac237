"""Numbers as spreadsheets write them: with a decimal point or comma, and with or without a mark for thousands."""

import math
import re
import unicodedata
from collections.abc import Callable

from chvit.errors import InputError

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
_UNAMBIGUOUS = re.compile(r"[0-9]{1,9}(\.([0-9]{1,2}|[0-9]{4,}))?")  # three decimals could be thousands


def parse_number(cell: str, column: str, has_decimal_commas: Callable[[], bool]) -> float:
    """`has_decimal_commas` says what the column's other rows use. It is asked only of a cell such as 1,234."""
    if _UNAMBIGUOUS.fullmatch(cell):
        return float(cell)
    text = re.sub(r"(?<=\d)[ ']\d{3}(?!\d)", lambda group: group[0][1:], unicodedata.normalize("NFKC", cell))
    text = text.replace("\u2212", "-")
    if "," in text and "." in text:  # the last of the two is the decimal mark
        text = text.replace("," if text.rindex(",") < text.rindex(".") else ".", "")
    elif (match := re.fullmatch(r"([+-]?[1-9]\d?)([.,])(\d{3})", text)) and (match[2] == ",") != has_decimal_commas():
        raise InputError(
            f"`{column}` is {text!r}, which could be {match[1]}{match[3]} or {match[1]}.{match[3]}; write it with no "
            "thousands separator, and with the decimal mark of the other rows"
        )
    text = text.replace(",", ".")
    if not _NUMBER.fullmatch(text) or not math.isfinite(float(text)):
        raise InputError(f"`{column}` is {cell!r}; it must be a plain number, as 1234.5")
    return float(text)
