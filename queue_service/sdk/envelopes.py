"""Build the envelope that a call to `submit` means."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from queue_service.envelope import NestedEnvelope, RefusedError, check_size
from queue_service.sdk.errors import InvalidRequestError, api_error

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""One user message, a list of chat messages, or a whole envelope."""


def build(prompt: Prompt | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Always with an idempotency key, so that a retry can't run the request twice."""
    if isinstance(prompt, Mapping):
        given = dict(prompt)
    elif isinstance(prompt, list | tuple):
        given = {"messages": list(prompt)}
    else:
        given = {} if prompt is None else {"prompt": prompt}
    envelope = {**fields, **given}
    if isinstance(body := envelope.get("body"), Mapping):
        # Beside a nested envelope, a keyword such as `model` can only be meant for its body.
        loose = [name for name in fields if name not in NestedEnvelope.model_fields]
        envelope["body"] = {name: envelope.pop(name) for name in loose} | dict(body)
    return with_key(envelope)


def with_key(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("idempotency_key") is None:
        return fields | {"idempotency_key": secrets.token_hex(16)}
    return fields


def encode(envelope: Mapping[str, Any]) -> bytes:
    # What strict JSON forbids is sent as it is, for the service to name.
    try:
        text = json.dumps(envelope, ensure_ascii=False, separators=(",", ":"))
        data = text.encode(errors="backslashreplace")
        check_size(len(data))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The request can't be written as JSON: {error}."
        raise InvalidRequestError(message, status_code=400, code="invalid_request") from None
    except RefusedError as error:
        raise api_error(error.http_status, str(error), error.code) from None
    return data
