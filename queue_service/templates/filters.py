"""The filters and tests of templates: Jinja's own, where they are bounded and print no Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jinja2 import Environment, filters
from jinja2.exceptions import TemplateRuntimeError

from queue_service.templates import values
from queue_service.templates.values import budget, charged, text

Functions = dict[str, Callable[..., Any]]

_FREE = ("abs", "count", "d", "default", "first", "float", "int", "last", "length")
_ON_LISTS = (
    *("dictsort", "groupby", "items", "list", "map", "max", "min", "reject", "rejectattr"),
    *("reverse", "select", "selectattr", "sort", "unique"),
)
_ON_TEXT = ("capitalize", "lower", "title", "trim", "upper", "wordcount")
_COPIES_A_CHARACTER = 64
"""To copy text costs far less than to work on it."""


def filters_for(jinja: Environment) -> Functions:
    own = jinja.filters
    listed: Functions = {
        **{name: own[name] for name in _ON_LISTS},
        **{name: _on_text(own[name]) for name in _ON_TEXT},
        "center": _on_text(_center),
        "format": lambda pattern, *args, **named: values.interpolate(text(pattern), named or args),
        "indent": _on_text(_indent),
        "join": partial(_join, jinja),
        "replace": values.replace,
        "round": _round,
        "string": text,
        "striptags": _on_text(_striptags),
        "sum": partial(_sum, jinja),
        "tojson": values.to_json,
        "truncate": _on_text(partial(filters.do_truncate, jinja)),
    }
    return {name: own[name] for name in _FREE} | {n: charged(f) for n, f in listed.items()}


def tests_for(jinja: Environment) -> Functions:
    # Jinja's own use %, which on text is a format with any width.
    arithmetic: Functions = {
        "divisibleby": lambda value, num: divmod(value, num)[1] == 0,
        "even": lambda value: divmod(value, 2)[1] == 0,
        "odd": lambda value: divmod(value, 2)[1] == 1,
    }
    own: Functions = dict(jinja.tests)  # type: ignore[arg-type]
    return own | arithmetic | {"in": charged(own["in"])}


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *arguments, **options: function(text(value), *arguments, **options)


def _join(jinja: Environment, items: Any, d: str = "", attribute: str | None = None) -> str:
    pick = filters.make_attrgetter(jinja, attribute)
    return values.join(map(pick, () if items is None else items), d)


def _sum(jinja: Environment, items: Any, attribute: str | None = None, start: float = 0) -> Any:
    # Only numbers: to add up lists takes the square of their count.
    return sum(map(filters.make_attrgetter(jinja, attribute), items), 0 + start)


def _striptags(value: str) -> str:
    # It copies the whole text for each tag.
    budget.handle(len(value) * value.count("<") // _COPIES_A_CHARACTER)
    return filters.do_striptags(value)


def _center(value: str, width: int = 80) -> str:
    budget.handle(width)
    return value.center(width)


def _indent(value: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    step = len(width) if isinstance(width, str) else width
    budget.handle(step * (len(value.splitlines()) + 2))
    return filters.do_indent(value, width, first, blank)


def _round(value: float, precision: int = 0, method: Any = "common") -> float:
    if abs(precision) > 100:
        raise TemplateRuntimeError("The precision of round is over the limit of 100")
    return filters.do_round(value, precision, method)
