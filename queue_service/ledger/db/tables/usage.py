"""Usage per tenant. `model` and `batch_id` are '' if unset."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Column,
    Index,
    Integer,
    Numeric,
    SmallInteger,
    Table,
    Text,
    func,
    text,
)

from queue_service.ledger.db.tables.base import Time, metadata


def _hourly_key() -> list[Column[Any]]:
    return [
        Column("tenant", Text, primary_key=True),
        Column("hour", Time, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("batch_id", Text, primary_key=True),
    ]


def _counts() -> list[Column[int]]:
    end_states = ("succeeded", "failed", "cancelled", "expired")
    tokens = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    counts = [Column(name, BigInteger, nullable=False) for name in (*end_states, *tokens)]
    # The requests that had a deadline, and succeeded.
    return [*counts, Column("on_time", BigInteger, nullable=False, server_default=text("0"))]


# The last few seconds, sharded like `counters`. Maintenance moves these rows into `usage` and
# `usage_totals`.
meters = Table(
    "meters",
    metadata,
    *_hourly_key(),
    Column("shard", SmallInteger, primary_key=True),
    Column("account", Text, primary_key=True, server_default=""),
    *_counts(),
)

usage = Table(
    "usage",
    metadata,
    *_hourly_key(),
    *_counts(),
    Column("cost", Numeric),
    Column("unpriced_tokens", BigInteger, nullable=False),
    Index("usage_by_age", "hour"),
    Index("usage_by_batch", "batch_id", postgresql_where=text("batch_id <> ''")),
)

# The part of `usage` that has an account, once more. It is apart so that sums over tenants stay
# cheap, and because release 7c708ca relies on the key of `usage`.
account_usage = Table(
    "account_usage",
    metadata,
    *_hourly_key(),
    Column("account", Text, primary_key=True),
    *_counts(),
    Column("cost", Numeric),
    Column("unpriced_tokens", BigInteger, nullable=False),
    Index("account_usage_by_age", "hour"),
)

# Claims that were stopped, with the tokens counted so far, until their replicas report the rest.
stopped_claims = Table(
    "stopped_claims",
    metadata,
    Column("claim", BigInteger, primary_key=True, autoincrement=False),
    Column("stopped_at", Time, nullable=False, server_default=func.now()),
    Column("input_tokens", Integer, nullable=False),
    Column("output_tokens", Integer, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("batch_id", Text),
    Column("account", Text),
)

# Retention never deletes these, so they never decrease.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    *_counts(),
)
