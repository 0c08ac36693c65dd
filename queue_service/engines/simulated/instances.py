"""Make up a JSON value that a schema accepts.

The keywords that describe a value are followed. Those that only exclude values, such as `not` and
the uniqueness of `oneOf`, are met by drawing again until a validator agrees.
"""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jsonschema_rs
import orjson

from queue_service.engines.simulated import scalars
from queue_service.engines.simulated.budget import MAX_STEPS, BudgetedRandom, NoMatchError
from queue_service.protocol import json_schemas
from queue_service.protocol.body_fields import Object

_TRIES = 64
_FULL_DEPTH, _MAX_DEPTH = 4, 48
"""Below the first, a value has only what is required, so that a recursive schema ends."""
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)
"""Raised on a schema that is invalid, or that has huge numbers."""
_TYPE_HINTS = {
    "object": ("properties", "required", "additionalProperties", "patternProperties"),
    "array": ("items", "prefixItems", "minItems", "contains"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}


def json_for(schema: Any, random: BudgetedRandom) -> str:
    """Return the value as JSON, or raise `NoMatchError`."""
    is_valid, sampler = _validator(orjson.dumps(schema)), _Sampler(schema, random)
    for _ in range(_TRIES):
        with suppress(NoMatchError, *_MALFORMED):
            text = orjson.dumps(sampler.value(schema, 0))
            if is_valid(orjson.loads(text)):
                return text.decode()
        sampler.share_of_optional = 0.5
    raise NoMatchError


@functools.lru_cache(maxsize=32)
def _validator(schema: bytes) -> Callable[[Any], bool]:
    try:
        return jsonschema_rs.validator_for(
            orjson.loads(schema), validate_formats=True, offline=True
        ).is_valid
    except (ValueError, jsonschema_rs.ReferencingError):
        # It may be in an older draft, or have a pattern in Python's dialect.
        return lambda _: True


class _Sampler:
    """Draws values for the parts of one schema."""

    def __init__(self, root: Any, random: BudgetedRandom) -> None:
        self.share_of_optional = 1.0
        self._root = root
        self._random = random

    def value(self, schema: Any, depth: int, hops: int = 0) -> Any:
        """`hops` counts the references and unions that were followed on the way here."""
        self._random.spend(1)
        if schema is False or depth + hops > 3 * _MAX_DEPTH:
            raise NoMatchError
        if schema is True:
            schema = {}
        for keyword in ("$ref", "allOf", "anyOf", "oneOf"):
            if keyword in schema:
                return self._combined(schema, keyword, depth, hops + 1)
        if "const" in schema:
            return schema["const"]
        if "enum" in schema:
            return self._random.choice(schema["enum"])
        return self._of_type(schema, depth, hops)

    def _combined(self, schema: Object, keyword: str, depth: int, hops: int) -> Any:
        rest, given = {k: v for k, v in schema.items() if k != keyword}, schema[keyword]
        if keyword in ("$ref", "allOf"):
            parts = [json_schemas.resolve(self._root, given)] if keyword == "$ref" else given
            return self.value(functools.reduce(_merge, parts, rest), depth, hops)
        branches = self._random.sample(given, len(given))
        if {"type": "string"} in branches and any(_types(b) == ["number"] for b in branches):
            # This is how pydantic describes a Decimal, whose string must hold a number.
            branches.sort(key=lambda branch: branch == {"type": "string"})
        if depth >= _FULL_DEPTH:
            branches.sort(key=lambda branch: b'"$ref"' in orjson.dumps(branch))
        for branch in branches:
            with suppress(NoMatchError):
                return self.value(_merge(rest, branch), depth, hops)
        raise NoMatchError

    def _of_type(self, schema: Object, depth: int, hops: int) -> Any:
        hinted = (kind for kind, hints in _TYPE_HINTS.items() if schema.keys() & hints)
        kind = self._random.choice(_types(schema) or [next(hinted, "string")])
        if kind in ("object", "array") and depth >= _MAX_DEPTH:
            raise NoMatchError
        match kind:
            case "object":
                return self._object(schema, depth + 1, hops)
            case "array":
                return self._array(schema, depth + 1, hops)
            case "integer" | "number":
                return scalars.number(schema, self._random, is_integer=kind == "integer")
            case "boolean":
                return self._random.random() < 0.5
            case "null":
                return None
        return scalars.string(schema, self._random)

    def _object(self, schema: Object, depth: int, hops: int) -> Object:
        properties, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        least, most = schema.get("minProperties", 0), schema.get("maxProperties", MAX_STEPS)
        found = {}
        spare = most - len(required)
        for name, part in (
            properties | {n: others for n in required if n not in properties}
        ).items():
            if name in required:
                found[name] = self.value(part, depth, hops)
            elif spare > 0 and (len(found) < least or self._wants_optional(depth)):
                with suppress(NoMatchError):
                    found[name], spare = self.value(part, depth, hops), spare - 1
        is_mapping = "properties" not in schema and not required
        wanted = self._count(least, most, depth) if is_mapping else least
        kinds = [({"pattern": p}, part) for p, part in schema.get("patternProperties", {}).items()]
        for _ in range(4 * int(wanted)):
            if len(found) >= wanted or (others is False and not kinds):
                break
            names, part = self._random.choice(kinds or [({}, others)])
            names = _merge(names, schema.get("propertyNames", {}))
            name = self.value(names, depth, hops) if names else scalars.word(self._random)
            if name in found and kinds:
                name += scalars.word(self._random)
            found.setdefault(str(name), self.value(part, depth, hops))
        return found

    def _array(self, schema: Object, depth: int, hops: int) -> list[Any]:
        leading, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):  # A tuple, before draft 2020-12.
            leading, rest = rest, schema.get("additionalItems", True)
        if "contains" in schema:
            needed = min(int(schema.get("minContains", 1)), MAX_STEPS)
            leading = [*leading, *[_merge(rest, schema["contains"])] * needed]
        least, most = schema.get("minItems", 0), schema.get("maxItems", MAX_STEPS)
        wanted = max(least, min(len(leading), most)) if leading else self._count(least, most, depth)
        self._random.spend(wanted)
        items: list[Any] = []
        for _ in range(16 * int(wanted)):
            if len(items) >= wanted:
                break
            item = self.value(
                leading[len(items)] if len(items) < len(leading) else rest, depth, hops
            )
            if schema.get("uniqueItems"):
                self._random.spend(len(items) / 64)
                if item in items:
                    continue
            items.append(item)
        return items

    def _wants_optional(self, depth: int) -> bool:
        return depth <= _FULL_DEPTH and self._random.random() < self.share_of_optional

    def _count(self, least: int, most: int, depth: int) -> int:
        usual = self._random.randint(1, 3 if depth <= 2 else 1) * self._wants_optional(depth)
        return min(max(least, usual), most)


