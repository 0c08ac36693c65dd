"""The sliding window of requests that `map` keeps submitted ahead of the results it has yielded."""

import math
import secrets
import time
from collections import deque
from collections.abc import Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from queue_service.base.backoff import backoff
from queue_service.protocol.failures import WORTH_WAITING
from queue_service.protocol.limits import MAX_ARRAY_ITEMS, MAX_REQUEST_BYTES
from queue_service.protocol.status import Failure, Status
from queue_service.protocol.traceparent import MAX_IN_ONE_TRACE
from queue_service.sdk import envelopes
from queue_service.sdk.calls import Operation
from queue_service.sdk.envelopes import Prompt
from queue_service.sdk.errors import APIError, ConflictError, NotFoundError, UnavailableError
from queue_service.sdk.operations import Operations, check_fingerprint
from queue_service.sdk.output_types import OutputType

DEFAULT_WINDOW = 10_000
"""Enough to fill a large fleet, and for the service to find the prompts that share a prefix."""
EXPIRING_WINDOW = 1000
"""The default once a prompt has `expires_in`, whose clock runs while it waits in the queue."""

GATHER_SECONDS = 0.1
"""Prompts from a slow source are sent this long after the last ones, however few they are."""

_FIRST_ARRAY_BYTES = 256 << 10
"""Arrays double from this size, so that the engines start while the rest is being sent."""
_LOOK_SHARE = 0.2
"""The most of its time that `map` spends looking for results that aren't ready."""
_READ_AHEAD, _LONGEST_GAP = 250, 16
_OFFER_SECONDS = 1
_SMALLEST_OFFER = 8


def check_prompts(prompts: object) -> None:
    """Refuse a string, dict or table, which would iterate as characters, keys or column names."""
    if isinstance(prompts, str | bytes | bytearray | memoryview | Mapping):
        kind = type(prompts).__name__
        raise TypeError(f"map takes many prompts, and got a {kind}. For one, use submit.")
    if hasattr(type(prompts), "columns"):
        raise TypeError(
            'map takes prompts, and got a table. Give one column, as in table["text"], '
            'or use client.run(table, prompt="… {{ COLUMN }}").'
        )


@dataclass(slots=True)
class _Slot:
    """One prompt in the window. It holds `data` until the service returns a `status`."""

    custom_id: object
    data: bytes = b""
    status: Status | None = None


