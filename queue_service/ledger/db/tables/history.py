"""The recent history of each model's queue."""

from sqlalchemy import BigInteger, Column, Double, Integer, Table, Text

from queue_service.ledger.db.tables.base import Time, metadata

# Sums over an interval of `step` seconds. The row with model '' holds the seconds sampled.
history = Table(
    "history",
    metadata,
    Column("step", Integer, primary_key=True),
    Column("at", Time, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("seconds", Double, nullable=False),
    # These three are counts times seconds.
    Column("queued", Double, nullable=False),
    Column("running", Double, nullable=False),
    Column("ready_replicas", Double, nullable=False),
    Column("arriving", Double, nullable=False),
    Column("ending", Double, nullable=False),
    Column("tokens", Double, nullable=False),
)

# The admission counts of closed flows, whose rows in `counters` are deleted.
closed_flows = Table(
    "closed_flows",
    metadata,
    Column("model", Text, primary_key=True),
    Column("admitted", BigInteger, nullable=False),
)
