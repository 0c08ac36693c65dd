"""Durations, written as seconds or as a number with a unit, and periods of the calendar."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+\.?\d*) ?(ms|[smhd])", value):
        return float(match[1]) * _UNITS[match[2]]
    try:
        return float(value)
    except ValueError:
        raise ValueError(
            "must be seconds, or a number with ms, s, m, h or d, such as 90d"
        ) from None


Seconds = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=365 * 86_400)]
Retention = Annotated[float, BeforeValidator(parse_duration), Field(gt=0, le=36_500 * 86_400)]
Delay = Annotated[float, BeforeValidator(parse_duration), Field(ge=0, le=365 * 86_400)]


Period = Literal["day", "week", "month"]
PERIOD_DAYS: dict[Period, int] = {"day": 1, "week": 7, "month": 31}
"""The longest that each can be."""


def calendar_period(per: Period, moment: datetime) -> tuple[datetime, datetime]:
    """The start and the end of the period in UTC that holds the moment."""
    day = moment.astimezone(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
    if per == "month":
        first = day.replace(day=1)
        return first, (first + timedelta(days=31)).replace(day=1)
    if per == "week":
        monday = day - timedelta(days=day.weekday())
        return monday, monday + timedelta(days=7)
    return day, day + timedelta(days=1)
