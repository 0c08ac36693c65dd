"""Rate limits that all processes share, without a query for each request.

Each tenant has a token bucket in the ledger, and each process has a copy. A process may take up to
`_OWN_SHARE` of the bucket from its copy, and reports that within a second. For more, it asks the
ledger first. So a burst exceeds the limit by at most that share for each process. The bucket then
goes into debt, which keeps the long-run rate exact.

A copy lacks only what other processes took, so a copy that is empty can refuse by itself. While
Postgres is down, the copies decide everything, and each process allows the whole rate.
"""

import asyncio
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NoReturn

from queue_service.base.event_loop import every
from queue_service.ledger.db.database import Database, LedgerUnavailableError, columns
from queue_service.protocol.rates import BULK_SHARE, Rate

_OWN_SHARE = 0.05
_REPORT_SECONDS = _TIMEOUT_SECONDS = 1
_OUTAGE_SECONDS = 2

# A lowered rate at most empties the bucket. What the old rate allowed is no debt under the new one.
_CARRIED = "CASE WHEN b.size > excluded.size THEN least(b.used, excluded.size) ELSE b.used END"
_USED = f"""
    greatest({_CARRIED} - greatest(extract(epoch FROM excluded.counted_at - b.counted_at), 0)
                          * excluded.per_second, 0) + excluded.used - excluded.granted
"""
_GRANTED = f"least(excluded.granted, greatest(floor(excluded.size - ({_USED})), 0))"

# Sorted, so that two processes can't deadlock.
_TAKE = f"""
    INSERT INTO ledger.rate_buckets AS b (tenant, size, per_second, used, granted, counted_at)
    SELECT tenant, size, per_second, taken + granted, granted, now()
    FROM unnest($1::text[], $2::float8[], $3::float8[], $4::float8[], $5::float8[])
         AS g (tenant, size, per_second, taken, wanted),
         least(wanted, greatest(size - taken, 0)) AS granted
    ORDER BY tenant
    ON CONFLICT (tenant) DO UPDATE
    SET used = {_USED} + {_GRANTED}, granted = {_GRANTED}, size = excluded.size,
        per_second = excluded.per_second, counted_at = greatest(b.counted_at, excluded.counted_at)
    RETURNING tenant, used, granted
"""

# Bulk work that waits for the rate keeps its share nearly used up. Half of that is a safe margin.
_HOLDING_BACK = f"""
    SELECT tenant FROM ledger.rate_buckets
    WHERE used - extract(epoch FROM now() - counted_at) * per_second
          > (greatest({BULK_SHARE} * size, 1) - 1) / 2
"""


@dataclass(slots=True)
class Bucket:
    """This process's copy of a tenant's bucket."""

    rate: Rate
    used: float = 0
    unreported: int = 0
    reporting: int = 0
    counted_at: float = field(default_factory=time.monotonic)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    @property
    def remaining(self) -> int:
        return max(math.floor(self.rate.requests - self.used), 0)

    @property
    def seconds_to_next(self) -> float:
        return max(self.used + 1 - self.rate.requests, 0) / self.rate.per_second

    @property
    def seconds_to_full(self) -> float:
        return self.used / self.rate.per_second

    def may_take_alone(self, count: int) -> bool:
        total = self.unreported + self.reporting + count
        return not count or total <= _OWN_SHARE * self.rate.requests

    def take(self, count: int) -> int:
        self.used += count
        self.unreported += count
        return count


class RateLimiter:
    """Takes requests from tenants' buckets."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._buckets: dict[str, Bucket] = {}
        self._is_down_until = 0.0

    def bucket(self, tenant: str, rate: Rate) -> Bucket:
        if (bucket := self._buckets.get(tenant)) is None or bucket.rate != rate:
            bucket = self._buckets[tenant] = Bucket(rate)
        now = time.monotonic()
        bucket.used = max(bucket.used - (now - bucket.counted_at) * rate.per_second, 0)
        bucket.counted_at = now
        return bucket

    async def take(self, tenant: str, rate: Rate, count: int) -> int:
        """Return how many of `count` submits the rate allows now. `run` must be running."""
        bucket = self.bucket(tenant, rate)
        async with bucket.lock:
            count = min(count, self.bucket(tenant, rate).remaining)
            if bucket.may_take_alone(count):
                return bucket.take(count)
            granted = await self._report({tenant: count})
            return bucket.take(count) if granted is None else granted[tenant]

    def room_for_bulk(self, tenant: str, rate: Rate) -> int:
        """How many lines or records may be admitted now. Report them to `spend` afterwards."""
        free = rate.bulk_burst - self.bucket(tenant, rate).used
        return max(math.floor(min(free, max(_OWN_SHARE * rate.requests, 1))), 0)

    async def spend(self, tenant: str, rate: Rate, count: int) -> None:
        """Count requests without asking. A negative count gives them back."""
        if self.bucket(tenant, rate).take(count):
            await self._report({tenant: 0})

    async def run(self) -> NoReturn:
        await every(_REPORT_SECONDS, self._report_all)

    async def _report_all(self) -> None:
        if tenants := [tenant for tenant, bucket in self._buckets.items() if bucket.unreported]:
            await self._report(dict.fromkeys(tenants, 0))

    async def _report(self, wanted: Mapping[str, int]) -> dict[str, int] | None:
        """Report what was taken, and ask for more. Return the grants, or None in an outage."""
        buckets = {tenant: self._buckets[tenant] for tenant in wanted}
        if time.monotonic() < self._is_down_until:
            for bucket in buckets.values():
                bucket.unreported = 0  # Reported late, a whole outage's requests would be a debt.
            return None
        taken = {tenant: bucket.unreported for tenant, bucket in buckets.items()}
        asked = [
            (t, b.rate.requests, b.rate.per_second, taken[t], wanted[t]) for t, b in buckets.items()
        ]
        for bucket in buckets.values():
            bucket.reporting, bucket.unreported = bucket.reporting + bucket.unreported, 0
        try:
            rows = await self._database.fetch(
                _TAKE, *columns(asked), seconds=_TIMEOUT_SECONDS, keep_plan=True
            )
        except LedgerUnavailableError:
            self._is_down_until = time.monotonic() + _OUTAGE_SECONDS
            return None
        finally:
            for tenant, bucket in buckets.items():
                bucket.reporting -= taken[tenant]
        for tenant, used, _ in rows:
            bucket = buckets[tenant]
            bucket.used = used + bucket.unreported + bucket.reporting
            bucket.counted_at = time.monotonic()
        return {tenant: int(granted) for tenant, _, granted in rows}


async def holding_back(database: Database) -> set[str]:
    """Return the tenants whose rate may be what keeps their batches and sources waiting now."""
    return {row["tenant"] for row in await database.fetch(_HOLDING_BACK)}
