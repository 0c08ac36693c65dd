"""An API process's copy of one request's status and text, shared by all streams of it."""

import asyncio
import codecs
from typing import Any

from queue_service.base.memory import Reservations
from queue_service.ledger.queue import watches
from queue_service.ledger.queue.watches import OutputCursor, OutputUpdate
from queue_service.protocol.status import END_STATES

_Decoder = codecs.getincrementaldecoder("utf-16-le")


class Feed:
    """One request's status and text. `FeedPoller` updates it, and streams wait on `changed`."""

    def __init__(self, tenant: str, request_id: str, reservations: Reservations) -> None:
        self.tenant = tenant
        self.id = request_id
        self.followers = 0
        self.reservations = reservations
        """The memory reserved for a large answer, held until the last follower leaves."""
        self.answer_bytes = 0
        self.loading: asyncio.Task[Exception | None] | None = None
        """The task that is loading a large answer. Its result is the outage, if one stopped it."""
        self.seq: int | None = None
        self.status: dict[str, Any] | None = None
        """None while the ledger lacks the request."""
        self.encoded: dict[str, bytes] = {}
        """Cached encodings of `status`, by name. Followers share them, as they may be megabytes."""
        self.is_gone = False
        """Whether it was erased, or is known never to have been accepted."""
        self.text = bytearray()
        """The answer so far, in UTF-8. It is append-only: a restarted answer gets a new array."""
        self.changed = asyncio.Event()
        """Set at the next change, and then replaced."""
        self.position_updated_at = 0.0
        """When its position in the queue was last looked up."""
        self._last_part = 0
        self._decoder = _Decoder("replace")

    @property
    def has_ended(self) -> bool:
        return self.status is not None and self.status["status"] in END_STATES

    @property
    def is_queued(self) -> bool:
        return self.status is not None and self.status["status"] == "queued"

    @property
    def seen(self) -> OutputCursor:
        return OutputCursor(self.tenant, self.id, self.stage, self._last_part)

    @property
    def stage(self) -> int:
        if self.status is None:
            return watches.ABSENT
        if self.has_ended:
            return watches.ENDED
        is_running = self.status["status"] == "running"
        return watches.stage_of(attempts=self.status["attempts"], is_running=is_running)

    def extend(self, news: OutputUpdate) -> None:
        if news.part is None or news.text is None:
            return
        if news.is_whole:
            self.text, self._decoder = bytearray(), _Decoder("replace")
        # As in the final result, join surrogate pairs and replace a lone surrogate by U+FFFD.
        self.text += self._decoder.decode(news.text.encode("utf-16-le", "surrogatepass")).encode()
        self._last_part = news.part
        self.wake()

    def update(self, status: dict[str, Any]) -> None:
        if status == self.status:
            return
        self.status, self.encoded, self.is_gone = status, {}, False
        if status["status"] == "succeeded":
            self.text = bytearray((status["text"] or "").encode())
        self.wake()

    def mark_gone(self) -> None:
        self.status, self.is_gone, self.text, self._last_part = None, True, bytearray(), 0
        self.wake()

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()
