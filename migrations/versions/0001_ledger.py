"""Create the ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _requests()
    _queue()
    _results()
    _outbox()
    _bookkeeping()


def _requests() -> None:
    op.create_table(
        "requests",
        sa.Column("seq", sa.BigInteger, sa.Identity(), primary_key=True),
        sa.Column("id", sa.Uuid, nullable=False, unique=True),
        sa.Column("created_at", _TIME, nullable=False),
        sa.Column("priority", sa.SmallInteger, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        sa.Column("custom_id", sa.Text),
        sa.Column("webhook", sa.Text),
        sa.Column("metadata", sa.LargeBinary),
        sa.Column("model", sa.Text),
        sa.Column("url", sa.Text),
        sa.Column("body", sa.LargeBinary),
        sa.Index("requests_by_tenant", "tenant", "seq"),
        sa.Index("requests_by_model", "tenant", "model", "seq"),
        _partial("requests_by_custom_id", "custom_id IS NOT NULL", "custom_id", "seq"),
        schema="ledger",
    )


def _queue() -> None:
    op.execute("CREATE SEQUENCE ledger.claim_tokens")
    ready = "claim IS NULL AND retry_at IS NULL"
    op.create_table(
        "queue",
        _request_seq(primary_key=True),
        sa.Column("rank", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("faults", sa.SmallInteger, nullable=False, server_default="0"),
        sa.Column("priority", sa.SmallInteger, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("claim", sa.BigInteger),
        sa.Column("replica", sa.Uuid),
        sa.Column("started_at", _TIME),
        sa.Column("retry_at", _TIME),
        sa.Column("expires_at", _TIME),
        sa.CheckConstraint("(claim IS NULL) = (replica IS NULL)", name="claim_has_replica"),
        sa.CheckConstraint("claim IS NULL OR retry_at IS NULL", name="runs_or_waits"),
        _partial("queue_ready", ready, "model", sa.text("priority DESC"), "rank"),
        _partial("queue_held", "replica IS NOT NULL", "replica"),
        _partial("queue_retrying", "retry_at IS NOT NULL", "retry_at"),
        _partial("queue_expiring", "expires_at IS NOT NULL", "expires_at"),
        schema="ledger",
    )
    _vacuum_often("queue")


def _results() -> None:
    succeeded = "(status = 'succeeded')"
    op.create_table(
        "results",
        _request_seq(primary_key=True),
        sa.Column("started_at", _TIME),
        sa.Column("finished_at", _TIME, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("revision", sa.Text),
        sa.Column("error_code", sa.Text),
        sa.Column("error_message", sa.Text),
        sa.Column("response", sa.LargeBinary),
        sa.CheckConstraint(
            "status IN ('succeeded', 'failed', 'cancelled', 'expired')", name="end_state"
        ),
        sa.CheckConstraint(f"{succeeded} = (response IS NOT NULL)", name="success_has_response"),
        sa.CheckConstraint(f"{succeeded} = (error_code IS NULL)", name="others_have_error"),
        _partial("results_unusual", "status <> 'succeeded'", "status", "seq"),
        schema="ledger",
    )


def _outbox() -> None:
    op.create_table(
        "outbox",
        sa.Column("id", sa.BigInteger, sa.Identity(), primary_key=True),
        _request_seq(primary_key=False),
        sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now()),
        sa.Column("retry_at", _TIME),
        sa.Column("tries", sa.Integer, nullable=False, server_default="0"),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("destination", sa.Text, nullable=False),
        sa.CheckConstraint("kind IN ('webhook', 'topic')", name="kind"),
        _partial("outbox_due", "retry_at IS NULL", "kind", "destination", "id"),
        _partial("outbox_retrying", "retry_at IS NOT NULL", "retry_at"),
        schema="ledger",
    )
    _vacuum_often("outbox")


def _bookkeeping() -> None:
    op.create_table(
        "counters",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("shard", sa.SmallInteger, primary_key=True),
        sa.Column("unfinished", sa.BigInteger, nullable=False),
        schema="ledger",
    )
    op.create_table(
        "replicas",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("host", sa.Text, nullable=False),
        sa.Column("pid", sa.Integer, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("revision", sa.Text),
        sa.Column("error", sa.Text),
        sa.Column("lease_until", _TIME, nullable=False),
        schema="ledger",
    )
    op.create_table(
        "positions",
        sa.Column("topic", sa.Text, primary_key=True),
        sa.Column("partition", sa.Integer, primary_key=True),
        sa.Column("generation", sa.Text, nullable=False),
        sa.Column("next_offset", sa.BigInteger, nullable=False),
        schema="ledger",
    )
    op.create_table(
        "webhook_secrets",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("secret", sa.Text, nullable=False),
        schema="ledger",
    )


def _request_seq(*, primary_key: bool) -> sa.Column[int]:
    key = sa.ForeignKey("ledger.requests.seq")
    return sa.Column(
        "seq", sa.BigInteger, key, primary_key=primary_key, nullable=False, autoincrement=False
    )


def _partial(name: str, where: str, *columns: str | sa.TextClause) -> sa.Index:
    return sa.Index(name, *columns, postgresql_where=sa.text(where))


def _vacuum_often(table: str) -> None:
    """Dead rows gather just where the next scan starts, however large the rest of the table is."""
    op.execute(
        f"ALTER TABLE ledger.{table} SET (autovacuum_vacuum_scale_factor = 0, "
        "autovacuum_vacuum_threshold = 5000, vacuum_index_cleanup = on, vacuum_truncate = false)"
    )
