"""Why a request that waits is not being run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from queue_service.protocol.status import Status
from queue_service.sdk.errors import PermissionDeniedError

REPORT_SECONDS = 5.0
"""How long nothing may happen before a command asks why."""


class Holdup(NamedTuple):
    reason: str = ""
    cannot_start: bool = False
    """Every replica of the model has failed."""


def holdup_of(waiting: Status, fleet: Callable[[], dict[str, Any]]) -> Holdup:
    paused = "It is paused; `queue-service pauses` says by what." if waiting.paused else ""
    try:
        model = next((m for m in fleet()["models"] if m["name"] == waiting.model), None)
    except PermissionDeniedError:
        model = None
    if model is None:
        return Holdup(paused)
    states = {replica["state"] for replica in model["replicas"]}
    return Holdup(model["blocked_reason"] or paused, states == {"failed"})
