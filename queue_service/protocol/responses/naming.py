"""Convert a request's id and state to those of a response."""

from typing import Any

from queue_service.protocol import ids

_PREFIX = "resp_"
_STATES = {
    "pending": "queued",
    "queued": "queued",
    "running": "in_progress",
    "failed": "failed",
    "expired": "failed",
    "cancelled": "cancelled",
}


def response_id(request_id: str) -> str:
    return _PREFIX + ids.to_uuid(request_id).hex


def request_id(response_id: str) -> str | None:
    """The request behind a response id, or None if the id is malformed."""
    found = ids.from_hex(response_id.removeprefix(_PREFIX))
    return found if response_id.startswith(_PREFIX) and ids.is_id(found) else None


def item_id(kind: str, request_id: str, index: int) -> str:
    return f"{kind}_{ids.to_uuid(request_id).hex}{index:04x}"


def state(status: dict[str, Any]) -> str:
    """A request that succeeded is `completed` or `incomplete`, as its result says."""
    found: str = _STATES.get(status["status"]) or status["response"]["status"]
    return found
