"""A request's failure as OpenAI would have answered it."""

from typing import Any

QUEUE_FULL = "queue_full"

_HTTP_STATUSES = {
    "model_not_found": 404,
    "request_too_large": 413,
    "engine_error": 500,
    "engine_crashed": 500,
}


def http_status(code: str) -> int:
    """For the `error.code` of a request that is `failed`. An engine's own codes are refusals."""
    return _HTTP_STATUSES.get(code, 400)


def error_body(code: str, message: str) -> dict[str, Any]:
    kind = "server_error" if http_status(code) >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
