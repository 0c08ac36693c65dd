"""Interpret text as numbers and booleans, since every CSV cell is text.

Python and Jinja treat "False" as true, "9" as greater than "10", and "N/A" as the number 0. Here
such text gets its evident meaning. If the meaning is ambiguous, rendering fails.
"""

import math
import operator
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jinja2 import Undefined
from jinja2.exceptions import TemplateRuntimeError

from queue_service.base import wording
from queue_service.templates.values import budget, nested, size, text

_NUMBER = re.compile(r"[+-]?(\d{1,999}(\.\d*)?|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")
_NESTED = re.compile(r"[\[{]\s*[\"'\d\[\]{}]")
_DIGIT = re.compile(r"\d")
_NUMERIC = re.compile(r"[^\w]{0,4}\d[\d\W]{0,40}([eE][+-]?\d+)?")
"""Matches a number, an amount or a date, in any format without letters."""
_ISO_TIME = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:.*)?)?|\d\d:\d\d(:\d\d)?")
_ZERO = re.compile(r"[+-]?0*[.,]?0+")
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}
_MAYBE_FALSE = {
    *("f", "no", "n", "off", "null", "none", "nil", "nan", "na", "n/a", "#n/a", "\\n"),
    *("falsch", "faux", "falso", "onwaar", "nein", "non"),
}
"""Words that may mean false or may be real data, as NO is for Norway."""


class Cell(str):
    """Text from a source that has no other types: a CSV cell or a Kafka header."""

    __slots__ = ()

    def __bool__(self) -> bool:
        return is_true(self)


class SemicolonCell(Cell):
    """A cell of a semicolon-separated file, typical of locales where 1.299 means 1299."""

    __slots__ = ()


def is_true(value: Any, is_printed: bool = False) -> bool:
    """Evaluate a condition. `is_printed` means that it only guards printing this same value."""
    if not isinstance(value, str):
        return bool(value)
    word = value.strip().lower()
    if word in _MAYBE_FALSE and not is_printed:
        raise TemplateRuntimeError(
            f"The text {wording.quoted(value)} could count as true or as false. Compare it, "
            'as in `x == "yes"`, or write `x != ""` for any text'
        )
    return word not in ("", "false", "[]", "{}") and not _ZERO.fullmatch(word)


def number(value: Any) -> int | float | Decimal:
    """Return a finite number, parsing text that has only plain digits and a decimal point."""
    if isinstance(value, SemicolonCell) and _THOUSANDS.fullmatch(value.strip()):
        raise TemplateRuntimeError(
            f"The point in {wording.quoted(value)} may separate thousands. If so, write "
            "`x | replace('.', '') | float`, and if it is a decimal point, `x | string | float`"
        )
    if isinstance(value, str) and is_plain_number(value):
        return Decimal(value)
    if isinstance(value, int) or (isinstance(value, float | Decimal) and math.isfinite(value)):
        return value
    if not (shown := text(value)).strip():
        raise TemplateRuntimeError("An empty value is not a number")
    advice = " such as -1299.5. Fix the data, or remove separators and units with `replace`"
    raise TemplateRuntimeError(
        f"{wording.quoted(shown)} is not a plain number{advice if _DIGIT.search(shown) else ''}"
    )


def is_missing_number(value: Any) -> bool:
    """True for null and "N/A", but not for "1,299.00", which is an ambiguous number."""
    if isinstance(value, str):
        return not _DIGIT.search(value)
    if isinstance(value, float):
        return not math.isfinite(value)
    return value is None or isinstance(value, Undefined)


def to_float(value: Any, default: Any = ...) -> Any:
    if default is not ... and is_missing_number(value):
        return default
    if math.isinf(converted := float(number(value))):
        raise TemplateRuntimeError(f"{wording.quoted(value)} is too large a number")
    return converted


def to_int(value: Any, default: Any = ..., base: int = 10) -> Any:
    if base != 10 and isinstance(value, str):
        with suppress(ValueError):
            return int(value, base)
        raise TemplateRuntimeError(f"{wording.quoted(value)} is not a number in base {base}")
    return default if default is not ... and is_missing_number(value) else int(number(value))


def as_number(value: Any) -> Any:
    """Convert to an int or a float, as JSON would parse the text."""
    if not isinstance(value, str):
        return number(value)
    return to_int(value) if value.strip().lstrip("+-").isdigit() else to_float(value)


