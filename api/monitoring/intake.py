"""Measure intake's lag on each topic, and detect partitions that are stuck."""

import asyncio
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from queue_service.api.monitoring.schemas import IntakeState, TopicIntake
from queue_service.base.event_loop import every
from queue_service.kafka.errors import KafkaUnavailableError
from queue_service.kafka.topics import OffsetClient, TopicOffsets
from queue_service.ledger.db.database import Database, LedgerUnavailableError
from queue_service.ledger.queue import admission, counters, pauses, source_starts
from queue_service.ledger.tenants import rates
from queue_service.protocol.offsets import Partition, Position
from queue_service.settings.live import LiveSettings

STUCK_SECONDS = 30
"""A partition with unread records counts as stuck after this long without progress."""

_TIMEOUT_SECONDS = 2
_POLL_SECONDS = 10


@dataclass(frozen=True, slots=True)
class KafkaOffsets:
    """The first and end offsets of the service's topics, or why Kafka could not be asked."""

    firsts: TopicOffsets = field(default_factory=TopicOffsets)
    ends: TopicOffsets = field(default_factory=TopicOffsets)
    outage: str | None = None

    def error(self, topic: str) -> str | None:
        return self.outage or self.ends.errors.get(topic) or self.firsts.errors.get(topic)

    def totals(self, topic: str) -> tuple[int, int] | None:
        """How many records a topic retains, and how many were ever written to it."""
        if self.error(topic) or not self.ends.of(topic):
            return None
        first, end = (sum(p.offset for p in s.of(topic).values()) for s in (self.firsts, self.ends))
        return max(end - first, 0), end


