"""The operations that templates may use on values, and the resource budget of one rendering.

Jinja's sandbox blocks access to Python, but doesn't limit memory, and data may control a width or a
count. So methods are allowlisted here, and operations that can produce large output from small
input are charged to the budget before they run.
"""

import json
import math
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import date
from datetime import time as time_of_day
from functools import wraps
from typing import Any

from jinja2 import Undefined
from jinja2.exceptions import TemplateRuntimeError

from queue_service.base import strict_json, wording
from queue_service.protocol.limits import MAX_REQUEST_BYTES

MAX_STEPS = 100_000
"""The limit on loop iterations in one rendering, and on the length of a range."""

MAX_HANDLED = 8 * MAX_REQUEST_BYTES
"""The limit on characters that one rendering reads and builds, including intermediate values."""

MAX_LOOP_SECONDS = 2
MAX_INTEGER_BITS = 4096
_ITEM = 64
"""What an item of a list or an object is charged, in characters."""

_WIDTH = re.compile(r"%(?:\(\w+\))?[-#0 +]*(\*|\d*)(?:\.(\*|\d*))?")
_OPENING = re.compile(r"\s*[\[{]")
_ODD_NAME = re.compile(r"%\((?!\w+\))")
_TEXT_METHODS = {
    *("capitalize", "casefold", "count", "endswith", "find", "isalnum", "isalpha", "isdigit"),
    *("islower", "isspace", "isupper", "join", "lower", "lstrip", "partition", "removeprefix"),
    *("removesuffix", "replace", "rfind", "rpartition", "rsplit", "rstrip", "split"),
    *("splitlines", "startswith", "strip", "title", "upper"),
}
_METHODS: dict[Any, set[str]] = {
    str: _TEXT_METHODS,
    Mapping: {"get", "items", "keys", "values"},
    list: {"count", "index"},
    date: {"date", "isoformat", "strftime"},
}


class Budget(threading.local):
    """The resources used by the current rendering in this thread."""

    def __init__(self) -> None:
        self.reset({})

    def reset(self, variables: Mapping[str, Any]) -> None:
        self.variables = variables
        self.steps = self.handled = self.written = 0
        self.deadline: float | None = None

    def handle(self, characters: int) -> None:
        self.handled += max(characters, 0)
        if self.handled > MAX_HANDLED:
            limit = f"{MAX_HANDLED >> 20} MiB"
            raise TemplateRuntimeError(f"It handles more text than the limit of {limit}")

    def write(self, characters: int) -> None:
        self.written += characters
        if self.written > MAX_REQUEST_BYTES:
            limit = f"{MAX_REQUEST_BYTES >> 20} MiB"
            raise TemplateRuntimeError(f"Its output is over the limit of {limit}")

    def step(self, count: int = 1) -> None:
        self.steps += count
        if self.steps > MAX_STEPS:
            raise TemplateRuntimeError(f"Its loops take more than the limit of {MAX_STEPS:,} steps")
        # CPU time, so that the limit doesn't depend on how busy the machine is.
        now = time.thread_time()
        self.deadline = self.deadline or now + MAX_LOOP_SECONDS
        if now > self.deadline:
            raise TemplateRuntimeError(f"Its loops take over the limit of {MAX_LOOP_SECONDS} s")


budget = Budget()


def plain(value: Any, depth: int = 0) -> Any:
    """A copy that holds only JSON's types."""
    if isinstance(value, str):
        budget.handle(len(value))
        return str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, float):
        if math.isinf(value):
            raise TemplateRuntimeError("A number is infinite, and JSON has no such number")
        return None if math.isnan(value) else value
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, bytes):
        return plain(value.decode(errors="replace"))
    if not isinstance(value, Iterable):
        return value.isoformat() if isinstance(value, date | time_of_day) else str(value)
    if depth >= strict_json.MAX_DEPTH:
        limit = f"{strict_json.MAX_DEPTH} levels"
        raise TemplateRuntimeError(f"A value is nested deeper than the limit of {limit}")
    items = value if isinstance(value, Mapping | list) else list(value)
    budget.handle(_ITEM * (len(items) + 1))
    if isinstance(items, Mapping):
        return {text(key): plain(item, depth + 1) for key, item in items.items()}
    return [plain(item, depth + 1) for item in items]


