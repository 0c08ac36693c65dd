"""`output=`: ask for an answer of a Python type or a JSON schema, and parse it."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import orjson
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from queue_service.base.validation import describe
from queue_service.protocol import bodies
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import Failure, Status

T = TypeVar("T")

_EXAMPLES = "a pydantic model, a dataclass, a type such as list[str], or a JSON schema as a dict"
_SCHEMA_KEYS = ("type", "properties", "enum", "const", "anyOf", "oneOf", "allOf", "$ref")
_RIVALS = ("response_format", "structured_outputs")


class TypedStatus(Status, Generic[T]):
    """The status of a request that has an `output` type."""

    parsed: T
    """The first choice's answer, as that type. None if there is no answer, or it is a tool call."""


class OutputType:
    """The type that answers must have. The constructor raises `TypeError` if it can't be one."""

    def __init__(self, output: Any) -> None:
        # Imported here and below, to keep `import queue_service` quick.
        from queue_service.sdk.jobs import schemas

        self._adapter: TypeAdapter[Any] | None = None
        if isinstance(output, Mapping):
            schema = _given_schema(dict(output))
        else:
            self._adapter, schema = _adapt(output)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", str(schema.get("title") or "answer"))[:64]
        self._named = {"name": name, "schema": schema}
        try:
            self._schema = schemas.requested_schema(self.fields(bodies.CHAT)) or b"{}"
        except (RefusedError, TypeError) as error:
            raise TypeError(f"output: {error}") from None

    @classmethod
    def of(cls, output: Any) -> "OutputType | None":
        """None stands for no type. A class is only compiled once."""
        if output is None:
            return None
        return _of_class(output) if isinstance(output, type) else cls(output)

    def fields(self, url: str) -> dict[str, Any]:
        """The fields with which a body for this endpoint asks for the type."""
        if url == bodies.RESPONSES:
            return {"text": {"format": {"type": "json_schema", **self._named}}}
        if url not in (bodies.CHAT, bodies.COMPLETIONS):
            raise TypeError(f"output is the type of a text answer, and {url} gives none.")
        return {"response_format": {"type": "json_schema", "json_schema": self._named}}

    def added_to(self, envelope: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of the envelope that asks for the type."""
        is_nested = isinstance(envelope.get("body"), Mapping)
        body = dict(envelope["body"] if is_nested else envelope)
        added = self.fields(envelope.get("url", bodies.CHAT))
        text = dict(body["text"]) if isinstance(body.get("text"), Mapping) else {}
        rivals = [name for name in _RIVALS if body.get(name)] + ["text"] * ("format" in text)
        if rivals:
            raise TypeError(f"output and {rivals[0]} both set the answer's format. Give only one.")
        body |= {"text": text | added["text"]} if "text" in added else added
        return {**envelope, "body": body} if is_nested else body

    def parse(self, status: Status) -> TypedStatus[Any]:
        """Add `parsed`. As in a table, an answer that doesn't fit makes the status `failed`."""
        from queue_service.sdk.jobs import outcomes

        changes: dict[str, Any] = {"parsed": None}
        if status.status == "succeeded":
            # A Python type is the judge of its own values, such as a time without a zone.
            schema = b"{}" if self._adapter else self._schema
            try:
                reply = next(iter(outcomes.replies_in(status.response or {})), outcomes.Reply())
                if not reply.tool_calls:
                    value = outcomes.checked_answer(reply, {}, schema)
                    changes["parsed"] = self._validate(value)
            except outcomes.BadAnswerError as error:
                failure = Failure(code=error.code, message=str(error))
                changes |= {"status": "failed", "error": failure}
        return TypedStatus.model_construct(**dict(status) | changes)

    def as_cell(self, answer: Any) -> Any:
        """Run the type's validators on a row's answer, and return it with their changes as JSON."""
        from queue_service.sdk.jobs import schemas

        if self._adapter is None:
            return answer
        value = self._adapter.dump_python(
            self._validate(answer), mode="json", by_alias=True, warnings=False
        )
        # The columns have the schema's names and types, which a custom serializer may not keep.
        return answer if value == answer or schemas.validation_error(value, self._schema) else value

    def _validate(self, value: Any) -> Any:
        from queue_service.sdk.jobs.outcomes import BadAnswerError

        try:
            # As JSON, because a strict model accepts a date or an enum from text only there.
            return self._adapter.validate_json(orjson.dumps(value)) if self._adapter else value
        except ValidationError as error:
            cause = describe(error.errors(include_url=False)[0], value)
            raise BadAnswerError(f"The answer doesn't fit the output type: {cause}") from None


@functools.lru_cache(maxsize=128)
def _of_class(output: type) -> OutputType:
    return OutputType(output)


class _ClosedObjects(GenerateJsonSchema):
    """Forbids keys that the type would drop, since a model can go on inventing them for ever."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        generated = super().generate_inner(schema)
        if schema["type"] in ("model", "dataclass", "typed-dict"):
            target = self.resolve_ref_schema(generated)
            if "properties" in target:
                target.setdefault("additionalProperties", False)
        return generated


def _adapt(output: Any) -> tuple[TypeAdapter[Any], dict[str, Any]]:
    if isinstance(output, str | bytes | list | tuple | set) or hasattr(output, "__fspath__"):
        raise TypeError(f"output is the answer's type: {_EXAMPLES}. It is not {output!r}.")
    if hasattr(type(output), "model_fields"):
        raise TypeError(f"output takes the class {type(output).__name__}, and got an instance.")
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(output)
        return adapter, adapter.json_schema(schema_generator=_ClosedObjects)
    except PydanticUserError as error:
        cause = error.message.partition("\n")[0]
        raise TypeError(f"output must be {_EXAMPLES}. {cause}") from None


def _given_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema ignores unknown keys, so `{"sentiment": "string"}` would allow any answer."""
    if schema.keys().isdisjoint(_SCHEMA_KEYS):
        raise TypeError(
            'output is a dict, but not a JSON schema such as {"type": "object", "properties": {…}}.'
        )
    return schema
