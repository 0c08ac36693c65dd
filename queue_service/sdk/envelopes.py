"""Build and encode the envelope for a call to `submit`."""

import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from queue_service.protocol.envelope import NestedEnvelope, RefusedError, check_size
from queue_service.sdk.errors import InvalidRequestError, api_error
from queue_service.sdk.output_types import OutputType

Prompt = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]
"""One user message, a list of chat messages, or a whole envelope."""


class FreshKey(str):
    """An idempotency key that the SDK made up, and that no request can have yet."""

    __slots__ = ()


def build(
    prompt: Prompt | None, fields: Mapping[str, Any], output: OutputType | None = None
) -> dict[str, Any]:
    """The envelope always gets an idempotency key, so that a retry can't run the request twice."""
    envelope = merged(prompt, fields)
    return with_key(output.added_to(envelope) if output else envelope)


def merged(prompt: Prompt | None, fields: Mapping[str, Any]) -> dict[str, Any]:
    """Put a call's prompt and keywords together."""
    if is_table(prompt):
        raise TypeError(
            'A prompt can\'t be a table. Use client.run(table, prompt="… {{ COLUMN }}").'
        )
    if isinstance(fields.get("response_format"), type):
        raise TypeError("response_format takes a dict. Give the class as `output`.")
    if _is_numpy(prompt):
        prompt = without_numpy(prompt)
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
    return envelope


def is_table(value: object) -> bool:
    """Whether this is a data frame or a column of one. The SDK imports none of their libraries."""
    return hasattr(type(value), "columns") or hasattr(type(value), "__arrow_c_stream__")


def with_key(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("idempotency_key") is None:
        return fields | {"idempotency_key": FreshKey(secrets.token_hex(16))}
    return fields


def encode(envelope: Mapping[str, Any]) -> bytes:
    # Values that strict JSON forbids are sent anyway, so that the service's error names them.
    try:
        try:
            text = _to_json(envelope)
        except TypeError:
            text = _to_json(without_numpy(envelope))
        data = text.encode(errors="backslashreplace")
        check_size(len(data))
    except (TypeError, ValueError, RecursionError) as error:
        message = f"The request can't be written as JSON: {error}."
        raise InvalidRequestError(message, status_code=400, code="invalid_request") from None
    except RefusedError as error:
        raise api_error(error.http_status, str(error), error.code) from None
    return data


def without_numpy(value: Any) -> Any:
    """A copy with NumPy's scalars and arrays replaced by Python values."""
    if isinstance(value, Mapping):
        return {without_numpy(key): without_numpy(each) for key, each in value.items()}
    if isinstance(value, list | tuple) or (_is_numpy(value) and value.ndim):
        return [without_numpy(each) for each in value]
    if not _is_numpy(value):
        return value
    # `item` would turn a float32's 4.7 into 4.699999809265137, and a time into a bare number.
    if value.dtype.kind == "f":
        return float(str(value))
    return str(value) if value.dtype.kind in "mM" else value.item()


def _is_numpy(value: object) -> bool:
    """The SDK does not depend on NumPy, and so can't import its types."""
    return type(value).__module__ == "numpy" and hasattr(value, "ndim")


def _to_json(document: object) -> str:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":"))
