"""The JSON schemas that a request sets for its answer and its tool calls."""

import functools
from contextlib import suppress
from typing import Any

import jsonschema_rs
import orjson

from queue_service.base import wording
from queue_service.protocol.envelope import RefusedError

INVALID_SCHEMA = "invalid_schema"

_ANY_OBJECT = {"type": "object"}
_MAX_MESSAGE = 300
_NEWER_FORMATS = ("uuid", "duration")
"""Formats that draft 7 lacks, but that schemas which declare it use anyway."""


def requested_schema(body: dict[str, Any]) -> bytes | None:
    """Return the answer's schema as JSON, if any. Raises `RefusedError` if it is invalid."""
    if (found := find(body)) is None:
        return None
    schema = found.encode() if isinstance(found, str) else orjson.dumps(found)
    if isinstance(problem := _compile(schema), str):
        raise RefusedError(INVALID_SCHEMA, f"The JSON schema is not valid: {problem}")
    return schema


def parse_text_schema(body: dict[str, Any]) -> None:
    """Replace a schema that is JSON text, as a table's cell holds it, with its value."""
    form = _format(body)
    holder = _within(form, "json_schema") or form
    if isinstance(text := _within(holder, "schema"), str):
        with suppress(orjson.JSONDecodeError):  # `requested_schema` reports this.
            holder["schema"] = orjson.loads(text)


def of_tools(body: dict[str, Any]) -> dict[str, bytes]:
    """Return the schema of each tool's arguments, by tool name.

    Engines only show a tool's schema to the model, so they accept an invalid one. Such a tool
    accepts any object.
    """
    schemas = {}
    for tool in map(function_of, [*(body.get("tools") or ()), *(body.get("functions") or ())]):
        schema = orjson.dumps(tool.get("parameters") or {})
        schemas[str(tool.get("name"))] = b"{}" if isinstance(_compile(schema), str) else schema
    return schemas


def function_of(parent: Any) -> dict[str, Any]:
    """The function object of a tool, a call or a `tool_choice`. Only chat nests it."""
    inner = _within(parent, "function") or _within(parent, "custom") or parent
    return inner if isinstance(inner, dict) else {}


def validation_error(answer: Any, schema: bytes) -> str | None:
    """Describe how an answer violates a schema from `requested_schema` or `of_tools`, if any."""
    validator = _compile(schema)
    assert not isinstance(validator, str)
    try:
        validator.validate(answer)
    except ValueError as error:
        return _describe(error)
    return None


def find(body: dict[str, Any]) -> Any:
    """Find the schema where chat, /v1/responses or vLLM's own options put it."""
    form = _format(body)
    if (kind := _within(form, "type")) == "json_schema":
        schema = _within(form.get("json_schema", form), "schema")
        return {} if schema is None else schema
    outputs = body.get("structured_outputs")
    if kind == "json_object" or _within(outputs, "json_object"):
        return _ANY_OBJECT
    return _within(outputs, "json")


def _format(body: dict[str, Any]) -> Any:
    return body.get("response_format") or _within(body.get("text"), "format")


def _within(parent: Any, key: str) -> Any:
    return parent.get(key) if isinstance(parent, dict) else None


@functools.lru_cache(maxsize=128)
def _compile(encoded: bytes) -> "jsonschema_rs.Validator | str":
    """Return a validator that checks formats and fetches no `$ref`, or the schema's error."""
    formats = {
        name: jsonschema_rs.validator_for({"format": name}, validate_formats=True).is_valid
        for name in _NEWER_FORMATS
    }
    try:
        return jsonschema_rs.validator_for(
            orjson.loads(encoded), formats={**formats}, validate_formats=True, offline=True
        )
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        return _describe(error)


def _describe(error: Exception) -> str:
    path = wording.path(getattr(error, "instance_path", ()))
    message = getattr(error, "message", str(error))
    if len(message) > _MAX_MESSAGE:
        # Keep both ends: the message starts with the value and ends with the rule.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    return f"{path}: {message}." if path else f"{message}."
