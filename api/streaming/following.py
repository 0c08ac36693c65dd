"""Produce a request's events: its status changes, its text as the ledger gets it, and its end.

A follower's cursor is the length and checksum of the text that it has received. With it, any API
process can check that the ledger's text continues that text. This needs no record of the follower,
and still works once the result has replaced the checkpoints. If the check fails, the follower gets
a `Reset` and starts over.
"""

import asyncio
import re
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

from queue_service.api.reads.lookup import Lookup, not_found
from queue_service.api.streaming.feeds import Feed
from queue_service.api.streaming.watchers import Watchers
from queue_service.base import memory
from queue_service.base.event_loop import wait_for
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import status_document

MAX_STREAMS = 10_000
"""The most open streams on one API process."""
CROWDED = 0.9
MODEST_STREAMS = 100
"""Once a process is nearly full, only tenants with at most this many streams may open more."""
MAX_GUESTS = 1000
"""Tokens are refused once a request has this many streams, so one token can't take them all."""
MAX_DELTA_BYTES = 16 << 10
QUIET_SECONDS = 15
TOO_MANY_STREAMS = "too_many_streams"


@dataclass(frozen=True, slots=True)
class Place:
    """How much text a follower has received. Its string form is the SSE event id."""

    length: int = 0
    checksum: int = 0

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"([0-9]{1,12})-([0-9a-f]{8})", text)
        return cls(int(match[1]), int(match[2], 16)) if match else None

    def __str__(self) -> str:
        return f"{self.length}-{self.checksum:08x}"

    def after(self, more: bytes | bytearray) -> "Place":
        return Place(self.length + len(more), zlib.crc32(more, self.checksum))

    def lies_in(self, text: bytearray) -> bool:
        return self == START.after(text[: self.length]) and _is_boundary(text, self.length)


START = Place()


@dataclass(frozen=True, slots=True)
class Moved:
    """The request is pending, queued or running."""

    status: dict[str, Any]
    place: Place


@dataclass(frozen=True, slots=True)
class Text:
    """More of the answer's text."""

    text: str
    place: Place


@dataclass(frozen=True, slots=True)
class Reset:
    """The answer started over, so the client must discard the text so far."""


@dataclass(frozen=True, slots=True)
class Done:
    """The request has ended."""

    status: dict[str, Any]
    encoded: dict[str, bytes]
    """A cache of encodings of `status`, shared by the request's followers."""


@dataclass(frozen=True, slots=True)
class Quiet:
    """Nothing has happened for `KEEP_ALIVE_SECONDS`."""


Event = Moved | Text | Reset | Done | Quiet


class Following:
    """Opens streams of events, within the limits on their number."""

    def __init__(self, watchers: Watchers, lookup: Lookup) -> None:
        self._watchers = watchers
        self._lookup = lookup

    @asynccontextmanager
    async def follow(
        self,
        tenant: str,
        request_id: str,
        place: Place = START,
        *,
        seconds: float = float("inf"),
        is_guest: bool = False,
        copies_answer: bool = False,
    ) -> AsyncIterator[AsyncIterator[Event]]:
        """Yield an iterator of the events after `cursor`. Entering raises what a status read would.

        The events end with `Done`, or without it after `seconds` or when the process stops. They
        raise `RefusedError` if the request is erased, or turns out never to have been accepted. Set
        `copies_answer` if the follower builds its own frames, to reserve memory for them.
        """
        if not ids.is_id(request_id):
            raise not_found(request_id)
        until = time.monotonic() + seconds
        with self._watchers.watch(tenant, request_id) as feed:
            self._check_room(feed, is_guest=is_guest)
            await self._watchers.catch_up(feed)
            if feed.status is None:
                await self._lookup.brief_status(tenant, request_id)
                # It may have been submitted since an earlier follower found it missing.
                feed.is_gone = False
                await self._watchers.catch_up(feed)
            if feed.is_queued and not feed.placed_at:
                await self._watchers.place(feed)
            events = self._events(_Follower(feed, place), until, copies_answer=copies_answer)
            async with aclosing(events):
                yield events

    def _check_room(self, feed: Feed, *, is_guest: bool) -> None:
        # The counts already include this stream.
        in_all, own = self._watchers.count - 1, self._watchers.counts[feed.tenant] - 1
        if in_all >= MAX_STREAMS:
            full = f"This API process has {MAX_STREAMS} streams open, the limit"
        elif in_all >= CROWDED * MAX_STREAMS and own > MODEST_STREAMS:
            full = f"This API process is nearly full, and your tenant has {own} streams open on it"
        elif is_guest and feed.followers > MAX_GUESTS:
            full = f"This request has {MAX_GUESTS} streams open, the limit"
        else:
            return
        raise RefusedError(TOO_MANY_STREAMS, f"{full}. Try again.", http_status=503)

    async def _events(
        self, follower: "_Follower", until: float, *, copies_answer: bool
    ) -> AsyncGenerator[Event]:
        feed = follower.feed
        while True:
            changed = feed.changed
            for event in follower.catch_up():
                while copies_answer and feed.has_ended and not await _reserve(feed.answer_bytes):
                    if self._watchers.dismissed or time.monotonic() >= until:
                        return
                    yield Quiet()
                yield event
                if isinstance(event, Done) or self._watchers.dismissed:
                    return
            if self._watchers.dismissed or (left := until - time.monotonic()) <= 0:
                return
            await wait_for(changed, min(left, QUIET_SECONDS))
            if not changed.is_set() and left > QUIET_SECONDS:
                yield Quiet()


async def _reserve(size: int) -> bool:
    """Try to reserve memory for an answer. On False the stream tries again rather than fail."""
    with suppress(memory.OutOfRoomError):
        await memory.reserve("answer", size)
        return True
    await asyncio.sleep(1)
    return False


class _Follower:
    """One stream's progress through a feed.

    It holds a cursor and no text, so a slow client uses no memory and skips discarded text.
    """

    def __init__(self, feed: Feed, place: Place) -> None:
        self.feed = feed
        self._place = place
        self._pending = status_document(id=feed.id, status="pending")
        self._told: dict[str, Any] | None = None
        self._checked: bytearray | None = None

    def catch_up(self) -> Iterator[Event]:
        """Yield the events that are due. The feed may change between any two of them."""
        return iter(self._next, None)

    def _next(self) -> Event | None:
        feed = self.feed
        if feed.is_gone:
            raise not_found(feed.id)
        status = feed.status or self._pending
        if not feed.has_ended and status is not self._told:
            self._told = status
            return Moved(status, self._place)
        if feed.has_ended and status["status"] != "succeeded":
            return Done(status, feed.encoded)
        if feed.text is not self._checked:
            self._checked = feed.text
            if not self._place.lies_in(feed.text):
                self._place = START
                return Reset()
        if self._place.length < len(feed.text):
            return self._take(feed.text)
        return Done(status, feed.encoded) if feed.has_ended else None

    def _take(self, text: bytearray) -> Text:
        end = self._place.length + MAX_DELTA_BYTES
        while not _is_boundary(text, end):
            end -= 1
        more = text[self._place.length : end]
        self._place = self._place.after(more)
        return Text(more.decode(), self._place)


def _is_boundary(text: bytearray, index: int) -> bool:
    """Whether `index` falls between two UTF-8 characters."""
    return index >= len(text) or text[index] & 0xC0 != 0x80
