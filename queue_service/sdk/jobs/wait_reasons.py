"""Explain why a queued request is not running."""

from collections.abc import Callable
from typing import Any, NamedTuple

from queue_service.protocol.status import Status
from queue_service.sdk.errors import PermissionDeniedError

REPORT_SECONDS = 5.0
"""How long a command waits without progress before it looks for the reason."""


class WaitReason(NamedTuple):
    """Why a request is waiting. `reason` is empty if nothing is wrong."""

    reason: str = ""
    cannot_start: bool = False
    """Every replica of the model has failed."""


def diagnose(waiting: Status, fleet: Callable[[], dict[str, Any]]) -> WaitReason:
    """Look for a pause, or for a problem with the model if the key may read the fleet."""
    paused = waiting.paused_reason or ""
    try:
        model = next((m for m in fleet()["models"] if m["name"] == waiting.model), None)
    except PermissionDeniedError:
        model = None
    if model is None:
        return WaitReason(paused)
    states = {replica["state"] for replica in model["replicas"]}
    return WaitReason(paused or model["blocked_reason"] or "", states == {"failed"})