def equal(left: Any, right: Any) -> bool:
    if isinstance(right, str):
        left, right = right, left
    if isinstance(left, str) and isinstance(right, bool):
        return _BOOLEANS.get(left.strip().lower()) is right
    if isinstance(left, str) and isinstance(right, int | float) and looks_numeric(left):
        left = as_number(left)
    if isinstance(left, Cell) and right is None:
        return not left.strip()
    has_cell = isinstance(left, Cell) or isinstance(right, Cell)
    if has_cell and left != right and _are_one_number(left, right):
        raise TemplateRuntimeError(
            f"{wording.quoted(left)} and {wording.quoted(right)} are equal as numbers, and not as "
            "text. Compare them with `| float` or with `| string`"
        )
    return bool(left == right)


def _are_one_number(*texts: Any) -> bool:
    are_numbers = all(isinstance(each, str) and _NUMBER.fullmatch(each) for each in texts)
    return are_numbers and len(set(map(Decimal, texts))) == 1


def container(value: Any) -> Any:
    """Read a cell of JSON as its list or object, since indexing its text would give characters."""
    value = nested(value) if isinstance(value, Cell) else value
    if isinstance(value, Cell) and _NESTED.match(value) and value.endswith(("]", "}")):
        raise TemplateRuntimeError(
            f"{wording.quoted(value)} is text, and not a list or an object. "
            "Write it as JSON, with double quotes, or write `x | string` for the text"
        )
    return value


def is_in(value: Any, items: Any) -> bool:
    items = nested(items) if isinstance(items, Cell) else items
    budget.handle(size(items))
    if isinstance(items, list | tuple | range) or (isinstance(items, dict) and value not in items):
        return any(equal(value, item) for item in items)
    return value in items


def _ordered(comparison: Callable[[Any, Any], bool]) -> Callable[[Any, Any], bool]:
    def compare(left: Any, right: Any) -> bool:
        if isinstance(left, int | float) or isinstance(right, int | float):
            return comparison(as_number(left), as_number(right))
        check_sortable([left, right], lambda key: bool(_DIGIT.search(key)))
        return comparison(left, right)

    return compare


COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": equal,
    "ne": lambda left, right: not equal(left, right),
    "gt": _ordered(operator.gt),
    "gteq": _ordered(operator.ge),
    "lt": _ordered(operator.lt),
    "lteq": _ordered(operator.le),
    "in": is_in,
    "notin": lambda value, items: not is_in(value, items),
}
"""The comparison functions, by Jinja's operator names."""


def is_plain_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value.strip()))


def looks_numeric(value: str) -> bool:
    return bool(_NUMERIC.fullmatch(value.strip()))


def check_sortable(keys: Iterable[Any], is_numeric: Callable[[str], bool] = looks_numeric) -> None:
    """Reject numbers and dates held as text, unless alphabetical order is correct for them."""
    texts = [key for key in keys if isinstance(key, str)]
    numeric = next(filter(is_numeric, texts), None)
    if numeric is None or all(map(_ISO_TIME.fullmatch, texts)):
        return
    if not all(key.strip() for key in texts):
        raise TemplateRuntimeError(
            f"An empty value can't be compared with {wording.quoted(numeric)}"
        )
    if not all(key.isdigit() and len(key) == len(numeric) for key in texts):
        raise TemplateRuntimeError(
            f"{wording.quoted(numeric)} is text, which is ordered by its letters: 9 after 10. "
            "Convert numbers with `| float` or `| map('float')`, and write dates as 2025-12-31"
        )


def check_arithmetic(sign: str, left: Any, right: Any) -> None:
    """Reject + and * on text that is probably meant as a number. They would join or repeat it."""
    if isinstance(left, Undefined) or isinstance(right, Undefined):
        return  # The operator itself says which name is unknown.
    texts = [operand for operand in (left, right) if isinstance(operand, str)]
    numeric = [operand for operand in texts if looks_numeric(operand)]
    cells = [operand for operand in texts if isinstance(operand, Cell)]
    if sign == "+" and len(texts) == 2:
        is_meant_as_number = len(numeric) == 2 or bool(numeric and len(cells) == 2)
    else:
        is_meant_as_number = bool(numeric or cells if sign == "*" else texts)
    if is_meant_as_number:
        raise TemplateRuntimeError(
            f"{wording.quoted((numeric or texts)[0])} is text, and {sign} needs numbers. "
            f"Convert it with `| float` or `| int`{', or join text with ~' if sign == '+' else ''}"
        )
