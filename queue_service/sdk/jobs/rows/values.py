"""Convert cell values to the forms that JSON and CSV can hold."""

import base64
import datetime
import math
from decimal import Decimal
from typing import Any

from queue_service.base import strict_json

UNCALCULATED = "#UNCALCULATED"
"""Stands for a formula whose result was never saved."""


class MapEntries(list[tuple[Any, Any]]):
    """The keys and values of a Parquet map, in which a key may repeat."""


class BadCell(str):
    """A workbook's cell that has an error, such as #N/A, in place of a value."""

    __slots__ = ()


def to_json_value(value: Any) -> Any:
    """Convert to JSON's types. Times become ISO 8601, and NaN and infinity become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {as_text(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def as_text(value: Any) -> str:
    """Format a CSV cell: text is unchanged, null is empty, and anything else is JSON."""
    if isinstance(value, str) or isinstance(value := to_json_value(value), str):
        return value
    return "" if value is None else strict_json.dumps(value).decode()


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate, which JSON can hold but UTF-8 can't, with U+FFFD."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _bytes_as_text(value: bytes) -> str:
    # Impala and older Spark store text in Parquet without marking it as text.
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
