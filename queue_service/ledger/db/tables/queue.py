"""Unfinished work, and the flows that order it."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    Sequence,
    SmallInteger,
    Table,
    Text,
    UniqueConstraint,
    Uuid,
    false,
    func,
    text,
    true,
)

from queue_service.ledger.db.tables.base import Time, metadata, request_seq

claim_tokens = Sequence("claim_tokens", metadata=metadata)
flow_ids = Sequence("flow_ids", metadata=metadata)

# A flow is deleted after it has been empty for a while. Its names are '' if unset.
flows = Table(
    "flows",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("head", BigInteger, nullable=False, server_default="0"),
    Column("model", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("priority", SmallInteger, nullable=False),
    # Release 7c708ca finds a flow by this column instead of `lane`, and needs at most one match.
    # So it is left null, which lets that release run during an upgrade or after a rollback.
    Column("in_array", Boolean),
    Column("source", Text, nullable=False),
    Column("batch_id", Text, nullable=False),
    Column("lane", SmallInteger),
    # Whether its requests have paths.
    Column("by_prefix", Boolean, nullable=False, server_default=false()),
    Column("adapter", Text, nullable=False, server_default=""),
    UniqueConstraint("model", "tenant", "priority", "in_array", "source", "batch_id"),
    UniqueConstraint(
        *("model", "tenant", "priority", "source", "batch_id", "lane", "by_prefix", "adapter"),
        name="flows_lane_unique",
    ),
)

weights = Table(
    "weights",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("weight", Double, nullable=False),
    CheckConstraint("weight > 0", name="positive"),
)

# A pause applies to the flows that match all four names, where '' matches any.
pauses = Table(
    "pauses",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("source", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    Column("by_admin", Boolean, primary_key=True),
    Column("created_at", Time, nullable=False, server_default=func.now()),
)

# Unfinished requests only. A row is running (claim), waiting to retry (retry_at), or ready.
queue = Table(
    "queue",
    metadata,
    request_seq(primary_key=True),
    Column("flow", BigInteger, nullable=False),
    Column("rank", BigInteger, nullable=False),
    Column("is_fresh", Boolean, nullable=False, server_default=true()),
    Column("attempts", Integer, nullable=False, server_default="0"),
    Column("faults", SmallInteger, nullable=False, server_default="0"),
    Column("model", Text, nullable=False),
    Column("claim", BigInteger),
    Column("replica", Uuid),
    Column("started_at", Time),
    Column("retry_at", Time),
    Column("expires_at", Time),
    # How many replicas in a row were lost with it, since its last checkpoint.
    Column("losses", SmallInteger, nullable=False, server_default="0"),
    # How often it failed while running alone on an `openai` server.
    Column("strikes", SmallInteger, nullable=False, server_default="0"),
    # Its usage at the last checkpoint, which is counted if it is stopped.
    Column("input_tokens", Integer, nullable=False, server_default="0"),
    Column("output_tokens", Integer, nullable=False, server_default="0"),
    # The hashes of a long prompt's prefixes. See `scheduling.prefixes`.
    Column("path", LargeBinary),
    CheckConstraint("(claim IS NULL) = (replica IS NULL)", name="claim_has_replica"),
    CheckConstraint("claim IS NULL OR retry_at IS NULL", name="runs_or_waits"),
    Index(
        "queue_ready",
        "flow",
        "is_fresh",
        "rank",
        postgresql_where=text("claim IS NULL AND retry_at IS NULL"),
    ),
    Index(
        "queue_by_path",
        "path",
        postgresql_where=text("path IS NOT NULL AND claim IS NULL AND retry_at IS NULL"),
    ),
    Index("queue_held", "replica", postgresql_where=text("replica IS NOT NULL")),
    Index("queue_retrying", "retry_at", postgresql_where=text("retry_at IS NOT NULL")),
    Index("queue_expiring", "expires_at", postgresql_where=text("expires_at IS NOT NULL")),
)

# A request's output so far is its parts in order. They are deleted with its queue row.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("seq", BigInteger, ForeignKey("queue.seq", ondelete="CASCADE"), primary_key=True),
    Column("part", Integer, primary_key=True),
    # The model fingerprint of the replica that wrote the part.
    Column("lineage", Text, nullable=False),
    Column("text", LargeBinary, nullable=False),
    Column("token_ids", LargeBinary, nullable=False),
)

# Requests whose output a client is streaming. They are checkpointed more often.
watches = Table(
    "watches",
    metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("until", Time, nullable=False),
)

# A flow's counts are the sums over its shards. Sharding keeps writers from blocking each other.
counters = Table(
    "counters",
    metadata,
    Column("flow", BigInteger, primary_key=True),
    Column("shard", SmallInteger, primary_key=True),
    Column("admitted", BigInteger, nullable=False),
    Column("unfinished", BigInteger, nullable=False),
    # The requests that a replica has ended, and the tokens of those that succeeded.
    Column("served", BigInteger, nullable=False),
    Column("tokens", BigInteger, nullable=False),
)