class Window:
    """The requests that `map` has in flight.

    Add prompts while it `wants_more`, then take the `next_result`, until it is empty. Prompts that
    meet the tenant's backlog or rate limit are held back and sent again, and no more are wanted
    meanwhile. Earlier results are still returned.

    Results don't wait for the window to fill. After each array, those that are ready are returned,
    for as long as that array took to gather. So neither a slow source nor a slow consumer holds up
    the other.
    """

    def __init__(
        self,
        operations: Operations,
        size: int | None,
        fields: Mapping[str, Any],
        prompts: object,
        output: OutputType | None = None,
    ) -> None:
        if size is not None and size < 1:
            raise ValueError("window must be at least 1.")
        if "idempotency_key" in fields:
            raise TypeError("Each prompt needs its own idempotency_key: give envelopes as dicts.")
        self._operations = operations
        self._size = size or DEFAULT_WINDOW
        self._has_default_size = size is None
        self._fields = fields
        self._output = output
        self._job = secrets.token_hex(8)
        self._offer_items = self._array_items
        self._slots: deque[_Slot] = deque()
        self._unsent: deque[_Slot] = deque()
        self._unsent_bytes = 0
        self._array_bytes = _FIRST_ARRAY_BYTES
        self._sent = 0
        self._held_until: float | None = None
        # A source of unknown length may stall at any point, so its first prompt is sent at once.
        self._gathering_since = time.monotonic() if isinstance(prompts, Sized) else -math.inf
        self._next_look = -math.inf
        self._return_until = -math.inf
        self._has_result = False
        self._read_ahead_gap = self._turns_to_read_ahead = 1

    def __bool__(self) -> bool:
        return bool(self._slots)

    @property
    def _array_items(self) -> int:
        """The window is refilled by whole arrays, not one request at a time."""
        return min(max(self._size // 4, 1), MAX_ARRAY_ITEMS)

    @property
    def wants_more(self) -> bool:
        if self._has_result:
            return False
        needed = 1 if self._unsent else self._array_items
        return self._held_until is None and len(self._slots) + needed <= self._size

    def add(self, prompt: Prompt) -> Operation[None]:
        envelope = envelopes.build(prompt, self._fields, self._output)
        if self._has_default_size and envelope.get("expires_in") is not None:
            self._size = EXPIRING_WINDOW
        self._slots.append(slot := _Slot(envelope.get("custom_id")))
        try:
            slot.data = envelopes.encode(envelope)
        except APIError as error:
            slot.status = _refused(slot, error.code, str(error))
            return
        self._unsent.append(slot)
        self._unsent_bytes += len(slot.data)
        is_full = len(self._unsent) >= self._array_items or self._unsent_bytes >= self._array_bytes
        gathered_for = time.monotonic() - self._gathering_since
        if is_full or gathered_for >= GATHER_SECONDS:
            is_first = not self._sent
            yield from self._send()
            self._array_bytes = min(2 * self._array_bytes, MAX_REQUEST_BYTES)
            self._return_until = time.monotonic() + gathered_for
            self._has_result = not is_first and (yield from self._first_has_ended())
            self._gathering_since = time.monotonic()

    def next_result(self) -> Operation[Status]:
        result = yield from self._await_first()
        may_go_on = self._has_result and time.monotonic() < self._return_until
        self._has_result = may_go_on and (yield from self._first_has_ended())
        self._gathering_since = time.monotonic()
        return self._output.parse(result) if self._output else result

    def _first_has_ended(self) -> Operation[bool]:
        """Look at the oldest request, without waiting for it."""
        if not self._slots or (status := self._slots[0].status) is None:
            return False
        if status.ended or (began := time.monotonic()) < self._next_look:
            return status.ended
        try:
            with suppress(UnavailableError):
                latest = yield from self._operations.status(status.id, until=began)
                if latest.ended:
                    self._slots[0].status = check_fingerprint(latest, status.fingerprint)
                    return True
        except (NotFoundError, ConflictError):
            return True  # `_await_first` meets the same error, and reports it.
        self._next_look = began + (time.monotonic() - began) / _LOOK_SHARE
        return False

    def _await_first(self) -> Operation[Status]:
        if time.monotonic() >= (self._held_until or 0):
            yield from self._send()
        offers = 0
        while (status := self._slots[0].status) is None:
            if offers:
                yield backoff(offers, first=0.1, cap=2 * _OFFER_SECONDS)
            offers += 1
            yield from self._send()
        if not status.ended:
            yield from self._read_ahead()
        slot = self._slots.popleft()
        status = slot.status or status
        try:
            ended = status if status.ended else (yield from self._operations.wait(status.id, None))
            return check_fingerprint(ended, status.fingerprint)
        except (NotFoundError, ConflictError) as error:
            return _refused(slot, error.code, str(error)).model_copy(update={"id": status.id})

    def _read_ahead(self) -> Operation[None]:
        """Fetch the next results together. This is done less often while it finds few."""
        self._turns_to_read_ahead -= 1
        if self._turns_to_read_ahead > 0:
            return
        next_slots = islice(self._slots, _READ_AHEAD)
        slots = {s.status.id: s for s in next_slots if s.status and not s.status.ended}
        found: list[Status] = []
        # Any error comes again, and is reported, when that request is waited for.
        with suppress(APIError, UnavailableError):
            found = (yield from self._operations.results(list(slots))) if len(slots) > 1 else []
        for result in found:
            if submitted := slots[result.id].status:
                with suppress(ConflictError):
                    slots[result.id].status = check_fingerprint(result, submitted.fingerprint)
        self._read_ahead_gap = 1 if len(found) > 2 else min(2 * self._read_ahead_gap, _LONGEST_GAP)
        self._turns_to_read_ahead = self._read_ahead_gap

    def _send(self) -> Operation[None]:
        """Send the unsent prompts, until the service refuses some because of a limit."""
        self._held_until = None
        while self._unsent and self._held_until is None:
            array = self._take_array()
            encoded, is_traced = [slot.data for slot in array], self._sent < MAX_IN_ONE_TRACE
            outcomes = yield from self._operations.submit_array(
                encoded, job=self._job, is_traced=is_traced
            )
            self._sent += len(array)
            for slot, outcome in zip(array, outcomes, strict=True):
                self._settle(slot, outcome)
            held = [slot for slot in array if slot.status is None]
            self._unsent.extendleft(reversed(held))
            if held:
                self._held_until = time.monotonic() + _OFFER_SECONDS
                self._offer_items = max(2 * (len(array) - len(held)), _SMALLEST_OFFER)
            else:
                self._offer_items = min(2 * self._offer_items, self._array_items)

    def _take_array(self) -> list[_Slot]:
        array = [self._unsent.popleft()]
        size = len(array[0].data) + 2
        while self._unsent and len(array) < self._offer_items:
            if (size := size + len(self._unsent[0].data) + 1) > MAX_REQUEST_BYTES:
                break
            array.append(self._unsent.popleft())
        return array

    def _settle(self, slot: _Slot, outcome: dict[str, Any]) -> None:
        if "id" in outcome:
            slot.status = Status.model_validate(outcome)
        elif (error := outcome["error"])["code"] in WORTH_WAITING:
            return
        else:
            slot.status = _refused(slot, error["code"], error["message"])
        self._unsent_bytes -= len(slot.data)
        slot.data = b""


def _refused(slot: _Slot, code: str, message: str) -> Status:
    """A failed status that stands in for a request which the service does not have."""
    return Status(
        id="",
        status="failed",
        custom_id=slot.custom_id if isinstance(slot.custom_id, str) else None,
        error=Failure(code=code, message=message),
    )
