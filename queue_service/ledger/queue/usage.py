"""Usage accounting per tenant.

The statement that ends a request adds it to `meters`, so it counts exactly once. Every few seconds
`roll_up` prices the meters and moves them into the hourly `usage` and into `usage_totals`. A count
is thus always in one of two places, and each read takes both from one snapshot.

What has an account is also booked in `account_usage`. A report by account moves those counts out of
the rows of `usage`, so what is left there is the usage that has none.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from queue_service.ledger.db.database import Database, columns
from queue_service.protocol.status import END_STATES
from queue_service.protocol.usage import Usage
from queue_service.settings.prices import Price

GROUP = 5000
PERIODS = ("hour", "day", "month")

METERED = """
    tenant, model, batch_id, account, num_nonnulls(expires_in, batch_id) > 0 AS has_deadline
"""
"""SQL for what `meter` needs from a row of `requests`."""

_COUNTS = (*END_STATES, *Usage._fields, "on_time")
_COLUMNS = ", ".join(_COUNTS)
_SUMS = ", ".join(f"sum({name})::bigint AS {name}" for name in _COUNTS)
_ADDED = ", ".join(f"{name} = u.{name} + excluded.{name}" for name in _COUNTS)
_KEY = "tenant, hour, model, batch_id"
_FIGURES = (*_COUNTS, "cost", "unpriced_tokens")


@dataclass(frozen=True, slots=True, kw_only=True)
class UsageTotal:
    """A tenant's all-time usage of a model. `input_tokens` includes `cached_tokens`."""

    tenant: str
    model: str
    """'' for requests that were failed on arrival."""
    succeeded: int
    failed: int
    cancelled: int
    expired: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    reasoning_tokens: int
    on_time: int = 0


class Spent(NamedTuple):
    """A tenant's usage in each unit that a budget can have."""

    tokens: float
    cost: float


class ReportCursor(NamedTuple):
    """A group's sort key in a report. Fields that the report is not grouped by are 0 or ''."""

    start: int
    tenant: str
    model: str
    batch: str
    account: list[str]
    """The values of the account's names that the report is grouped by."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ReportQuery:
    """The filters, grouping and page of a usage report."""

    group_by: Collection[str]
    by_account: Sequence[str] = ()
    """The names in an account to group by as well, such as `key`."""
    since: datetime
    until: datetime
    tenant: str | None = None
    model: str | None = None
    batch: str | None = None
    after: ReportCursor | None = None
    limit: int


def meter(rows: str, after: str) -> str:
    """SQL that meters `rows`, which have `METERED`, a status and a usage array.

    It runs after the CTE `after`, so that all writers lock the two tables in the same order.
    """
    ended = ", ".join(f"count(*) FILTER (WHERE status = '{status}')" for status in END_STATES)
    used = ", ".join(f"coalesce(sum(usage[{n + 1}]), 0)" for n in range(len(Usage._fields)))
    return f"""
        INSERT INTO ledger.meters AS u ({_KEY}, shard, account, {_COLUMNS})
        SELECT tenant, date_trunc('hour', now(), 'UTC'), coalesce(model, ''),
               coalesce(batch_id, ''), pg_backend_pid() % 16, coalesce(account, ''),
               {ended}, {used}, count(*) FILTER (WHERE has_deadline AND status = 'succeeded')
        FROM {rows} WHERE (SELECT count(*) FROM {after}) >= 0
        GROUP BY tenant, model, batch_id, account ORDER BY tenant, model, batch_id, account
        ON CONFLICT ON CONSTRAINT meters_pk DO UPDATE SET {_ADDED}
    """


def _priced(meters: str) -> str:
    """SQL for meters as rows of `usage`, by the prices in the first four arguments."""
    cached = "least(cached_tokens, input_tokens)"
    return f"""
        SELECT {_KEY}, account, {_COLUMNS},
               ((input_tokens - {cached}) * p.input + {cached} * p.cached
                + output_tokens * p.output) * 0.000001 AS cost,
               CASE WHEN p.input IS NULL THEN input_tokens + output_tokens ELSE 0 END
                   AS unpriced_tokens
        FROM {meters} LEFT JOIN unnest($1::text[], $2::numeric[], $3::numeric[], $4::numeric[])
             AS p (model, input, cached, output) USING (model)
    """


def _book(table: str, key: str, which: str) -> str:
    return f"""
        INSERT INTO ledger.{table} AS u ({key}, {_COLUMNS}, cost, unpriced_tokens)
        SELECT {key}, {_SUMS}, sum(cost), sum(unpriced_tokens) FROM priced WHERE {which}
        GROUP BY {key} ORDER BY {key}
        ON CONFLICT ({key}) DO UPDATE
        SET {_ADDED}, cost = coalesce(u.cost + excluded.cost, u.cost, excluded.cost),
            unpriced_tokens = u.unpriced_tokens + excluded.unpriced_tokens
    """


# It skips meters that are being written, and so can't deadlock with a completion.
_ROLL_UP = f"""
    WITH taken AS (
        DELETE FROM ledger.meters WHERE ({_KEY}, shard, account) IN (
            SELECT {_KEY}, shard, account FROM ledger.meters LIMIT {GROUP} FOR UPDATE SKIP LOCKED
        ) RETURNING *
    ), priced AS ({_priced("taken")}), booked AS ({_book("usage", _KEY, "true")}),
    charged AS ({_book("account_usage", f"{_KEY}, account", "account <> ''")}), totalled AS (
        INSERT INTO ledger.usage_totals AS u (tenant, model, {_COLUMNS})
        SELECT tenant, model, {_SUMS} FROM taken GROUP BY tenant, model ORDER BY tenant, model
        ON CONFLICT (tenant, model) DO UPDATE SET {_ADDED}
    )
    SELECT count(*) FROM taken
