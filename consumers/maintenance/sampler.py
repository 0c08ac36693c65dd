"""The history sampler: record each model's queue for the charts."""

import asyncio
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

import structlog

from queue_service.consumers.periodic import retry
from queue_service.ledger.db.database import Database
from queue_service.ledger.fleet import fleet
from queue_service.ledger.queue import usage
from queue_service.ledger.stats import health, history
from queue_service.ledger.stats.history import SAMPLE_SECONDS, HistoryPoint

_LONGEST_GAP_SECONDS = 30
"""Between readings that are further apart, the charts show a gap."""

log = structlog.get_logger()


@dataclass(frozen=True, slots=True, kw_only=True)
class _Reading:
    """Counts by model. The last three are running totals."""

    at: datetime
    backlog: dict[str, tuple[int, int]]
    ready: Counter[str]
    admitted: Counter[str]
    ended: Counter[str]
    """Only requests that replicas ended. Cancels and expiries are not throughput."""
    tokens: Counter[str]


class HistorySampler:
    """Turns successive readings of the ledger into history samples."""

    def __init__(self, database: Database, base_models: Mapping[str, str]) -> None:
        self._database = database
        self._base_models = base_models
        self._last: _Reading | None = None

    async def sample(self) -> datetime:
        """Record the time since the last call, and return the ledger's clock."""
        now = await _read(self._database, self._base_models)
        last, self._last = self._last, now
        if last and 0 < (span := now.at - last.at).total_seconds() <= _LONGEST_GAP_SECONDS:
            middle, seconds = last.at + span / 2, span.total_seconds()
            await history.add(self._database, middle, seconds, _figures(last, now, seconds))
        if not last or last.at.minute != now.at.minute:
            await history.delete_old(self._database)
        return now.at


async def sample_history(database: Database, base_models: Mapping[str, str]) -> None:
    sampler = HistorySampler(database, base_models)
    while True:
        try:
            # Align with the history's intervals, so that each gets one sample.
            late = (await retry("history", sampler.sample)).timestamp() % SAMPLE_SECONDS
        except Exception:
            # A failed sample must not stop the expiry of leases and requests.
            log.exception("the queue could not be sampled")
            late = 0
        await asyncio.sleep(SAMPLE_SECONDS - late)


async def _read(database: Database, base_models: Mapping[str, str]) -> _Reading:
    at, ended, tokens = await health.clock(database), Counter[str](), Counter[str]()
    for total in await usage.totals(database):
        model = base_models.get(total.model, total.model)
        ended[model] += total.succeeded + total.failed
        tokens[model] += total.input_tokens + total.output_tokens
    return _Reading(
        at=at,
        admitted=Counter(await fleet.admitted(database)),
        backlog=await fleet.backlog(database),
        ready=Counter(r["model"] for r in await fleet.replicas(database) if r["state"] == "ready"),
        ended=ended,
        tokens=tokens,
    )


def _figures(last: _Reading, now: _Reading, seconds: float) -> dict[str, HistoryPoint]:
    # A Counter drops what is negative, as after a ledger was restored from a backup.
    gains = (now.admitted - last.admitted, now.ended - last.ended, now.tokens - last.tokens)
    figures = {}
    for model in {*now.admitted, *now.ready}:
        queued, running = now.backlog.get(model, (0, 0))
        rates = (gain[model] / seconds for gain in gains)
        figures[model] = HistoryPoint(queued, running, now.ready[model], *rates)
    return figures
