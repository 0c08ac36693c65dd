"""The ledger's tables. Wide rows are written once; only narrow ones are updated."""

from sqlalchemy import (
    ARRAY,
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    DateTime,
    Double,
    ForeignKey,
    Identity,
    Index,
    Integer,
    LargeBinary,
    MetaData,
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

SCHEMA = "ledger"

metadata = MetaData(
    schema=SCHEMA,
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "uq": "%(table_name)s_%(column_0_name)s_unique",
        "ck": "%(table_name)s_%(constraint_name)s",
    },
)
_Time = DateTime(timezone=True)


def _request_seq(*, primary_key: bool) -> Column[int]:
    of_request = ForeignKey("requests.seq")
    return Column("seq", BigInteger, of_request, primary_key=primary_key, autoincrement=False)


# JSON is kept as bytes: jsonb reorders keys and refuses NUL.
requests = Table(
    "requests",
    metadata,
    Column("seq", BigInteger, Identity(), primary_key=True),
    Column("id", Uuid, nullable=False, unique=True),
    Column("created_at", _Time, nullable=False),
    Column("priority", SmallInteger, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("custom_id", Text),
    Column("webhook", Text),
    Column("metadata", LargeBinary),
    # Null in a request that was failed on arrival.
    Column("model", Text),
    Column("url", Text),
    Column("body", LargeBinary),
    Column("expires_in", Double),
    # No foreign key: the request that it names may be erased first.
    Column("retry_of", Uuid),
    Column("in_array", Boolean, nullable=False, server_default=false()),
    Column("source", Text),
    Column("batch_id", Text),
    # Where a source wants the status, and the key and headers that it is to have there.
    Column("results_topic", Text),
    Column("return_address", LargeBinary),
    # Its webhook gets OpenAI's events of a response.
    Column("is_background", Boolean, nullable=False, server_default=false()),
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

claim_tokens = Sequence("claim_tokens", metadata=metadata)
flow_ids = Sequence("flow_ids", metadata=metadata)

# A flow goes once it has been empty for a while. With no source or batch, those are ''.
flows = Table(
    "flows",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("head", BigInteger, nullable=False, server_default="0"),
    Column("model", Text, nullable=False),
    Column("tenant", Text, nullable=False),
    Column("priority", SmallInteger, nullable=False),
    Column("in_array", Boolean, nullable=False),
    Column("source", Text, nullable=False),
    Column("batch_id", Text, nullable=False),
    UniqueConstraint("model", "tenant", "priority", "in_array", "source", "batch_id"),
)

weights = Table(
    "weights",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("weight", Double, nullable=False),
    CheckConstraint("weight > 0", name="positive"),
)

# A pause holds the flows that match it in all four names, where '' matches any.
pauses = Table(
    "pauses",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("source", Text, primary_key=True),
    Column("batch_id", Text, primary_key=True),
    Column("by_admin", Boolean, primary_key=True),
    Column("created_at", _Time, nullable=False, server_default=func.now()),
)

# Unfinished work only. A row is running (claim), waiting out a fault (retry_at), or else ready.
queue = Table(
    "queue",
    metadata,
    _request_seq(primary_key=True),
    Column("flow", BigInteger, nullable=False),
    Column("rank", BigInteger, nullable=False),
    Column("is_fresh", Boolean, nullable=False, server_default=true()),
    Column("attempts", Integer, nullable=False, server_default="0"),
    Column("faults", SmallInteger, nullable=False, server_default="0"),
    Column("model", Text, nullable=False),
    Column("claim", BigInteger),
    Column("replica", Uuid),
    Column("started_at", _Time),
    Column("retry_at", _Time),
    Column("expires_at", _Time),
    # How many replicas in a row were lost with it, since its last checkpoint.
    Column("losses", SmallInteger, nullable=False, server_default="0"),
    CheckConstraint("(claim IS NULL) = (replica IS NULL)", name="claim_has_replica"),
    CheckConstraint("claim IS NULL OR retry_at IS NULL", name="runs_or_waits"),
    Index(
        "queue_ready",
        "flow",
        "is_fresh",
        "rank",
        postgresql_where=text("claim IS NULL AND retry_at IS NULL"),
    ),
    Index("queue_held", "replica", postgresql_where=text("replica IS NOT NULL")),
    Index("queue_retrying", "retry_at", postgresql_where=text("retry_at IS NOT NULL")),
    Index("queue_expiring", "expires_at", postgresql_where=text("expires_at IS NOT NULL")),
)

# The output so far is a request's parts in order. They go when it leaves the queue.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("seq", BigInteger, ForeignKey("queue.seq", ondelete="CASCADE"), primary_key=True),
    Column("part", Integer, primary_key=True),
    Column("lineage", Text, nullable=False),
    Column("text", LargeBinary, nullable=False),
    Column("token_ids", LargeBinary, nullable=False),
)

# Requests whose output somebody is following, and so are checkpointed more often.
watches = Table(
    "watches",
    metadata,
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("until", _Time, nullable=False),
)

results = Table(
    "results",
    metadata,
    _request_seq(primary_key=True),
    Column("started_at", _Time),
    Column("finished_at", _Time, nullable=False),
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

# What admission must know of an id that `requests` lacks: it was erased, or cancelled early.
tombstones = Table(
    "tombstones",
    metadata,
    Column("id", Uuid, primary_key=True),
    Column("tenant", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("kept_until", _Time, nullable=False),
    # Where an erased request stood, so that a listing can go on from it.
    Column("seq", BigInteger),
    CheckConstraint("kind IN ('cancelled', 'erased')", name="kind"),
    Index("tombstones_by_age", "kept_until"),
)

# A flow's figures are the sums over the shards, which keep writers off each other's rows.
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

# What upkeep last measured of a model's queue. It can be made again, so its form may change.
outlooks = Table(
    "outlooks",
    metadata,
    Column("model", Text, primary_key=True),
    Column("measured_at", _Time, nullable=False),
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
    Column("lease_until", _Time, nullable=False),
)

# A row is due, unless it is being tried or waits for its next try (retry_at).
outbox = Table(
    "outbox",
    metadata,
    Column("id", BigInteger, Identity(), primary_key=True),
    _request_seq(primary_key=False),
    Column("created_at", _Time, nullable=False, server_default=func.now()),
    Column("retry_at", _Time),
    Column("tries", Integer, nullable=False, server_default="0"),
    Column("kind", Text, nullable=False),
    Column("destination", Text, nullable=False),
    Column("batch_id", Text),
    CheckConstraint("kind IN ('webhook', 'topic')", name="kind"),
    CheckConstraint("(seq IS NULL) <> (batch_id IS NULL)", name="one_subject"),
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
)

webhook_secrets = Table(
    "webhook_secrets",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("secret", Text, primary_key=True),
    # Null in a tenant's current secret. One that was replaced signs until then.
    Column("expires_at", _Time),
    Index(
        "webhook_secrets_current",
        "tenant",
        unique=True,
        postgresql_where=text("expires_at IS NULL"),
    ),
)

signing_keys = Table(
    "signing_keys",
    metadata,
    Column("purpose", Text, primary_key=True),
    Column("secret", LargeBinary, nullable=False),
)

api_keys = Table(
    "api_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("hash", LargeBinary, nullable=False, unique=True),
    Column("tenant", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("name", Text),
    Column("hint", Text, nullable=False),
    Column("created_at", _Time, nullable=False, server_default=func.now()),
    Column("revoked_at", _Time),
)

# A file is unlisted while it is written, and again once it is deleted. Its content goes when
# `expires_at` has passed.
files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created_at", _Time, nullable=False, server_default=func.now()),
    Column("expires_at", _Time, nullable=False),
    Column("size", BigInteger, nullable=False, server_default="0"),
    Column("is_listed", Boolean, nullable=False, server_default=false()),
    Column("tenant", Text, nullable=False),
    Column("purpose", Text),
    Column("filename", Text),
    # The object store that has the parts' data, unless they have it themselves.
    Column("location", Text),
    Index("files_by_tenant", "tenant", "id"),
    Index("files_by_purpose", "tenant", "purpose", "id"),
    Index("files_by_age", "expires_at"),
)

file_parts = Table(
    "file_parts",
    metadata,
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
    Column("start", BigInteger, primary_key=True),
    Column("data", LargeBinary),
)

upload_keys = Table(
    "upload_keys",
    metadata,
    # A hash of the tenant and the idempotency key.
    Column("key", LargeBinary, primary_key=True),
    Column("file_id", Text, ForeignKey("files.id", ondelete="CASCADE"), nullable=False),
    Column("fingerprint", Text, nullable=False),
    Index("upload_keys_by_file", "file_id"),
)

file_totals = Table(
    "file_totals",
    metadata,
    Column("tenant", Text, primary_key=True),
    Column("size", BigInteger, nullable=False),
)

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
    Column("created_at", _Time, nullable=False),
    Column("expires_at", _Time, nullable=False),
    Column("status", Text, nullable=False),
    Column("model", Text),
    Column("total", Integer),
    Column("errors", LargeBinary),
    # No more of its lines will be admitted.
    Column("is_loaded", Boolean, nullable=False, server_default=false()),
    # Its window ended before its lines did.
    Column("is_overdue", Boolean, nullable=False, server_default=false()),
    Column("output_file_id", Text),
    Column("error_file_id", Text),
    Column("in_progress_at", _Time),
    Column("finalizing_at", _Time),
    Column("cancelling_at", _Time),
    Column("ended_at", _Time),
    Column("claim", BigInteger),
    Column("lease_until", _Time),
    # Each is the time, the lines ended and the output tokens. Rates are since the earlier one.
    Column("earlier_sample", ARRAY(Double)),
    Column("later_sample", ARRAY(Double)),
    CheckConstraint(
        "(ended_at IS NULL) = "
        "(status IN ('validating', 'in_progress', 'finalizing', 'cancelling'))",
        name="ended",
    ),
    Index("batches_by_tenant", "tenant", "seq"),
    Index("batches_open", "tenant", postgresql_where=text("ended_at IS NULL")),
    Index("batches_by_age", "ended_at", postgresql_where=text("ended_at IS NOT NULL")),
)

# A batch's counts, in shards as `counters` are.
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
