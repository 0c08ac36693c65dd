"""The JSON schema that a request asks its answer to fit."""

import functools
from typing import TYPE_CHECKING, Any

import orjson

from queue_service import wording
from queue_service.envelope import RefusedError

if TYPE_CHECKING:
    from jsonschema.exceptions import SchemaError, ValidationError
    from jsonschema.protocols import Validator

INVALID_SCHEMA = "invalid_schema"

_ANY_OBJECT = {"type": "object"}
_MAX_MESSAGE = 300


def asked_for(body: dict[str, Any]) -> bytes | None:
    """The schema as JSON, if there is one. One that is itself invalid is a `RefusedError`."""
    if (found := find(body)) is None:
        return None
    schema = found.encode() if isinstance(found, str) else orjson.dumps(found)
    if isinstance(complaint := _compile(schema), str):
        raise RefusedError(INVALID_SCHEMA, f"The JSON schema is not valid: {complaint}")
    return schema


def misfit(answer: Any, schema: bytes) -> str | None:
    """Where and how an answer departs from a schema that `asked_for` gave."""
    from jsonschema.exceptions import best_match

    validator = _compile(schema)
    assert not isinstance(validator, str)
    try:
        error = best_match(validator.iter_errors(answer))
    except Exception as failure:
        # The library raises whatever Python can at an odd schema, which is this row's fault alone.
        return f"it can't be checked ({type(failure).__name__})."
    return None if error is None else _describe(error)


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
def _compile(encoded: bytes) -> "Validator | str":
    # Late, since most jobs have no schema.
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    try:
        schema = orjson.loads(encoded)
        kind: Any = Draft202012Validator
        if isinstance(_within(schema, "$schema"), str):
            kind = validators.validator_for(schema, default=kind)
        kind.check_schema(schema)
        # An empty registry fetches nothing, where the default would follow a $ref to any URL.
        registry: Registry[Any] = Registry()
        root = DRAFT202012.detect(schema).create_resource(schema)
        _check_references(root, registry.resolver_with_root(root), kind)
    except SchemaError as error:
        return _describe(error)
    except Unresolvable as error:
        return f"the $ref {wording.quoted(error.ref)} is not in it, and none is fetched."
    except Exception as error:
        return f"it can't be checked ({type(error).__name__}: {str(error)[:_MAX_MESSAGE]})."
    validator: Validator = kind(schema, registry=registry)
    return validator


def _check_references(resource: Any, resolver: Any, kind: Any) -> None:
    if isinstance(reference := _within(resource.contents, "$ref"), str):
        target = resolver.lookup(reference).contents
        # The check of the whole passes over keys that it doesn't know, such as `components`.
        if not reference.startswith(("#/$defs/", "#/definitions/")):
            kind.check_schema(target)
    for part in resource.subresources():
        _check_references(part, resolver.in_subresource(part), kind)


def _describe(error: "SchemaError | ValidationError") -> str:
    place = wording.path(list(error.absolute_path))
    message = error.message
    if len(message) > _MAX_MESSAGE:
        # It opens with the value, and closes with the rule.
        message = f"{message[: _MAX_MESSAGE // 2]}…{message[-_MAX_MESSAGE // 2 :]}"
    return f"{place}: {message}." if place else f"{message}."
