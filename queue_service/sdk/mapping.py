"""The window of requests that `map` keeps submitted ahead of the results that it has given."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from queue_service.limits import MAX_ARRAY_ITEMS, MAX_REQUEST_BYTES
from queue_service.sdk import envelopes
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.errors import APIError
from queue_service.sdk.operations import Operation, Operations
from queue_service.status import Failure, Status


def check_prompts(prompts: object) -> None:
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError("map takes many prompts. For one, use submit.")


class Window:
    """Add prompts while it `wants_more`, then take the `next_result`, until it is empty."""

    def __init__(self, operations: Operations, size: int, fields: Mapping[str, Any]) -> None:
        if size < 1:
            raise ValueError("window must be at least 1.")
        if "idempotency_key" in fields:
            raise TypeError("Each prompt needs its own idempotency_key: give envelopes as dicts.")
        self._operations = operations
        self._size = size
        self._fields = fields
        # Refilled an array at a time, not a request at a time.
        self._array_items = min(max(size // 4, 1), MAX_ARRAY_ITEMS)
        self._unsent: list[tuple[Mapping[str, Any], bytes]] = []
        self._unsent_bytes = 0
        self._sent: deque[Status] = deque()

    def __bool__(self) -> bool:
        return bool(self._unsent or self._sent)

    @property
    def wants_more(self) -> bool:
        return bool(self._unsent) or len(self._sent) + self._array_items <= self._size

    def add(self, prompt: Prompt) -> Operation[None]:
        envelope = envelopes.build(prompt, self._fields)
        try:
            data = envelopes.encode(envelope)
        except APIError as error:
            yield from self._send()
            self._sent.append(_refused(envelope, error.code, str(error)))
            return
        if self._unsent_bytes + len(data) + 2 > MAX_REQUEST_BYTES:
            yield from self._send()
        self._unsent.append((envelope, data))
        self._unsent_bytes += len(data) + 1
        if len(self._unsent) >= self._array_items:
            yield from self._send()

    def next_result(self) -> Operation[Status]:
        yield from self._send()
        status = self._sent.popleft()
        return status if status.ended else (yield from self._operations.wait(status.id, None))

    def _send(self) -> Operation[None]:
        unsent, self._unsent, self._unsent_bytes = self._unsent, [], 0
        if not unsent:
            return
        outcomes = yield from self._operations.submit_array([data for _, data in unsent])
        for (envelope, _), outcome in zip(unsent, outcomes, strict=True):
            if "id" in outcome:
                self._sent.append(Status.model_validate(outcome))
            else:
                error = outcome["error"]
                self._sent.append(_refused(envelope, error["code"], error["message"]))


def _refused(envelope: Mapping[str, Any], code: str, message: str) -> Status:
    """Stands in for a request that was never accepted, and so has no id."""
    custom_id = envelope.get("custom_id")
    return Status(
        id="",
        status="failed",
        custom_id=custom_id if isinstance(custom_id, str) else None,
        error=Failure(code=code, message=message),
    )