class IntakeMonitor:
    """Compares Kafka's offsets with the positions that intake has stored in the ledger."""

    def __init__(self, live: LiveSettings, database: Database) -> None:
        self._live = live
        self._database = database
        self._offset_client = OffsetClient(live.current.kafka)
        self._lookup: asyncio.Task[KafkaOffsets] | None = None
        self._behind: dict[Partition, tuple[Position, float]] = {}

    async def run(self) -> None:
        """Poll in the background, so that even the first caller learns of a stuck partition."""
        try:
            await every(_POLL_SECONDS, self._poll, ignore=(LedgerUnavailableError,))
        finally:
            if self._lookup:
                self._lookup.cancel()
                await asyncio.wait([self._lookup])
            await self._offset_client.close()

    async def offsets(self) -> KafkaOffsets:
        """Ask Kafka. Concurrent callers share one query, and none waits long for a hung broker."""
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.create_task(self._ask_kafka())
        done, _ = await asyncio.wait([self._lookup], timeout=_TIMEOUT_SECONDS)
        if not done:
            return KafkaOffsets(outage=f"Kafka did not answer within {_TIMEOUT_SECONDS} s")
        return done.pop().result()

    async def topics(self, offsets: KafkaOffsets) -> list[TopicIntake]:
        positions = await admission.read_positions(self._database)
        backlogs = await counters.unfinished_by_tenant(self._database)
        paused = {p.source for p in await pauses.overlapping(self._database, pauses.Scope())}
        held_back = await rates.holding_back(self._database)
        found = []
        for topic in self._live.current.read_topics:
            if error := offsets.error(topic):
                found.append(_intake(topic, "unknown", None, f"{error}."))
            elif not offsets.ends.of(topic):
                found.append(self._missing(topic))
            else:
                reached = await self._reached(topic, offsets, positions)
                limited = self._why_limited(topic, held_back)
                found.append(
                    self._assess(topic, offsets, reached, backlogs, limited, topic in paused)
                )
        return found

    async def _poll(self) -> None:
        await self.topics(await self.offsets())

    async def _ask_kafka(self) -> KafkaOffsets:
        topics = [*self._live.current.read_topics, self._live.current.kafka.dead_letters_topic]
        try:
            return KafkaOffsets(
                await self._offset_client.starts(*topics),
                await self._offset_client.committed_ends(*topics),
            )
        except KafkaUnavailableError as error:
            return KafkaOffsets(outage=str(error))

    async def _reached(
        self, topic: str, offsets: KafkaOffsets, positions: Mapping[Partition, Position]
    ) -> dict[Partition, Position]:
        """The position from which intake will continue in each partition."""
        ends, firsts = offsets.ends.of(topic), offsets.firsts.of(topic)
        source = self._live.current.source(topic)
        fixed: Mapping[Partition, Position] | None = {}
        if source and source.start == "latest" and not ends.keys() <= positions.keys():
            fixed = await source_starts.read(self._database, topic)
        if fixed is None:  # Intake will start at the topic's end when it first sees it.
            return ends
        reached = {}
        for at, end in ends.items():
            marks = (positions.get(at), fixed.get(at), firsts.get(at))
            known = [mark.offset for mark in marks if mark and mark.generation == end.generation]
            reached[at] = Position(end.generation, max(known, default=0))
        return reached

    def _assess(
        self,
        topic: str,
        offsets: KafkaOffsets,
        reached: Mapping[Partition, Position],
        backlogs: Mapping[str, int],
        limited: str | None,
        is_paused: bool,
    ) -> TopicIntake:
        lags = {
            at: max(end.offset - reached[at].offset, 0)
            for at, end in offsets.ends.of(topic).items()
        }
        lag, full = sum(lags.values()), self._why_full(topic, backlogs)
        should_move = not (full or limited)
        stuck = sorted(
            at[1] for at in lags if self._is_stuck(at, reached[at], lags[at] > 0 and should_move)
        )
        if lag and full:
            return _intake(topic, "full", lag, full)
        if lag and limited:
            return _intake(topic, "limited", lag, limited)
        if stuck:
            reason = (
                f"Intake has not moved in partition {', '.join(map(str, stuck))} for "
                f"{STUCK_SECONDS} s or more. If `queue-service workers` runs, its log says why: "
                "a record of a newer version, or a dead letter that can't be written."
            )
            return _intake(topic, "stuck", lag, reason, stuck)
        if is_paused:
            reason = "Its records are read, but a pause keeps them from running."
            return _intake(topic, "paused", lag, reason)
        return _intake(topic, "ok", lag, None)

    def _is_stuck(self, at: Partition, position: Position, should_move: bool) -> bool:
        last, since = self._behind.pop(at, (None, 0.0))
        if not should_move:
            return False
        self._behind[at] = (position, since if last == position else time.monotonic())
        return last == position and time.monotonic() - since >= STUCK_SECONDS

    def _why_full(self, topic: str, backlogs: Mapping[str, int]) -> str | None:
        """The reason, if intake has stopped reading the topic because its tenant is full."""
        if (tenant := self._live.current.full_tenant(topic, backlogs)) is None:
            return None
        limit = self._live.current.tenant(tenant).max_queued
        return (
            f"Its tenant is at its limit of {limit:,} unfinished requests "
            f"(tenants.{tenant}.max_queued), so records wait on Kafka until some end."
        )

    def _why_limited(self, topic: str, held_back: Collection[str]) -> str | None:
        settings = self._live.current
        tenant = settings.tenant_of(topic)
        rate = settings.tenant(tenant).rate
        if topic in settings.kafka.api_topics or not (rate and tenant in held_back):
            return None
        return f"It is read no faster than its tenant's {rate} (tenants.{tenant}.rate)."

    def _missing(self, topic: str) -> TopicIntake:
        is_source = self._live.current.source(topic) is not None
        advice = "It is read once it is created." if is_source else "Run `queue-service migrate`."
        return _intake(topic, "missing", 0, f"Kafka has no such topic. {advice}")


def _intake(
    topic: str,
    state: IntakeState,
    lag: int | None,
    reason: str | None,
    stuck: list[int] | None = None,
) -> TopicIntake:
    return TopicIntake(
        topic=topic, state=state, lag=lag, stuck_partitions=stuck or [], reason=reason
    )
