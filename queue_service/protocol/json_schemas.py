"""Read JSON schemas, and the tools whose schemas constrain an answer."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from queue_service.protocol.body_fields import Object

_HOLD_SCHEMAS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
_HOLD_NAMED_SCHEMAS = {
    *("properties", "patternProperties", "$defs", "definitions"),
    *("dependentSchemas", "dependencies"),
}


def forced_functions(body: Object) -> list[Object]:
    """The functions of which a chat's answer must call one. Empty if it need not call any."""
    choice = body.get("tool_choice")
    functions = [function_of(tool) for tool in body.get("tools") or ()]
    if choice == "required":
        return [function for function in functions if function]
    name = function_of(choice).get("name")
    return [function for function in functions if name and function.get("name") == name]


def function_of(parent: Any) -> Object:
    """The `function` of a chat's tool or `tool_choice`, or an empty object."""
    function = parent.get("function") if isinstance(parent, dict) else None
    return function if isinstance(function, dict) else {}


def resolve(root: Any, reference: str) -> Any:
    """Return the part of a schema that a `$ref` names, or raise `LookupError`."""
    if reference == "#" or reference.startswith("#/"):
        return _follow(root, unquote(reference).split("/")[1:])
    for schema in subschemas(root):
        if reference in (schema.get("$id"), schema.get("id"), f"#{schema.get('$anchor')}"):
            return schema
    raise LookupError(reference)


def subschemas(schema: Any) -> Iterator[Object]:
    """Yield a schema and every schema inside it."""
    pending = [schema]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += each
        elif isinstance(each, dict):
            yield each
            for keyword, value in each.items():
                if keyword in _HOLD_SCHEMAS:
                    pending.append(value)
                elif keyword in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
                    pending += value.values()


def _follow(document: Any, steps: list[str]) -> Any:
    try:
        for step in steps:
            name = step.replace("~1", "/").replace("~0", "~")
            document = document[int(name) if isinstance(document, list) else name]
    except (TypeError, ValueError):
        raise LookupError(step) from None
    return document
