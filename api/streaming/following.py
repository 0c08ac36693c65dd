"""Follow a request: its states, its text as the ledger gets it, and its end.

A follower's place is the length and the checksum of the text that it has had. So any API process
can tell whether the ledger's text still goes on from there, with no record of the follower, and
even once the parts have given way to the result. If it does not, the follower starts over.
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
"""On one API process."""
CROWDED = 0.9
MODEST_STREAMS = 100
"""Once a process is `CROWDED`, the rest is for tenants that hold no more than this."""
MAX_GUESTS = 1000
"""Followers of one request, past which a token lets no more in, so that it can't take them all."""
MAX_DELTA_BYTES = 16 << 10
QUIET_SECONDS = 15
TOO_MANY_STREAMS = "too_many_streams"


@dataclass(frozen=True, slots=True)
class Place:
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
    text: str
    place: Place


@dataclass(frozen=True, slots=True)
class Reset:
    """The text so far is void."""


@dataclass(frozen=True, slots=True)
class Done:
    status: dict[str, Any]
    encoded: dict[str, bytes]
    """Where the request's followers share what they make of `status`."""


@dataclass(frozen=True, slots=True)
class Quiet:
    """Nothing has happened for `QUIET_SECONDS`."""


Event = Moved | Text | Reset | Done | Quiet


class Following:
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
        """The events from `place` on. Entering raises what reading the status would.

        They end with `Done`, or without it after `seconds` or when the process stops. They raise
        `RefusedError` if the request is erased, or turns out never to have been accepted.
        `copies_answer` is for a follower that makes frames of its own, and so needs memory too.
        """
        if not ids.is_id(request_id):
            raise not_found(request_id)
        until = time.monotonic() + seconds
        with self._watchers.watch(tenant, request_id) as feed:
            self._check_room(feed, is_guest=is_guest)
            await self._watchers.catch_up(feed)
            if feed.status is None:
                await self._lookup.brief_status(tenant, request_id)
                # It may have been submitted since an earlier follower found that it never was.
                feed.is_gone = False
                await self._watchers.catch_up(feed)
            if feed.is_queued and not feed.placed_at:
                await self._watchers.place(feed)
            events = self._events(_Follower(feed, place), until, copies_answer=copies_answer)
            async with aclosing(events):
                yield events

    def _check_room(self, feed: Feed, *, is_guest: bool) -> None:
        # The counts include the stream that asks.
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
    """Whether there was room in time. The answer is there, so a stream does not give up on it."""
    with suppress(memory.OutOfRoomError):
        await memory.reserve("answer", size)
        return True
    await asyncio.sleep(1)
    return False


class _Follower:
    """It holds a place and no text, so a slow one costs nothing and skips what was discarded."""

    def __init__(self, feed: Feed, place: Place) -> None:
        self.feed = feed
        self._place = place
        self._pending = status_document(id=feed.id, status="pending")
        self._told: dict[str, Any] | None = None
        self._checked: bytearray | None = None

    def catch_up(self) -> Iterator[Event]:
        """The feed may change between any two events."""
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
    """Whether no character of some UTF-8 is cut there."""
    return index >= len(text) or text[index] & 0xC0 != 0x80
