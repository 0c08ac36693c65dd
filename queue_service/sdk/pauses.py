"""The operations on pauses."""

from typing import TypedDict

from queue_service.protocol.pauses import Pause, Resumption
from queue_service.sdk.calls import Operation
from queue_service.sdk.operations import Operations


class PauseScope(TypedDict, total=False):
    """The keywords that say which work a pause holds."""

    tenant: str
    model: str
    source: str
    batch: str
    all: bool


def pause(operations: Operations, names: PauseScope) -> Operation[Pause]:
    return Pause.model_validate((yield from operations.post("/v1/pause", names)))


def resume(operations: Operations, names: PauseScope) -> Operation[Resumption]:
    return Resumption.model_validate((yield from operations.post("/v1/resume", names)))


def list_pauses(operations: Operations) -> Operation[list[Pause]]:
    document = yield from operations.get("/v1/pauses")
    return [Pause.model_validate(item) for item in document["data"]]