def text(value: Any) -> str:
    """Format a value for output: null is empty, and anything other than text is JSON."""
    if type(value) is str:
        return value
    value = plain(value)
    return value if isinstance(value, str) else "" if value is None else _dumps(value)


def to_json(value: Any, indent: int | None = None) -> str:
    """Unlike Jinja's own, it keeps the order of keys, and escapes nothing for HTML."""
    if indent not in (None, *range(9)):
        raise TemplateRuntimeError("The indent of tojson must be from 0 to 8")
    return _dumps(plain(value), indent)


def _dumps(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def join(items: Iterable[Any], separator: Any = "") -> str:
    parts, between = [text(item) for item in items_of(items)], text(separator)
    budget.handle(sum(map(len, parts)) + len(parts) * (len(between) + _ITEM))
    return between.join(parts)


def replace(value: Any, old: Any, new: Any, count: int = -1) -> str:
    whole, old, new = text(value), text(old), text(new)
    budget.handle(len(whole) + whole.count(old) * len(new))
    return whole.replace(old, new, count)


def interpolate(pattern: str, values: Any) -> str:
    """Python's `%` formatting, with the widths charged to the budget first."""
    places = _WIDTH.findall(pattern)
    widths = [width for place in places for width in place if width]
    if "*" in widths or _ODD_NAME.search(pattern):
        raise TemplateRuntimeError("A format can have no width of *, and only words as names")
    given = plain(list(values) if isinstance(values, tuple) else values)
    budget.handle(sum(map(int, widths)) + len(places) * len(text(given)))
    if isinstance(values, dict) and "%(" in pattern:
        return pattern % {key: _formattable(value) for key, value in given.items()}
    return pattern % tuple(map(_formattable, given if isinstance(values, tuple) else [given]))


def _formattable(value: Any) -> Any:
    return value if type(value) in (int, float) else text(value)


def decoded(value: Any) -> Any:
    """The list or object that a text holds as JSON. Any other value is returned as it is."""
    if isinstance(value, str) and _OPENING.match(value):
        with suppress(strict_json.NotJsonError, UnicodeEncodeError):
            return strict_json.loads(value.encode())
    return value


def nested(value: Any) -> Any:
    """Decode a value that is used as a list or an object, and charge that to the budget."""
    if isinstance(value, str) and _OPENING.match(value):
        budget.handle(len(value))
    return decoded(value)


def items_of(value: Any) -> Any:
    """The items for a loop or a list filter. Text is rejected, as it would give characters."""
    value = nested(value)
    if isinstance(value, str) and value.strip():
        raise TemplateRuntimeError(
            f"{wording.quoted(value)} is text, and not a list. Split it, as in `x.split(',')`"
        )
    return () if value is None or isinstance(value, str) else value


def metered_loop(items: Iterable[Any], fixed_text: int) -> Iterator[Any]:
    """Iterate for a `for` loop, charging each iteration and its literal text."""
    for item in items_of(items):
        budget.step()
        budget.write(fixed_text)
        yield item


def bounded_range(*arguments: int) -> range:
    numbers = range(*arguments)
    if numbers[MAX_STEPS:]:
        budget.step(MAX_STEPS + 1)
    budget.handle(len(numbers))
    return numbers


def call_method(owner: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if isinstance(owner, Undefined):
        owner._fail_with_undefined_error()
    known = next((names for kind, names in _METHODS.items() if isinstance(owner, kind)), set())
    if name not in known:
        raise TemplateRuntimeError(wording.unknown("method", name, known))
    if name in ("join", "replace"):
        return join(arguments[0], owner) if name == "join" else replace(owner, *arguments)
    if name == "strftime":
        widths = sum(map(int, re.findall(r"\d+", text(arguments[0]))))
        budget.handle(_ITEM * len(arguments[0]) + widths)
    budget.handle(size(owner) if name != "get" else 0)
    result = getattr(owner, name)(*arguments, **options)
    budget.handle(size(result))
    return result


def size(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    return _ITEM * len(value) if isinstance(value, list | tuple | dict | range) else 0


def charged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a filter so that its arguments and its result are charged to the budget."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        budget.handle(sum(map(size, arguments)))
        result = function(*arguments, **options)
        budget.handle(size(result))
        return result

    return call
