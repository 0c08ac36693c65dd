"""A cell's value in the forms that JSON and CSV can hold."""

import base64
import datetime
import math
from decimal import Decimal
from typing import Any

from queue_service.base import strict_json


class Pairs(list[tuple[Any, Any]]):
    """The keys and values of a Parquet map, in which a key may repeat."""


def plain(value: Any) -> Any:
    """The value with only JSON's types. Times are ISO 8601, and what is not a number is null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {as_text(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, bytes):
        return _bytes_as_text(value)
    return format(value, "f") if isinstance(value, Decimal) else str(value)


def as_text(value: Any) -> str:
    """The value as a cell of CSV: text as it is, null as nothing, and the rest as JSON."""
    if isinstance(value, str) or isinstance(value := plain(value), str):
        return value
    return "" if value is None else strict_json.dumps(value).decode()


def whole(text: str) -> str:
    """The text with U+FFFD for each half of a character, which JSON can spell and UTF-8 can't."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _bytes_as_text(value: bytes) -> str:
    # Impala and older Spark store text in Parquet without marking it as text.
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
