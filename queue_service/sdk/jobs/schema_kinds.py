"""The column types that hold the answers to a JSON schema."""

from typing import Any

from queue_service.sdk.jobs.rows.kinds import MAX_DEPTH, MAX_FIELDS, Kind, ListOf, StructOf

_SCALARS: tuple[Kind, ...] = ("string", "integer", "number", "boolean")
_CONSTANTS = {str: "string", bool: "boolean", int: "integer", float: "number"}
_MAX_RULES = 2000
"""References let a small schema describe a vast type. What lies beyond this many is JSON text."""


def kind_of(schema: Any) -> Kind:
    return _Walk(schema).kind(schema, ())


def property_kinds(schema: Any) -> dict[str, Kind]:
    """The kind of each top-level property."""
    walk = _Walk(schema)
    return walk.properties(walk.resolved(schema), ())


class _Walk:
    """One pass over a schema's rules."""

    def __init__(self, schema: Any) -> None:
        self._schema = schema
        self._rules = 0

    def kind(self, given: Any, parents: tuple[Any, ...]) -> Kind:
        rule = self.resolved(given)
        self._rules += 1
        types = _types(rule)
        if scalar := next((kind for kind in _SCALARS if types == {kind}), None):
            return scalar
        if types == {"integer", "number"}:
            return "number"
        if rule in parents or len(parents) >= MAX_DEPTH or self._rules > _MAX_RULES:
            return "json"
        if types == {"array"} and isinstance(rule.get("items"), dict) and "prefixItems" not in rule:
            return ListOf(self.kind(rule["items"], (*parents, rule)))
        is_open = rule.get("additionalProperties") or rule.get("patternProperties")
        if types <= {"object"} and not is_open:
            fields = self.properties(rule, parents)
            return StructOf(tuple(fields.items())) if 0 < len(fields) <= MAX_FIELDS else "json"
        return "json"

    def properties(self, rule: dict[str, Any], parents: tuple[Any, ...]) -> dict[str, Kind]:
        if not isinstance(properties := rule.get("properties"), dict):
            return {}
        return {name: self.kind(inner, (*parents, rule)) for name, inner in properties.items()}

    def resolved(self, rule: Any) -> dict[str, Any]:
        """Look through a local `$ref`, and through the choice that makes a field optional."""
        for _ in range(MAX_DEPTH):
            if not isinstance(rule, dict):
                return {}
            rule = dict(rule)
            if (inner := self._referenced(rule) or _only_choice(rule)) is None:
                break
            rule = inner | rule
        return dict(rule)

    def _referenced(self, rule: dict[str, Any]) -> dict[str, Any] | None:
        """Remove the rule's `$ref`, and return what it points to."""
        start, *steps = str(rule.pop("$ref", "")).split("/")
        target = self._schema if start == "#" else None
        for step in steps:
            target = target.get(step) if isinstance(target, dict) else None
        return target if isinstance(target, dict) else None


def _only_choice(rule: dict[str, Any]) -> dict[str, Any] | None:
    """Remove the rule's alternatives if only one is not null, and return that one."""
    for key in ("anyOf", "oneOf", "allOf"):
        if isinstance(choices := rule.get(key), list):
            choices = [choice for choice in choices if choice != {"type": "null"}]
            if len(choices) == 1 and isinstance(choices[0], dict):
                del rule[key]
                return choices[0]
    return None


def _types(rule: dict[str, Any]) -> set[str]:
    constants = [rule["const"]] if "const" in rule else rule.get("enum")
    if isinstance(constants, list):
        return {_CONSTANTS.get(type(each), "other") for each in constants if each is not None}
    given = rule.get("type") or []
    return set(map(str, given if isinstance(given, list) else [given])) - {"null"}
