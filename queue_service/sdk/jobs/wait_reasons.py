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
        model = _model_of(waiting, fleet()["models"])
    except PermissionDeniedError:
        model = None
    if model is None:
        return WaitReason(paused)
    states = {replica["state"] for replica in model["replicas"]}
    # An adapter that was just added has no replica until the model's new version starts.
    rollout_error = model["name"] != waiting.model and model["rollout_error"]
    return WaitReason(
        paused or rollout_error or model["blocked_reason"] or "", states == {"failed"}
    )


def _model_of(waiting: Status, models: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The fleet lists no adapters, so for one, find the only model that has the tenant's work."""
    found = [model for model in models if model["name"] == waiting.model]
    if not found and waiting.status == "queued":
        found = [m for m in models if any(t["tenant"] == waiting.tenant for t in m["tenants"])]
    return found[0] if len(found) == 1 else None
