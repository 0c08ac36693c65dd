"""The JSON schemas that a request asks its answer and its tool calls to fit."""

import functools
from typing import Any

import jsonschema_rs
import orjson

from queue_service.base import wording
from queue_service.protocol.envelope import RefusedError

INVALID_SCHEMA = "invalid_schema"

_ANY_OBJECT = {"type": "object"}
_MAX_MESSAGE = 300
_NEWER_FORMATS = ("uuid", "duration")
"""Schemas that name draft 7 use these too, though that draft does not have them."""


def asked_for(body: dict[str, Any]) -> bytes | None:
    """The schema as JSON, if there is one. One that is itself invalid is a `RefusedError`."""
    if (found := find(body)) is None:
        return None
    schema = found.encode() if isinstance(found, str) else orjson.dumps(found)
    if isinstance(complaint := _compile(schema), str):
        raise RefusedError(INVALID_SCHEMA, f"The JSON schema is not valid: {complaint}")
    return schema


def of_tools(body: dict[str, Any]) -> dict[str, bytes]:
    """The schema of each tool's arguments, by the tool's name.

    Engines only show a tool's schema to the model, and take one that is not valid. Such a tool
    takes any object.
    """
    schemas = {}
    for tool in map(function_of, [*(body.get("tools") or ()), *(body.get("functions") or ())]):
        schema = orjson.dumps(tool.get("parameters") or {})
        schemas[str(tool.get("name"))] = b"{}" if isinstance(_compile(schema), str) else schema
    return schemas


def function_of(holder: Any) -> dict[str, Any]:
    """The name and the rest of a tool, a call or a `tool_choice`. Only chat nests them."""
    inner = _within(holder, "function") or _within(holder, "custom") or holder
    return inner if isinstance(inner, dict) else {}


def misfit(answer: Any, schema: bytes) -> str | None:
    """Where and how an answer departs from a schema that `asked_for` or `of_tools` gave."""
    validator = _compile(schema)
    assert not isinstance(validator, str)
    try:
        validator.validate(answer)
    except ValueError as error:
        return _describe(error)
    return None


def find(body: dict[str, Any]) -> Any:
    """In chat's spelling, that of /v1/responses, or vLLM's own."""
    form = body.get("response_format") or _within(body.get("text"), "format")
    if (kind := _within(form, "type")) == "json_schema":
        schema = _within(form.get("json_schema", form), "schema")
        return {} if schema is None else schema
    outputs = body.get("structured_outputs")
    if kind == "json_object" or _within(outputs, "json_object"):
        return _ANY_OBJECT
    return _within(outputs, "json")


def _within(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, dict) else None


@functools.lru_cache(maxsize=128)
def _compile(encoded: bytes) -> "jsonschema_rs.Validator | str":
    """A validator that checks formats and fetches no `$ref`, or else the schema's fault."""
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
    place = wording.path(getattr(error, "instance_path", ()))
    message = getattr(error, "message", str(error))
    if len(message) > _MAX_MESSAGE:
        # It opens with the value, and closes with the rule.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    return f"{place}: {message}." if place else f"{message}."
