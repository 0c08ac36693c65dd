"""The filters and tests available in templates, adapted to respect limits and to print JSON."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial, wraps
from typing import Any

from jinja2 import Environment, Undefined, filters
from jinja2.exceptions import TemplateRuntimeError

from queue_service.templates import conversions, values
from queue_service.templates.conversions import (
    COMPARISONS,
    Cell,
    as_number,
    container,
    equal,
    is_plain_number,
)
from queue_service.templates.values import budget, charged, items_of, text

Functions = dict[str, Callable[..., Any]]

_ON_LISTS = ("groupby", "map", "reject", "rejectattr", "select", "selectattr", "unique")
_SORTING = ("max", "min", "sort")
_ON_TEXT = ("capitalize", "lower", "title", "trim", "upper", "wordcount")
_COMPARING_TESTS = {
    "eq": ("==", "eq", "equalto"),
    "ne": ("!=", "ne"),
    "gt": (">", "gt", "greaterthan"),
    "gteq": (">=", "ge"),
    "lt": ("<", "lt", "lessthan"),
    "lteq": ("<=", "le"),
    "in": ("in",),
}
_COPY_DISCOUNT = 64
"""How many copied characters are charged as one, since copying is much cheaper than processing."""


def filters_for(jinja: Environment) -> Functions:
    own = jinja.filters
    listed: Functions = {
        **{name: _on_list(own[name]) for name in _ON_LISTS},
        **{name: _sorting(own[name]) for name in _SORTING},
        **{name: _on_text(own[name]) for name in _ON_TEXT},
        "center": _on_text(_center),
        "dictsort": _dictsort,
        "float": conversions.to_float,
        "format": lambda pattern, *args, **named: values.interpolate(text(pattern), named or args),
        "indent": _on_text(_indent),
        "int": conversions.to_int,
        "items": lambda value: list(call_method(value, "items")),
        "join": partial(_join, jinja),
        "list": lambda value: list(container(value)),
        "replace": _on_text(values.replace),
        "reverse": lambda value: own["reverse"](container(value)),
        "round": _round,
        "string": text,
        "striptags": _on_text(_striptags),
        "sum": partial(_sum, jinja),
        "tojson": values.to_json,
        "truncate": _on_text(partial(filters.do_truncate, jinja)),
    }
    free: Functions = {
        **dict.fromkeys(("count", "length"), lambda value: len(container(value))),
        **dict.fromkeys(("d", "default"), _default),
        "abs": lambda value: abs(as_number(value)),
        "first": lambda value: filters.sync_do_first(jinja, container(value)),
        "last": lambda value: filters.do_last(jinja, container(value)),
    }
    return free | {name: charged(function) for name, function in listed.items()}


def tests_for(jinja: Environment) -> Functions:
    own: Functions = dict(jinja.tests)  # type: ignore[arg-type]
    return own | {
        **{name: COMPARISONS[sign] for sign, names in _COMPARING_TESTS.items() for name in names},
        **{name: _on_parsed_number(own[name]) for name in ("float", "integer", "number")},
        "divisibleby": lambda value, num: as_number(value) % as_number(num) == 0,
        "even": lambda value: as_number(value) % 2 == 0,
        "odd": lambda value: as_number(value) % 2 == 1,
        "false": partial(_is, False),
        "none": partial(_is, None),
        "true": partial(_is, True),
    }


def call_method(owner: Any, name: str, /, *arguments: Any, **options: Any) -> Any:
    if name in ("get", "items", "keys", "values"):
        owner = values.nested(owner)
    if name == "get" and isinstance(owner, Mapping) and arguments and arguments[0] not in owner:
        budget.handle(values.size(owner))
        key, *rest = arguments
        arguments = (next((other for other in owner if equal(key, other)), key), *rest)
    return _keep_cell(owner, values.call_method(owner, name, *arguments, **options))


def _keep_cell(original: Any, result: Any) -> Any:
    """Keep the result a `Cell` if the original was one, as after `trim` or `lower`."""
    return Cell(result) if isinstance(original, Cell) and isinstance(result, str) else result


def _on_text(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda value, *args, **named: _keep_cell(value, function(text(value), *args, **named))


def _on_list(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a Jinja filter that takes its context or environment before the list."""

    @wraps(function)
    def call(context: Any, items: Any, *args: Any, **named: Any) -> Any:
        return function(context, items_of(items), *args, **named)

    return call


def _sorting(function: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(function)

    @wraps(function)
    def call(jinja: Environment, value: Any, *args: Any, **named: Any) -> Any:
        items = list(items_of(value))
        attribute = signature.bind(jinja, items, *args, **named).arguments.get("attribute")
        keys = map(filters.make_multi_attrgetter(jinja, attribute), items)
        for column in zip(*keys, strict=True):
            conversions.check_sortable(column)
        return function(jinja, items, *args, **named)

    return call


def _dictsort(
    value: Any, case_sensitive: bool = False, by: Any = "key", reverse: bool = False
) -> Any:
    value = values.nested(value)
    conversions.check_sortable(value.values() if by == "value" else ())
    return filters.do_dictsort(value, case_sensitive, by, reverse)


def _default(value: Any, default_value: Any = "", boolean: bool = False) -> Any:
    """Unlike Jinja's own, it never replaces 0 or false, which are values."""
    if isinstance(value, Undefined):
        return default_value
    is_empty = (
        value in (None, [], {})
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and math.isnan(value))
    )
    return default_value if boolean and is_empty else value


def _is(constant: bool | None, value: Any) -> bool:
    return equal(value, constant) if isinstance(value, Cell) else value is constant


def _on_parsed_number(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: test(
        as_number(value) if isinstance(value, Cell) and is_plain_number(value) else value
    )


def _join(jinja: Environment, items: Any, d: str = "", attribute: str | None = None) -> str:
    return values.join(map(filters.make_attrgetter(jinja, attribute), items_of(items)), d)


def _sum(jinja: Environment, items: Any, attribute: str | None = None, start: float = 0) -> Any:
    picked = map(filters.make_attrgetter(jinja, attribute), items_of(items))
    return sum(map(as_number, picked), as_number(start))


def _striptags(value: str) -> str:
    # It copies the whole text for each tag.
    budget.handle(len(value) * value.count("<") // _COPY_DISCOUNT)
    # Jinja would take the middle of "1 < 2 and 3 > 2" for a tag.
    return filters.do_striptags(re.sub("<(?![A-Za-z/!?])", "&lt;", value))


def _center(value: str, width: int = 80) -> str:
    budget.handle(width)
    return value.center(width)


def _indent(value: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    step = len(width) if isinstance(width, str) else width
    budget.handle(step * (len(value.splitlines()) + 2))
    return filters.do_indent(value, width, first, blank)


def _round(value: Any, precision: int = 0, method: Any = "common") -> float:
    if abs(precision) > 100:
        raise TemplateRuntimeError("The precision of round is over the limit of 100")
    value = as_number(value)
    if method != "common" or isinstance(value, int):
        return filters.do_round(value, precision, method)
    # Python rounds 2.5 to the even 2, where a spreadsheet gives 3.
    halves_up = Context(prec=500, rounding=ROUND_HALF_UP)
    return float(halves_up.quantize(Decimal(str(value)), Decimal(1).scaleb(-precision)))
