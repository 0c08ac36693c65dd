"""Batches and their counts."""

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    Identity,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    Uuid,
    false,
    text,
)

from queue_service.ledger.db.tables.base import Time, metadata

batches = Table(
    "batches",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seq", BigInteger, Identity(), nullable=False),
    Column("tenant", Text, nullable=False),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("endpoint", Text, nullable=False),
    Column("input_file_id", Text, nullable=False),
    Column("completion_window", Text, nullable=False),
    Column("run_order", Text, nullable=False),
    Column("metadata", LargeBinary),
    Column("webhook", Text),
    Column("priority", SmallInteger),
    Column("output_seconds", Double),
    # A retry takes only the lines that are in its original's error file.
    Column("retry_of", Text),
    Column("only_file_id", Text),
    Column("created_at", Time, nullable=False),
    Column("expires_at", Time, nullable=False),
    Column("status", Text, nullable=False),
    # The model or adapter of all its lines. Null if they have several.
    Column("model", Text),
    Column("total", Integer),
    Column("errors", LargeBinary),
    # No more of its lines will be admitted.
    Column("is_loaded", Boolean, nullable=False, server_default=false()),
    # Its window ended before its lines did.
    Column("is_overdue", Boolean, nullable=False, server_default=false()),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("in_progress_at", Time),
    Column("finalizing_at", Time),
    Column("cancelling_at", Time),
    Column("ended_at", Time),
    Column("claim", BigInteger),
    Column("lease_until", Time),
    # Each holds a time, the lines ended and the output tokens. Rates count from the earlier one.
    Column("earlier_sample", ARRAY(Double)),
    Column("later_sample", ARRAY(Double)),
    # The W3C `traceparent` of its first lines and its webhook.
    Column("trace", Text),
    # All of its lines are being erased, so it gets no files.
    Column("is_erased", Boolean, nullable=False, server_default=false()),
    # The API key that created it.
    Column("key_id", Text),
    # It was created through Anthropic's API.
    Column("is_message_batch", Boolean, nullable=False, server_default=false()),
    CheckConstraint(
        "(ended_at IS NULL) = "
        "(status IN ('validating', 'in_progress', 'finalizing', 'cancelling'))",
        name="ended",
    ),
    Index("batches_by_tenant", "tenant", "seq"),
    Index("batches_open", "tenant", postgresql_where=text("ended_at IS NULL")),
    Index("batches_by_age", "ended_at", postgresql_where=text("ended_at IS NOT NULL")),
)

# Lines that have all of these labels are cancelled or erased as they are admitted.
line_filters = Table(
    "line_filters",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("labels", ARRAY(Uuid), primary_key=True),
)

# A batch's counts, sharded like `counters`.
tallies = Table(
    "tallies",
    metadata,
    Column("batch_id", Text, primary_key=True),
    Column("shard", SmallInteger, primary_key=True),
    Column("completed", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("input_tokens", BigInteger, nullable=False),
    Column("cached_tokens", BigInteger, nullable=False),
    Column("output_tokens", BigInteger, nullable=False),
    Column("reasoning_tokens", BigInteger, nullable=False),
)
