"""Requests, their results, and the outbox."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    SmallInteger,
    Table,
    Text,
    Uuid,
    false,
    func,
    text,
)

from queue_service.ledger.db.tables.base import Time, metadata, request_seq

# JSON is kept as bytes: jsonb reorders keys and refuses NUL.
requests = Table(
    "requests",
    metadata,
    Column("seq", BigInteger, Identity(), primary_key=True),
    Column("id", Uuid, nullable=False, unique=True),
    Column("created_at", Time, nullable=False),
    Column("priority", SmallInteger, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("custom_id", Text),
    Column("webhook", Text),
    Column("metadata", LargeBinary),
    # Null in a request that was failed on arrival. `model` may be an adapter of its flow's model.
    Column("model", Text),
    Column("url", Text),
    Column("body", LargeBinary),
    Column("expires_in", Double),
    # No foreign key: the request that it names may be erased first.
    Column("retry_of", Uuid),
    Column("in_array", Boolean, nullable=False, server_default=false()),
    Column("source", Text),
    Column("batch_id", Text),
    # A source's results topic, and the key and headers for the record that is written there.
    Column("results_topic", Text),
    Column("return_address", LargeBinary),
    # A background response, whose webhook gets OpenAI's response events.
    Column("is_background", Boolean, nullable=False, server_default=false()),
    # The W3C `traceparent` that is the parent of its spans.
    Column("trace", Text),
    # The bytes of its body and its expected answer. Where it is null, the body alone counts.
    Column("footprint", Integer),
    # See `protocol.accounts`.
    Column("account", Text),
    Index("requests_by_batch", "batch_id", "seq", postgresql_where=text("batch_id IS NOT NULL")),
    Index("requests_by_original", "retry_of", "seq", postgresql_where=text("retry_of IS NOT NULL")),
    Index("requests_by_tenant", "tenant", "seq"),
    Index("requests_by_model", "tenant", "model", "seq"),
    Index(
        "requests_by_custom_id", "custom_id", "seq", postgresql_where=text("custom_id IS NOT NULL")
    ),
)

labels = Table(
    "labels",
    metadata,
    Column("label", Uuid, primary_key=True),
    Column("seq", BigInteger, ForeignKey("requests.seq", ondelete="CASCADE"), primary_key=True),
    Index("labels_by_request", "seq"),
)

results = Table(
    "results",
    metadata,
    request_seq(primary_key=True),
    Column("started_at", Time),
    Column("finished_at", Time, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("status", Text, nullable=False),
    Column("revision", Text),
    Column("error_code", Text),
    Column("error_message", Text),
    Column("response", LargeBinary),
    Column("tenant", Text, nullable=False),
    CheckConstraint("status IN ('succeeded', 'failed', 'cancelled', 'expired')", name="end_state"),
    CheckConstraint("(status = 'succeeded') = (response IS NOT NULL)", name="success_has_response"),
    CheckConstraint("(status = 'succeeded') = (error_code IS NULL)", name="others_have_error"),
    Index("results_by_state", "tenant", "status", "seq"),
    Index("results_by_age", "finished_at"),
)

# Ids that are not in `requests` because they were erased, or cancelled before admission.
tombstones = Table(
    "tombstones",
    metadata,
    Column("id", Uuid, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("kept_until", Time, nullable=False),
    # An erased request's `seq`, so that a listing can continue from it.
    Column("seq", BigInteger),
    CheckConstraint("kind IN ('cancelled', 'erased')", name="kind"),
    Index("tombstones_by_age", "kept_until"),
)

key_reservations = Table(
    "key_reservations",
    metadata,
    Column("id", Uuid, primary_key=True),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("reserved_at", Time, nullable=False, server_default=func.now()),
    prefixes=["UNLOGGED"],
)

# A row is due unless `retry_at` is set, which covers a try in progress and a wait to retry.
outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    request_seq(primary_key=False),
    Column("created_at", Time, nullable=False, server_default=func.now()),
    Column("retry_at", Time),
    Column("tries", Integer, nullable=False, server_default="0"),
    Column("kind", Text, nullable=False),
    Column("destination", Text, nullable=False),
    Column("batch_id", Text),
    # An alert is a webhook about neither a request nor a batch, and so holds its own content.
    Column("url", Text),
    Column("event", LargeBinary),
    CheckConstraint("kind IN ('webhook', 'topic', 'alert')", name="kind"),
    CheckConstraint("num_nonnulls(seq, batch_id, event) = 1", name="one_subject"),
    Index("outbox_by_batch", "batch_id", postgresql_where=text("batch_id IS NOT NULL")),
    Index("outbox_due", "kind", "destination", "id", postgresql_where=text("retry_at IS NULL")),
    Index("outbox_by_request", "seq"),
    Index("outbox_retrying", "retry_at", postgresql_where=text("retry_at IS NOT NULL")),
)

positions = Table(
    "positions",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("generation", Text, nullable=False),
    Column("next_offset", BigInteger, nullable=False),
    Column("leader_epoch", Integer),
    # The offset that the epoch was stored with. An earlier release moves `next_offset` alone.
    Column("epoch_offset", BigInteger),
)
