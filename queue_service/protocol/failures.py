"""Map a failed request's error code to OpenAI's HTTP status and error body."""

from typing import Any

QUEUE_FULL = "queue_full"
RATE_LIMITED = "rate_limit_exceeded"
BUDGET_SPENT = "insufficient_quota"
WORTH_WAITING = (QUEUE_FULL, RATE_LIMITED)
"""The refusals of a submit that pass by themselves, and soon."""

_HTTP_STATUSES = {
    "model_not_found": 404,
    "request_too_large": 413,
    "engine_error": 500,
    "engine_crashed": 500,
}


def http_status(code: str) -> int:
    """The status for a failed request's `error.code`. An engine's own codes count as 400."""
    return _HTTP_STATUSES.get(code, 400)


def error_body(code: str, message: str) -> dict[str, Any]:
    kind = "server_error" if http_status(code) >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}
