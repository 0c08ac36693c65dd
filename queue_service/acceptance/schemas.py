"""Refuse a request whose answer must follow a JSON schema that is not valid.

Regular expressions are left to the engine. Each has its own dialect, and one pattern can take half
a second to compile.
"""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import jsonschema_rs
import orjson

from queue_service.base import strict_json, wording
from queue_service.protocol import bodies, json_schemas
from queue_service.protocol.body_fields import Object
from queue_service.protocol.envelope import RefusedError

INVALID_SCHEMA = "invalid_schema"

# Engines take the keywords of every draft, whatever `$schema` says.
_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "https://json-schema.org/draft/2019-09/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
)
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_MAX_MESSAGE = 300
_MAX_REMEMBERED = 1024

_valid: set[bytes] = set()
"""The hashes of schemas that passed, since a job repeats one in every row."""


def check_schemas(url: str, body: Object, chat: Object) -> None:
    """`chat` is the body as the engine gets it, which differs for a Response."""
    if outputs := body.get("structured_outputs"):
        _check_constraints(outputs)
    for param, schema in _constraining(url, body, chat):
        digest = hashlib.sha256(orjson.dumps(schema)).digest()
        if digest in _valid:
            continue
        if problem := _find_problem(schema):
            message = f"{param}: is not a valid JSON Schema. {problem}"
            raise RefusedError(INVALID_SCHEMA, message, param=param)
        if len(_valid) >= _MAX_REMEMBERED:
            _valid.clear()
        _valid.add(digest)


def _check_constraints(outputs: Object) -> None:
    choices = outputs.get("choice")
    are_texts = isinstance(choices, list) and all(isinstance(each, str) for each in choices)
    rules = (
        ("choice", are_texts and choices, "a list of strings that is not empty"),
        ("regex", isinstance(outputs.get("regex"), str), "a string"),
        ("grammar", isinstance(outputs.get("grammar"), str), "a string"),
    )
    for key, is_valid, wanted in rules:
        if outputs.get(key) is not None and not is_valid:
            param = f"structured_outputs.{key}"
            raise RefusedError("invalid_request", f"{param}: must be {wanted}.", param=param)


def _constraining(url: str, body: Object, chat: Object) -> Iterator[tuple[str, Any]]:
    """Yield each schema with its path. A tool that the model may ignore is only shown to it."""
    is_response, form = url == bodies.RESPONSES, chat.get("response_format") or {}
    if form.get("type") == "json_schema" and form["json_schema"].get("schema") is not None:
        holder = "text.format" if is_response else "response_format.json_schema"
        yield f"{holder}.schema", form["json_schema"]["schema"]
    if (schema := (body.get("structured_outputs") or {}).get("json")) is not None:
        yield "structured_outputs.json", _parsed(schema) if isinstance(schema, str) else schema
    if not body.get("tools"):
        return
    forced = [function.get("name") for function in json_schemas.forced_functions(chat)]
    for index, tool in enumerate(body["tools"]):
        function = tool if is_response else json_schemas.function_of(tool)
        if function.get("name") in forced and function.get("parameters") is not None:
            holder = f"tools[{index}]" if is_response else f"tools[{index}].function"
            yield f"{holder}.parameters", function["parameters"]


def _parsed(text: str) -> Any:
    param = "structured_outputs.json"
    try:
        schema = strict_json.loads(text.encode())
    except strict_json.NotJsonError as error:
        raise RefusedError(INVALID_SCHEMA, f"{param}: {error}", param=param) from None
    if problem := strict_json.find_problem({"structured_outputs": {"json": schema}}):
        raise RefusedError(INVALID_SCHEMA, problem, param=param)
    return schema


def _find_problem(schema: Any) -> str | None:
    if not isinstance(schema, dict):
        return None if isinstance(schema, bool) else "It must be an object."
    errors = []
    for draft in _DRAFTS:
        try:
            _meta_schema(draft).validate(schema)
        except jsonschema_rs.ValidationError as error:
            errors.append(error)
        else:
            return _find_broken_reference(schema)
    return _describe(errors[0])


@functools.cache
def _meta_schema(draft: str) -> "jsonschema_rs.Validator":
    """The library has a copy of each, so nothing is fetched."""
    reference = {"$schema": draft, "$ref": draft}
    return jsonschema_rs.validator_for(reference, validate_formats=False, offline=True)


def _find_broken_reference(root: Object) -> str | None:
    parts = list(json_schemas.subschemas(root))
    if any("$id" in part or "id" in part for part in parts[1:]):
        return None  # Each of those parts has references of its own.
    references = (part["$ref"] for part in parts if isinstance(part.get("$ref"), str))
    # Anchors are rare, and each would take a search.
    for reference in dict.fromkeys(each for each in references if each.startswith("#/")):
        try:
            json_schemas.resolve(root, reference)
        except LookupError:
            return f"The `$ref` {wording.quoted(reference)} names nothing in it."
    return None


def _describe(error: jsonschema_rs.ValidationError) -> str:
    steps, message = error.instance_path, error.message
    if steps[-1:] == ["type"] and isinstance(error.instance, str):
        message = wording.unknown("type", error.instance, _TYPES).removesuffix(".")
    elif len(message) > _MAX_MESSAGE:
        # Keep both ends: the message starts with the value and ends with the rule.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    sentence = message if message.endswith("?") else f"{message}."
    return f"At {wording.path(steps)}: {sentence}" if steps else sentence
