"""Convert the cells that openpyxl reads to the values that Excel shows."""

import datetime
import functools
import re
from contextlib import suppress
from typing import Any

from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
from openpyxl.utils.datetime import from_excel
from openpyxl.utils.escape import unescape

from queue_service.sdk.jobs.rows.table import NumberFormat
from queue_service.sdk.jobs.rows.values import BadCell

_LITERAL = re.compile(r'"([^"]*)"|\\(.)|([-+/() ])|(0)|(?:\[[^\]]*\]|_.)|(.)', re.DOTALL)
_AT_MOST = re.compile(r"\[<=([0-9]{1,15})\]")
_NOT_SHOWN = re.compile(r'"[^"]*"|\\.|\[[^\]]*\]')
_EASTERN_DATES = {*range(27, 37), *range(50, 59), *range(71, 82)}
"""Excel's built-in formats of dates in East Asia and Thailand, which openpyxl takes for numbers."""
_EXACT_DIGITS = 15


def value_of(cell: Any, epoch: datetime.datetime) -> Any:
    value = cell.value
    if cell.data_type == "e":
        return BadCell(value or "#VALUE!")
    if isinstance(value, str):
        return unescape(value) if "_x" in value else value
    if type(value) in (int, float):
        if cell.has_style and cell.style_array.numFmtId in _EASTERN_DATES:
            with suppress(OverflowError, ValueError):
                return _moment(from_excel(value, epoch), "")
        return _number(value, cell.number_format if cell.has_style else "")
    return _moment(value, cell.number_format)


def format_of(cell: Any) -> NumberFormat:
    number: int = cell.style_array.numFmtId if cell.has_style else 0
    return number if number < BUILTIN_FORMATS_MAX_SIZE else str(cell.number_format)


def _number(value: float, number_format: str) -> float | str:
    if isinstance(value, float):
        # Excel shows 15 digits, and so hides the error in a result such as 0.1 + 0.2.
        value = float(f"{value:.{_EXACT_DIGITS}g}")
        value = int(value) if value.is_integer() and abs(value) < 10**_EXACT_DIGITS else value
    if (
        isinstance(value, int)
        and value >= 0
        and (pieces := _code_pieces(_section(number_format, value)))
    ):
        places = len(pieces) - 1
        digits = str(value).zfill(places)
        extra = len(digits) - places
        filled = [digits[: extra + 1], *digits[extra + 1 :], ""]
        return "".join(piece + digit for piece, digit in zip(pieces, filled, strict=True))
    return value


def _section(number_format: str, value: int) -> str:
    """The part of a format that applies to a positive number, as in `[<=99999]00000;00000-0000`."""
    first, *others = number_format.split(";")
    condition = _AT_MOST.match(first)
    return others[0] if condition and others and value > int(condition[1]) else first


@functools.lru_cache(maxsize=256)
def _code_pieces(number_format: str) -> tuple[str, ...]:
    """The text around each digit of a format for codes, such as 00000 or "A-"000. Else empty."""
    pieces = [""]
    for quoted, escaped, sign, zero, other in _LITERAL.findall(number_format):
        # After a 0, a # is always filled too.
        if zero or (other == "#" and len(pieces) > 1):
            pieces.append("")
        elif other:
            return ()
        pieces[-1] += quoted + escaped + sign
    return tuple(pieces) if len(pieces) > 2 else ()


def _moment(value: Any, number_format: str) -> Any:
    """Excel has no type for a date alone. It is a midnight whose format shows no time."""
    is_midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return value.date() if is_midnight and not _shows_time(number_format) else value


@functools.lru_cache(maxsize=256)
def _shows_time(number_format: str) -> bool:
    return bool(re.search("[hs]", _NOT_SHOWN.sub("", number_format), re.IGNORECASE))
