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

from queue_service.api.reads.lookup import StatusLookup, not_found
from queue_service.api.streaming.feeds import Feed
from queue_service.api.streaming.poller import FeedPoller
from queue_service.base import memory
from queue_service.base.event_loop import wait_for
from queue_service.protocol import ids
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import status_document
from queue_service.protocol.transcript import Transcript

MAX_STREAMS = 10_000
"""The most open streams on one API process."""
NEARLY_FULL = 0.9
RESERVED_STREAMS = 100
"""Once a process is nearly full, only tenants with at most this many streams may open more."""
MAX_TOKEN_STREAMS = 1000
"""Tokens are refused once a request has this many streams, so one token can't take them all."""
MAX_DELTA_BYTES = 16 << 10
KEEP_ALIVE_SECONDS = 15
TOO_MANY_STREAMS = "too_many_streams"


@dataclass(frozen=True, slots=True)
class StreamCursor:
    """How much text a follower has received. Its string form is the SSE event id."""

    length: int = 0
    checksum: int = 0

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"([0-9]{1,12})-([0-9a-f]{8})", text)
        return cls(int(match[1]), int(match[2], 16)) if match else None

    def __str__(self) -> str:
        return f"{self.length}-{self.checksum:08x}"

    def after(self, more: bytes | bytearray) -> "StreamCursor":
        return StreamCursor(self.length + len(more), zlib.crc32(more, self.checksum))

    def is_prefix_of(self, text: bytearray) -> bool:
        return self == START.after(text[: self.length]) and _is_boundary(text, self.length)


START = StreamCursor()


@dataclass(frozen=True, slots=True)
class StatusChange:
    """The request is pending, queued or running."""

    status: dict[str, Any]
    cursor: StreamCursor


@dataclass(frozen=True, slots=True)
class Delta:
    """More of the answer's text."""

    text: str
    cursor: StreamCursor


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
class KeepAlive:
    """Nothing has happened for `KEEP_ALIVE_SECONDS`."""


StreamEvent = StatusChange | Delta | Reset | Done | KeepAlive


class Streams:
    """Opens streams of events, within the limits on their number."""

    def __init__(self, poller: FeedPoller, lookup: StatusLookup) -> None:
        self._poller = poller
        self._lookup = lookup

    @asynccontextmanager
    async def follow(
        self,
        tenant: str,
        request_id: str,
        cursor: StreamCursor = START,
        *,
        seconds: float = float("inf"),
        has_token: bool = False,
        copies_answer: bool = False,
    ) -> AsyncIterator[AsyncIterator[StreamEvent]]:
        """Yield an iterator of the events after `cursor`. Entering raises what a status read would.

        The events end with `Done`, or without it after `seconds` or when the process stops. They
        raise `RefusedError` if the request is erased, or turns out never to have been accepted. Set
        `copies_answer` if the follower builds its own frames, to reserve memory for them.
        """
        if not ids.is_id(request_id):
            raise not_found(request_id)
        until = time.monotonic() + seconds
        with self._poller.watch(tenant, request_id) as feed:
            self._check_room(feed, has_token=has_token)
            await self._poller.catch_up(feed)
            if feed.status is None:
                await self._lookup.brief_status(tenant, request_id)
                # It may have been submitted since an earlier follower found it missing.
                feed.is_gone = False
                await self._poller.catch_up(feed)
            if feed.is_queued and not feed.position_updated_at:
                await self._poller.update_positions(feed)
            events = self._events(_Follower(feed, cursor), until, copies_answer=copies_answer)
            async with aclosing(events):
                yield events

    def _check_room(self, feed: Feed, *, has_token: bool) -> None:
        # The counts already include this stream.
        in_all, own = self._poller.count - 1, self._poller.counts[feed.tenant] - 1
        if in_all >= MAX_STREAMS:
            full = f"This API process has {MAX_STREAMS} streams open, the limit"
        elif in_all >= NEARLY_FULL * MAX_STREAMS and own > RESERVED_STREAMS:
            full = f"This API process is nearly full, and your tenant has {own} streams open on it"
        elif has_token and feed.followers > MAX_TOKEN_STREAMS:
            full = f"This request has {MAX_TOKEN_STREAMS} streams open, the limit"
        else:
            return
        raise RefusedError(TOO_MANY_STREAMS, f"{full}. Try again.", http_status=503)

    async def _events(
        self, follower: "_Follower", until: float, *, copies_answer: bool
    ) -> AsyncGenerator[StreamEvent]:
        feed = follower.feed
        while True:
            changed = feed.changed
            for event in follower.catch_up():
                while copies_answer and feed.has_ended and not await _reserve(feed.answer_bytes):
                    if self._poller.is_stopping or time.monotonic() >= until:
                        return
                    yield KeepAlive()
                yield event
                if isinstance(event, Done) or self._poller.is_stopping:
                    return
            if self._poller.is_stopping or (left := until - time.monotonic()) <= 0:
                return
            await wait_for(changed, min(left, KEEP_ALIVE_SECONDS))
            if not changed.is_set() and left > KEEP_ALIVE_SECONDS:
                yield KeepAlive()


def new_text(transcript: Transcript, event: StreamEvent) -> str:
    """The text that an event adds, for OpenAI's streams, which can't take any back.

    Raises `DivergedError` if an answer that started over does not repeat the text so far.
    """
    match event:
        case Delta(text):
            return transcript.add(text)
        case Reset():
            transcript.reset()
        case Done(status) if status["status"] == "succeeded":
            transcript.finish()
    return ""


async def _reserve(size: int) -> bool:
    """Try to reserve memory for an answer. On False the stream tries again rather than fail."""
    with suppress(memory.MemoryBudgetError):
        await memory.reserve("answer", size)
        return True
    await asyncio.sleep(1)
    return False


class _Follower:
    """One stream's progress through a feed.

    It holds a cursor and no text, so a slow client uses no memory and skips discarded text.
    """

    def __init__(self, feed: Feed, cursor: StreamCursor) -> None:
        self.feed = feed
        self._cursor = cursor
        self._pending = status_document(id=feed.id, status="pending")
        self._sent_status: dict[str, Any] | None = None
        self._checked: bytearray | None = None

    def catch_up(self) -> Iterator[StreamEvent]:
        """Yield the events that are due. The feed may change between any two of them."""
        return iter(self._next, None)

    def _next(self) -> StreamEvent | None:
        feed = self.feed
        if feed.is_gone:
            raise not_found(feed.id)
        status = feed.status or self._pending
        if not feed.has_ended and status is not self._sent_status:
            self._sent_status = status
            return StatusChange(status, self._cursor)
        if feed.has_ended and status["status"] != "succeeded":
            return Done(status, feed.encoded)
        if feed.text is not self._checked:
            self._checked = feed.text
            if not self._cursor.is_prefix_of(feed.text):
                self._cursor = START
                return Reset()
        if self._cursor.length < len(feed.text):
            return self._take(feed.text)
        return Done(status, feed.encoded) if feed.has_ended else None

    def _take(self, text: bytearray) -> Delta:
        end = self._cursor.length + MAX_DELTA_BYTES
        while not _is_boundary(text, end):
            end -= 1
        more = text[self._cursor.length : end]
        self._cursor = self._cursor.after(more)
        return Delta(more.decode(), self._cursor)


def _is_boundary(text: bytearray, index: int) -> bool:
    """Whether `index` falls between two UTF-8 characters."""
    return index >= len(text) or text[index] & 0xC0 != 0x80