def _types(schema: Any) -> list[str]:
    given = schema.get("type", []) if isinstance(schema, dict) else []
    return given if isinstance(given, list) else [given]


def _merge(first: Any, second: Any) -> Any:
    """A schema for the values that both accept. Where that is hard to say, the second wins."""
    if first is False or second is False:
        return False
    if first is True or second is True:
        return second if first is True else first
    both = first | second
    for keyword in (keyword for keyword in first if keyword in second):
        a, b = first[keyword], second[keyword]
        if keyword == "properties":
            both[keyword] = a | b | {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
        elif keyword in ("required", "allOf"):
            both[keyword] = [*a, *(each for each in b if each not in a)]
        elif keyword in ("$ref", "anyOf", "oneOf"):
            both["allOf"] = [*both.get("allOf", ()), {keyword: a}]
        elif keyword == "enum":
            both[keyword] = [each for each in a if each in b]
        elif keyword == "type":
            both[keyword] = _shared_types(_types(first), _types(second))
        elif keyword.startswith(("min", "exclusiveMin")):
            both[keyword] = max(a, b)
        elif keyword.startswith(("max", "exclusiveMax")):
            both[keyword] = min(a, b)
    return False if [] in (both.get("type"), both.get("enum")) else both


def _shared_types(first: list[str], second: list[str]) -> list[str]:
    a, b = ([*kinds, "integer"] if "number" in kinds else kinds for kinds in (first, second))
    return [kind for kind in a if kind in b]
