"""Each model's queue over time, stored at three resolutions so a week costs as little as an hour.

A sample is added to its interval at every resolution. Rows hold sums, and one more row holds the
seconds that were sampled. So an idle model needs no row, and two overlapping samplers change no
mean.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from queue_service.ledger.db.database import Database, columns

SAMPLE_SECONDS = 5
MAX_POINTS = 360
MAX_SECONDS = 7 * 86_400

_STEPS_OF_GRAIN = {SAMPLE_SECONDS: (5, 10, 15, 30), 60: (60, 120, 300), 600: (600, 1200, 1800)}
_GRAINS = {step: grain for grain, steps in _STEPS_OF_GRAIN.items() for step in steps}
_KEPT_SECONDS = {grain: (MAX_POINTS + 1) * max(steps) for grain, steps in _STEPS_OF_GRAIN.items()}


class HistoryPoint(NamedTuple):
    """Means over one interval. The last three are rates per second."""

    queued: float = 0
    running: float = 0
    ready_replicas: float = 0
    arriving: float = 0
    ending: float = 0
    tokens: float = 0


@dataclass(frozen=True, slots=True)
class QueueHistory:
    """Each model's history over a range of time."""

    end: datetime
    step: int
    sampled: list[datetime]
    """The start of each interval that has a sample, oldest first."""
    models: dict[str, dict[datetime, HistoryPoint]]

    def of(self, model: str) -> list[HistoryPoint]:
        """Return the model's point for each interval in `sampled`."""
        found = self.models.get(model, {})
        return [found.get(at, HistoryPoint()) for at in self.sampled]


def _step_at(time: str, step: str) -> str:
    return f"date_bin({step} * interval '1 second', {time}, 'epoch')"


_NAMES = ", ".join(HistoryPoint._fields)

_ADD = f"""
    INSERT INTO ledger.history AS h (step, at, model, seconds, {_NAMES})
    SELECT step, {_step_at("$2::timestamptz", "step")}, model, $3::float8,
           {", ".join(f"{name} * $3" for name in HistoryPoint._fields)}
    FROM unnest($1::int[]) AS step,
         unnest($4::text[], $5::float8[], $6::float8[], $7::float8[], $8::float8[], $9::float8[],
                $10::float8[]) AS g (model, {_NAMES})
    ORDER BY step, model
    ON CONFLICT (step, at, model) DO UPDATE
    SET seconds = h.seconds + excluded.seconds,
        {", ".join(f"{name} = h.{name} + excluded.{name}" for name in HistoryPoint._fields)}
"""

_DELETE_OLD = """
    DELETE FROM ledger.history WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM ledger.history WHERE step = $1 AND at < now() - $2 * interval '1 second'
        ORDER BY at LIMIT 10000 FOR UPDATE SKIP LOCKED
    ))
"""

_READ = f"""
    SELECT now(), steps.* FROM (SELECT) one LEFT JOIN (
        SELECT {_step_at("at", "$2::int")} AS at, model, sum(seconds) AS seconds,
               {", ".join(f"sum({name}) AS {name}" for name in HistoryPoint._fields)}
        FROM ledger.history
        WHERE step = $1 AND ($4::text IS NULL OR model IN ('', $4)) AND at <= now()
          AND at >= {_step_at("now() - ($3::int - $2) * interval '1 second'", "$2")}
        GROUP BY 1, 2
    ) steps ON true ORDER BY at
"""


async def add(
    database: Database, at: datetime, seconds: float, models: Mapping[str, HistoryPoint]
) -> None:
    """Add a sample of the `seconds` around `at`."""
    rows = [("", *HistoryPoint()), *((model, *its) for model, its in models.items() if any(its))]
    await database.fetch(_ADD, list(_KEPT_SECONDS), at, seconds, *columns(rows))


async def delete_old(database: Database) -> None:
    for grain, seconds in _KEPT_SECONDS.items():
        await database.fetch(_DELETE_OLD, grain, seconds)


async def read(database: Database, seconds: int, model: str | None = None) -> QueueHistory:
    """Read the last `seconds`, at the finest step that yields at most `MAX_POINTS` points."""
    step = min(step for step in _GRAINS if step >= math.ceil(seconds / MAX_POINTS))
    rows = await database.fetch(_READ, _GRAINS[step], step, seconds, model)
    sampled = {row["at"]: row["seconds"] for row in rows if row["model"] == ""}
    models: dict[str, dict[datetime, HistoryPoint]] = defaultdict(dict)
    for row in rows:
        if row["model"] and (span := sampled.get(row["at"])):
            models[row["model"]][row["at"]] = HistoryPoint(
                *(row[n] / span for n in HistoryPoint._fields)
            )
    return QueueHistory(rows[0]["now"], step, list(sampled), dict(models))
