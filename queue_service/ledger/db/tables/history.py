"""The recent past of each model's queue."""

from sqlalchemy import BigInteger, Column, Double, Integer, Table, Text

from queue_service.ledger.db.tables.base import Time, metadata

# Sums over a step of `step` seconds. The row of the model '' says for how many it was sampled.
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

# What was admitted to flows that have since been closed, and so is in `counters` no more.
closed_flows = Table(
    "closed_flows",
    metadata,
    Column("model", Text, primary_key=True),
    Column("admitted", BigInteger, nullable=False),
)
