"""Convert a rendered value to the type that its request field expects."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import BaseModel

from queue_service.base import strict_json
from queue_service.protocol import bodies, scoring
from queue_service.protocol.envelope import FlatEnvelope, NestedEnvelope
from queue_service.templates.values import text

Schema = dict[str, Any]

SCORED = frozenset(name for names in scoring.SCORE_NAMES for name in names)
_TEXT_OR_LIST = {"stop", *SCORED}
"""Fields where a cell that holds a JSON list of texts stands for that list."""
_TEXT_FIELDS = {"prompt", "content", "text", "input"}
"""Fields where an empty value means empty text. In other fields it means unset."""


def types_at(steps: Sequence[str | int], url: object) -> frozenset[str]:
    """The JSON types allowed at a path in a request. Empty if any type is allowed."""
    models: list[type[BaseModel]] = [FlatEnvelope, NestedEnvelope]
    if steps[0] == "body" and len(steps) > 1:
        steps = steps[1:]
        named = [model for path, model in bodies.BODIES.items() if path == url]
        models = [*(named or bodies.BODIES.values())]
    return frozenset(
        kind for model in models for kind in _types(_schema(model), steps, _schema(model))
    ) - {"null"}


def fit(value: Any, name: str | int, types: frozenset[str]) -> Any:
    """Convert a value to the field's type if possible. Otherwise validation reports it later."""
    if not types:
        return value
    if value is None or value == "":
        return "" if name in _TEXT_FIELDS else None
    if "string" not in types or (name in _TEXT_OR_LIST and str(value).startswith('["')):
        return _parsed(value, types) if isinstance(value, str) else value
    if isinstance(value, list) and "array" in types and (name != "content" or _are_parts(value)):
        return value
    return value if isinstance(value, dict) and "object" in types else text(value)


def placeholder(source: str, name: str | int, types: frozenset[str]) -> Any:
    """A placeholder of the field's type, used to validate the rest of a template."""
    if not types or "string" in types:
        return "user" if name == "role" else source
    if name == "messages":
        return [{"role": "user", "content": source}]
    return {} if "object" in types else None


def _are_parts(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, dict) and "type" in item and ("text" in item or str(item["type"]) in item)
        for item in items
    )


def _parsed(cell: str, types: frozenset[str]) -> Any:
    if not (word := cell.strip()):
        return None
    if "boolean" in types and word.lower() in ("true", "false"):
        return word.lower() == "true"
    if not types.isdisjoint(("integer", "number")):
        for number in (int, float):
            with suppress(ValueError):
                return number(word)
    with suppress(ValueError):
        return strict_json.loads(word.encode())
    return cell


@cache
def _schema(model: type[BaseModel]) -> Schema:
    return model.model_json_schema()


def _types(schema: Any, steps: Sequence[str | int], root: Schema) -> Iterator[str]:
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from _types(root["$defs"][schema["$ref"].rpartition("/")[2]], steps, root)
    for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
        yield from _types(member, steps, root)
    if not steps:
        yield from [schema["type"]] if "type" in schema else []
    elif isinstance(steps[0], int):
        yield from _types(schema.get("items"), steps[1:], root)
    else:
        others = (schema.get("additionalProperties"), *schema.get("patternProperties", {}).values())
        yield from _types(schema.get("properties", {}).get(steps[0], others[-1]), steps[1:], root)
