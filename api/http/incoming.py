"""Read the body, the query and the headers of a call."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Any, NamedTuple, TypeVar

from fastapi import Header, Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from queue_service.api.http.connections import STALL_SECONDS
from queue_service.base import memory, strict_json, wording
from queue_service.base.validation import describe, locate
from queue_service.protocol import traceparent
from queue_service.protocol.envelope import RefusedError, check_size, parse_json
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.telemetry.tracing import TraceGroup

ModelT = TypeVar("ModelT", bound=BaseModel)

MAX_KEY_LENGTH = 500
KEY_DESCRIPTION = "Repeating the call with this key creates no duplicate."
IdempotencyKey = Annotated[
    str | None, Header(max_length=MAX_KEY_LENGTH, description=KEY_DESCRIPTION)
]


def header_bytes(header: str | None) -> bytes:
    """A header's original bytes. Starlette decodes Latin-1, but the same key in JSON is UTF-8."""
    return (header or "").encode("latin-1")


class Sender(NamedTuple):
    """What a call passes on to the requests that it creates."""

    key_id: str | None
    trace_group: TraceGroup


def sender_of(request: Request) -> Sender:
    """An invalid `traceparent` header is ignored."""
    parent = traceparent.parse(",".join(request.headers.getlist(traceparent.HEADER)))
    return Sender(request.auth.key_id, TraceGroup(parent))


async def read_body(request: Request) -> bytes:
    """Read the body within the size limit.

    The content type is ignored: `curl -d` sends a form's.
    """
    if (encoding := request.headers.get("content-encoding", "identity").lower()) != "identity":
        message = f"Content-Encoding {wording.quoted(encoding)} is not supported. Send plain JSON."
        raise RefusedError("invalid_request", message, http_status=415)
    check_size(length := int(request.headers.get("content-length", 0)))
    if 0 < length <= memory.SMALL_BYTES:
        return await request.body()
    await memory.reserve("body", length)
    body, chunks = bytearray(), request.stream()
    while chunk := await next_chunk(chunks):
        body += chunk
        check_size(len(body))
        if len(body) > max(length, memory.SMALL_BYTES):  # It has no Content-Length.
            is_medium = len(body) <= memory.MEDIUM_BYTES
            await memory.reserve("body", memory.MEDIUM_BYTES if is_medium else MAX_REQUEST_BYTES)
    memory.release("body", keep=len(body))
    return bytes(body)


async def next_chunk(chunks: AsyncIterator[bytes]) -> bytes:
    """The body's next chunk, or empty at its end. A client that stops sending gets a 408."""
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await anext(chunks, b"")
    except TimeoutError:
        message = f"Nothing of the upload arrived for {STALL_SECONDS} s."
        raise RefusedError("upload_stalled", message, http_status=408) from None


async def read_model(request: Request, model: type[ModelT]) -> ModelT:
    """Parse a JSON body into `model`, strictly: an ignored field could widen a bulk action."""
    if name := next(iter(request.query_params), None):
        message = f"{wording.quoted(name)} is in the query. This route reads only its JSON body."
        raise RefusedError("invalid_request", message, param=name)
    return await read_json(request, model)


async def read_json(request: Request, model: type[ModelT]) -> ModelT:
    """Parse a JSON body into `model`, whatever the query has."""
    body = await read_body(request)
    return check_document(model, parse_json(body) if body.strip() else {})


def check_document(model: type[ModelT], document: Any) -> ModelT:
    if not isinstance(document, dict):
        raise RefusedError("invalid_request", "The body must be a JSON object.")
    if problem := strict_json.find_problem(document):
        raise RefusedError("invalid_request", problem)
    return check_model(model, document)


def read_query(request: Request, model: type[ModelT], *, repeatable: str) -> ModelT:
    """Parse the query into `model`. Only the parameter `repeatable` may have several values."""
    document: dict[str, Any] = {}
    for name, value in request.query_params.multi_items():
        if name == repeatable:
            document.setdefault(name, []).append(value)
        elif document.setdefault(name, value) != value:
            message = f"{wording.quoted(name)} is given twice, and takes one value."
            raise RefusedError("invalid_request", message, param=name)
    return check_model(model, document)


def openapi_body(model: type[BaseModel], *, required: bool = True) -> dict[str, Any]:
    """The `openapi_extra` that documents the body of a route that parses it itself."""
    schema = model.model_json_schema(ref_template="{model}")
    content = {"application/json": {"schema": _inlined(schema, schema.pop("$defs", {}))}}
    return {"requestBody": {"required": required, "content": content}}


def _inlined(schema: Any, parts: dict[str, Any]) -> Any:
    """Inline each `$ref`. FastAPI never sees these models, so they aren't OpenAPI components."""
    if isinstance(schema, list):
        return [_inlined(member, parts) for member in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _inlined(parts[schema["$ref"]], parts)
    return {key: _inlined(value, parts) for key, value in schema.items()}


def check_model(model: type[ModelT], document: dict[str, Any]) -> ModelT:
    try:
        return model.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        param = wording.path(first["loc"][:1]) or None
        path, message = _path_of(first, document), describe(first | {"loc": ()}, document)
        raise RefusedError(
            "invalid_request", f"{path}: {message}" if path else message, param=param
        ) from None


def _path_of(error: ErrorDetails, document: dict[str, Any]) -> str:
    """Only an error inside a list's item gets indexes: a selector's lists are often one value."""
    if any(isinstance(step, int) for step in error["loc"][:-1]):
        return locate(error, document)
    return wording.path([step for step in error["loc"] if isinstance(step, str)])
