"""The replicas, and what is measured and decided about them."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Integer,
    LargeBinary,
    Table,
    Text,
    Uuid,
)

from queue_service.ledger.db.tables.base import Time, metadata

# The rate estimator's latest stats for a model. They are derived, so their format may change.
outlooks = Table(
    "outlooks",
    metadata,
    Column("model", Text, primary_key=True),
    Column("measured_at", Time, nullable=False),
    Column("figures", LargeBinary, nullable=False),
)

replicas = Table(
    "replicas",
    metadata,
    Column("id", Uuid, primary_key=True),
    Column("name", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("host", Text, nullable=False),
    Column("pid", Integer, nullable=False),
    Column("state", Text, nullable=False),
    Column("revision", Text),
    Column("error", Text),
    Column("lease_until", Time, nullable=False),
    # The host and port of an `openai` engine, and the replica's state in that server's lock.
    Column("server", Text),
    Column("ticket", BigInteger),
    Column("yields_to", BigInteger),
    # How many requests its engine can run at once.
    Column("capacity", Integer),
    # Whether it held its session lock at its last heartbeat.
    Column("has_session", Boolean),
)

# The fleet leader's latest plan for a model. It is derived, so its format may change.
plans = Table(
    "plans",
    metadata,
    Column("model", Text, primary_key=True),
    Column("decided_at", Time, nullable=False),
    Column("figures", LargeBinary, nullable=False),
)

# The commit that a model's branch or tag resolved to when its first replica started.
pinned_revisions = Table(
    "pinned_revisions",
    metadata,
    Column("model", Text, primary_key=True),
    Column("weights", Text, primary_key=True),
    Column("revision", Text, primary_key=True),
    Column("commit_hash", Text, nullable=False),
)

settings_problems = Table(
    "settings_problems",
    metadata,
    Column("process", Uuid, primary_key=True),
    Column("name", Text, nullable=False),
    Column("problem", Text, nullable=False),
    Column("seen_at", Time, nullable=False),
)