"""


def _delete_old(table: str, key: str) -> str:
    return f"""
        DELETE FROM ledger.{table} WHERE ({key}) IN (
            SELECT {key} FROM ledger.{table}
            WHERE hour < now() - interval '1 hour' - $1 * interval '1 second'
            ORDER BY hour LIMIT {GROUP} FOR UPDATE SKIP LOCKED
        ) RETURNING hour
    """


_DELETE_OLD = f"""
    WITH gone AS ({_delete_old("usage", _KEY)}),
    uncharged AS ({_delete_old("account_usage", f"{_KEY}, account")})
    SELECT greatest((SELECT count(*) FROM gone), (SELECT count(*) FROM uncharged)) AS count
"""

_IN_RANGE = "tenant = r.tenant AND hour >= r.since AND hour < r.until"
_SPENT = f"""
    SELECT r.tenant, sum(input_tokens + output_tokens)::float8, coalesce(sum(cost), 0)::float8
    FROM unnest($5::text[], $6::timestamptz[], $7::timestamptz[]) AS r (tenant, since, until),
    LATERAL (
        SELECT input_tokens, output_tokens, cost FROM ledger.usage WHERE {_IN_RANGE}
        UNION ALL
        SELECT input_tokens, output_tokens, cost
        FROM ({_priced("ledger.meters")} WHERE {_IN_RANGE}) m
    ) hours GROUP BY r.tenant
"""

_TOTALS = f"""
    SELECT tenant, model, {_SUMS} FROM (
        SELECT tenant, model, {_COLUMNS} FROM ledger.usage_totals
        UNION ALL
        SELECT tenant, model, {_COLUMNS} FROM ledger.meters
    ) counts GROUP BY tenant, model ORDER BY tenant, model
