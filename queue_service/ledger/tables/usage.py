"""What each tenant has used. With no model or batch, those are ''."""

from sqlalchemy import BigInteger, Column, Index, Numeric, SmallInteger, Table, Text, text

from queue_service.ledger.tables.base import Time, metadata


def _counts() -> list[Column[int]]:
    endings = ("succeeded", "failed", "cancelled", "expired")
    tokens = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    return [Column(name, BigInteger, nullable=False) for name in (*endings, *tokens)]


# The last few seconds, in shards as `counters` are. Upkeep moves them into the other two.
meters = Table(
    "meters",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("hour", Time, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    Column("shard", SmallInteger, primary_key=True),
    *_counts(),
)

usage = Table(
    "usage",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("hour", Time, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    *_counts(),
    Column("cost", Numeric),
    Column("unpriced_tokens", BigInteger, nullable=False),
    Index("usage_by_age", "hour"),
    Index("usage_by_batch", "batch_id", postgresql_where=text("batch_id <> ''")),
)

# Retention leaves these, so they never go down.
usage_totals = Table(
    "usage_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    *_counts(),
)
