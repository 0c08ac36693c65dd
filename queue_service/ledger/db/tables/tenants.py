"""The state of tenants' limits."""

from sqlalchemy import Column, Double, Table, Text

from queue_service.ledger.db.tables.base import Time, metadata

# A crash or a failover empties it, which fills every bucket.
rate_buckets = Table(
    "rate_buckets",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("size", Double, nullable=False),
    Column("per_second", Double, nullable=False),
    Column("used", Double, nullable=False),
    # What the latest statement granted.
    Column("granted", Double, nullable=False),
    Column("counted_at", Time, nullable=False),
    prefixes=["UNLOGGED"],
)

# It is derived from the settings and from usage.
budgets = Table(
    "budgets",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("unit", Text, nullable=False),
    Column("amount", Double, nullable=False),
    Column("spent", Double, nullable=False),
    Column("resets_at", Time, nullable=False),
)