"""

# The first row is the sum of all groups, on every page. The row comparison keeps one tenant's query
# off the index of all tenants' hours.
_REPORT = f"""
    WITH groups AS MATERIALIZED (
        SELECT coalesce(extract(epoch FROM date_trunc($10, hour, 'UTC'))::bigint, 0) AS start,
               CASE WHEN 'tenant' = ANY ($11::text[]) THEN tenant ELSE '' END AS tenant,
               CASE WHEN 'model' = ANY ($11) THEN model ELSE '' END AS model,
               CASE WHEN 'batch' = ANY ($11) THEN batch_id ELSE '' END AS batch,
               CASE WHEN cardinality($12::text[]) = 0 THEN $12 ELSE ARRAY(
                   SELECT coalesce(nullif(account, '')::jsonb ->> name, '') FROM unnest($12) name
               ) END AS account,
               {_SUMS}, sum(cost) AS cost, sum(unpriced_tokens)::bigint AS unpriced_tokens
        FROM (
            SELECT {_KEY}, '' AS account, {", ".join(_FIGURES)} FROM ledger.usage
            UNION ALL {_priced("ledger.meters")}
            UNION ALL
            SELECT {_KEY}, charged, {", ".join(f"sign * {name}" for name in _FIGURES)}
            FROM ledger.account_usage, LATERAL (VALUES (1, account), (-1, '')) moved (sign, charged)
            WHERE cardinality($12::text[]) > 0
        ) hours
        WHERE CASE WHEN $7::text IS NULL THEN hour >= $5 AND hour < $6
                   ELSE (tenant, hour) >= ($7, $5) AND (tenant, hour) < ($7, $6) END
          AND ($8::text IS NULL OR model = $8) AND ($9::text IS NULL OR batch_id = $9)
        GROUP BY 1, 2, 3, 4, 5 HAVING sum({" + ".join(_COUNTS)}) <> 0
    )
    SELECT NULL AS start, '' AS tenant, '' AS model, '' AS batch, NULL AS account, {_SUMS},
           sum(cost) AS cost, sum(unpriced_tokens)::bigint AS unpriced_tokens FROM groups
    UNION ALL (
        SELECT * FROM groups
        WHERE (start, tenant, model, batch, account) > ($13, $14, $15, $16, $17::text[])
        ORDER BY 1, 2, 3, 4, 5 LIMIT $18
    )
    ORDER BY 1 NULLS FIRST, 2, 3, 4, 5
"""


async def spent(
    database: Database, ranges: Mapping[str, tuple[datetime, datetime]], prices: Mapping[str, Price]
) -> dict[str, Spent]:
    """Return each tenant's tokens and cost in its range of hours, if it has any."""
    asked = columns((tenant, *its) for tenant, its in ranges.items())
    rows = await database.fetch(_SPENT, *_price_list(prices), *asked)
    return {tenant: Spent(tokens, cost) for tenant, tokens, cost in rows}


async def totals(database: Database) -> list[UsageTotal]:
    """Return all-time counts. The cost depends only on the number of tenants and models."""
    return [UsageTotal(**row) for row in await database.fetch(_TOTALS)]


async def roll_up(database: Database, prices: Mapping[str, Price]) -> int:
    """Price a group of meters, move them to the hourly table, and return how many there were."""
    [row] = await database.fetch(_ROLL_UP, *_price_list(prices))
    return int(row["count"])


async def delete_old(database: Database, age: float) -> int:
    """Remove a group of the hours that ended over `age` seconds ago, and return how many."""
    [row] = await database.fetch(_DELETE_OLD, age)
    return int(row["count"])


async def report(
    database: Database, query: ReportQuery, prices: Mapping[str, Price]
) -> tuple[Any, list[Any]]:
    """Return the total of all matches and a page of groups. `prices` applies to the meters."""
    period = next((name for name in PERIODS if name in query.group_by), None)
    filters = (query.since, query.until, query.tenant, query.model, query.batch)
    grouping = (period, list(query.group_by), list(query.by_account))
    page = (*(query.after or ReportCursor(-1, "", "", "", [])), query.limit)
    total, *groups = await database.fetch(_REPORT, *_price_list(prices), *filters, *grouping, *page)
    return total, groups


def _price_list(prices: Mapping[str, Price]) -> list[list[Any]]:
    rates = [
        (p.input, p.input if p.cached_input is None else p.cached_input, p.output)
        for p in prices.values()
    ]
    return [list(prices), *([Decimal(str(rate[n])) for rate in rates] for n in range(3))]
