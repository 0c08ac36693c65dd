"""Add files and batches, and what sources and background responses keep with a request."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _requests()
    _files()
    _batches()
    _outbox()


def _flag(name: str) -> sa.Column[bool]:
    return sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false())


def _requests() -> None:
    for column in (
        sa.Column("results_topic", sa.Text),
        sa.Column("return_address", sa.LargeBinary),
        _flag("is_background"),
    ):
        op.add_column("requests", column, schema="ledger")


def _files() -> None:
    op.create_table(
        "files",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now()),
        sa.Column("expires_at", _TIME, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False, server_default="0"),
        _flag("is_listed"),
        sa.Column("tenant", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("purpose", "filename", "location")),
        sa.Index("files_by_tenant", "tenant", "id"),
        sa.Index("files_by_purpose", "tenant", "purpose", "id"),
        sa.Index("files_by_age", "expires_at"),
        schema="ledger",
    )
    op.create_table(
        "file_parts",
        sa.Column("file_id", sa.Text, sa.ForeignKey("ledger.files.id"), primary_key=True),
        sa.Column("start", sa.BigInteger, primary_key=True),
        sa.Column("data", sa.LargeBinary),
        schema="ledger",
    )
    # Compressing a part took four times as long as storing it.
    op.execute("ALTER TABLE ledger.file_parts ALTER data SET STORAGE EXTERNAL")
    of_file = sa.ForeignKey("ledger.files.id", ondelete="CASCADE")
    op.create_table(
        "upload_keys",
        sa.Column("key", sa.LargeBinary, primary_key=True),
        sa.Column("file_id", sa.Text, of_file, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Index("upload_keys_by_file", "file_id"),
        schema="ledger",
    )
    op.create_table(
        "file_totals",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("size", sa.BigInteger, nullable=False),
        schema="ledger",
    )


def _batches() -> None:
    asked = ("tenant", "endpoint", "input_file_id", "completion_window")
    later = ("in_progress_at", "finalizing_at", "cancelling_at", "ended_at", "lease_until")
    texts = ("webhook", "retry_of", "only_file_id", "model", "output_file_id", "error_file_id")
    op.create_table(
        "batches",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("seq", sa.BigInteger, sa.Identity(), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in (*asked, "status", "run_order")),
        *(sa.Column(name, sa.Text) for name in texts),
        *(sa.Column(name, _TIME, nullable=False) for name in ("created_at", "expires_at")),
        *(sa.Column(name, _TIME) for name in later),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        sa.Column("metadata", sa.LargeBinary),
        sa.Column("errors", sa.LargeBinary),
        sa.Column("priority", sa.SmallInteger),
        sa.Column("output_seconds", sa.Double),
        sa.Column("total", sa.Integer),
        sa.Column("claim", sa.BigInteger),
        _flag("is_loaded"),
        _flag("is_overdue"),
        *(sa.Column(name, sa.ARRAY(sa.Double)) for name in ("earlier_sample", "later_sample")),
        sa.CheckConstraint(
            "(ended_at IS NULL) = "
            "(status IN ('validating', 'in_progress', 'finalizing', 'cancelling'))",
            name="ended",
        ),
        sa.Index("batches_by_tenant", "tenant", "seq"),
        sa.Index("batches_open", "tenant", postgresql_where=sa.text("ended_at IS NULL")),
        sa.Index("batches_by_age", "ended_at", postgresql_where=sa.text("ended_at IS NOT NULL")),
        schema="ledger",
    )
    counts = ("completed", "failed", "input_tokens", "cached_tokens", "output_tokens")
    op.create_table(
        "tallies",
        sa.Column("batch_id", sa.Text, primary_key=True),
        sa.Column("shard", sa.SmallInteger, primary_key=True),
        *(sa.Column(n, sa.BigInteger, nullable=False) for n in (*counts, "reasoning_tokens")),
        schema="ledger",
    )


def _outbox() -> None:
    op.alter_column("outbox", "seq", nullable=True, schema="ledger")
    op.add_column("outbox", sa.Column("batch_id", sa.Text), schema="ledger")
    op.create_check_constraint(
        "one_subject", "outbox", "(seq IS NULL) <> (batch_id IS NULL)", schema="ledger"
    )
    is_set = sa.text("batch_id IS NOT NULL")
    op.create_index(
        "outbox_by_batch", "outbox", ["batch_id"], schema="ledger", postgresql_where=is_set
    )
