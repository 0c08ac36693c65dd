"""Add the queue position and ETA to queued statuses. Concurrent callers share the queries."""

import asyncio
import time
from dataclasses import dataclass
from itertools import islice
from typing import Any

from queue_service.api.outage_log import OutageLog
from queue_service.base.event_loop import wait_for
from queue_service.ledger.db.database import Database, LedgerUnavailableError, deadline
from queue_service.ledger.stats import queue_positions, queue_stats
from queue_service.ledger.stats.queue_positions import FlowLength, FlowPosition
from queue_service.ledger.stats.queue_stats import FlowStats, QueueStats
from queue_service.scheduling.forecast import FlowLoad, Forecast

_GROUP = 1000
_TIMEOUT_SECONDS = 3
"""How long a caller waits for its group's turn, and again for that group's queries."""
_FEW_FLOWS = 32
_CACHE_SECONDS = 1
"""How long a snapshot of more than `_FEW_FLOWS` flows is reused. A smaller one is never reused."""
_PAUSED = "It is paused. See `queue-service pauses`."


class _QueueSnapshot:
    """One model's queue at one moment."""

    def __init__(self, lengths: list[FlowLength], stats: QueueStats, replicas: int) -> None:
        self.valid_until = time.monotonic() + _CACHE_SECONDS * (len(lengths) > _FEW_FLOWS)
        self.flows: dict[int, FlowLoad] = {}
        self.running: dict[int, int] = {}
        self._usual_size = stats.size.value or 1
        closed = dict(stats.flows)
        for flow in lengths:
            figures = closed.pop(flow.name, None) or FlowStats(tenant="", priority=0)
            self.running[flow.id] = figures.running
            self.flows[flow.id] = self._demand(flow, figures)
        # A flow with sparse arrivals is closed between its requests, but still takes a share.
        streams = [self._stream(figures) for figures in closed.values() if figures.arrivals]
        speed = stats.speed.value if stats.has_speed else None
        self.forecast = Forecast([*self.flows.values(), *streams], speed and speed * replicas)

    def _demand(self, flow: FlowLength, figures: FlowStats) -> FlowLoad:
        return FlowLoad(
            tenant=flow.tenant,
            priority=flow.priority,
            weight=flow.weight,
            size=figures.size.value or self._usual_size,
            backlog=0 if flow.is_paused else flow.backlog(figures.running),
            arrivals=0 if flow.is_paused else figures.arrivals,
            oldest=flow.oldest,
            due=flow.due,
        )

    def _stream(self, figures: FlowStats) -> FlowLoad:
        return FlowLoad(
            tenant=figures.tenant,
            priority=figures.priority,
            weight=figures.weight,
            size=figures.size.value or self._usual_size,
            arrivals=figures.arrivals,
        )


@dataclass(slots=True, eq=False)
class _Query:
    statuses: list[dict[str, Any]]


class QueuePositions:
    """Looks up positions in rounds: one caller runs the queries for all who are waiting."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._open: dict[_Query, None] = {}
        self._round: asyncio.Event | None = None
        self._snapshots: dict[str, _QueueSnapshot] = {}
        self._log = OutageLog("can't look up queue positions")

    async def add(self, statuses: list[dict[str, Any]]) -> None:
        """Fill in the queued statuses. On any error they stay unchanged."""
        query = _Query([status for status in statuses if status["status"] == "queued"])
        if not query.statuses:
            return
        until = time.monotonic() + _TIMEOUT_SECONDS
        self._open[query] = None
        try:
            while query in self._open and time.monotonic() < until:
                if self._round is None:
                    await self._lead_a_round()
                else:
                    await wait_for(self._round, until - time.monotonic())
        finally:
            self._open.pop(query, None)

    async def _lead_a_round(self) -> None:
        """Serve one group.

        If this caller disconnects, its group stays open for another to serve.
        """
        self._round = over = asyncio.Event()
        group = self._next_group()
        try:
            async with deadline(_TIMEOUT_SECONDS):
                found = await self._find({s["id"] for q in group for s in q.statuses})
        except Exception as error:
            self._log.warning(error, with_traceback=not isinstance(error, LedgerUnavailableError))
            found = {}
        finally:
            self._round = None
            over.set()
        for query in group:
            if query in self._open:
                del self._open[query]
                for status in query.statuses:
                    status.update(found.get(status["id"], ()))

    def _next_group(self) -> list[_Query]:
        group, size = [], 0
        for query in islice(self._open, _GROUP):
            group.append(query)
            if (size := size + len(query.statuses)) >= _GROUP:
                break
        return group

    async def _find(self, request_ids: set[str]) -> dict[str, dict[str, Any]]:
        queued, started = await queue_positions.read(self._database, request_ids)
        # These have started since their status was read, so they were next in the queue.
        found: dict[str, dict[str, Any]] = {i: {"position": 1, "eta_seconds": 0.0} for i in started}
        for request in queued:
            if request.is_paused:
                found[request.id] = {"paused": True, "paused_reason": _PAUSED}
        for model in {request.model for request in queued if not request.is_paused}:
            of_model = [s for s in queued if s.model == model and not s.is_paused]
            found |= await self._positions_in(model, of_model)
        return found

    async def _positions_in(
        self, model: str, queued: list[FlowPosition]
    ) -> dict[str, dict[str, Any]]:
        snapshot = await self._snapshot(model, {request.flow for request in queued})
        ahead = await queue_positions.count_ahead(self._database, queued, snapshot.running)
        found = {}
        for request in queued:
            if flow := snapshot.flows.get(request.flow):
                position, eta = snapshot.forecast.place(flow, ahead[request.id], request.delay)
                found[request.id] = {"position": position, "eta_seconds": eta and round(eta, 3)}
        return found

    async def _snapshot(self, model: str, flow_ids: set[int]) -> _QueueSnapshot:
        snapshot = self._snapshots.get(model)
        if (
            snapshot is None
            or time.monotonic() >= snapshot.valid_until
            or flow_ids - snapshot.flows.keys()
        ):
            lengths = await queue_positions.lengths(self._database, model)
            snapshot = self._snapshots[model] = _QueueSnapshot(
                lengths, *await queue_stats.read(self._database, model)
            )
        return snapshot
