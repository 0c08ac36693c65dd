"""Add checkpoints, API keys, rotation of webhook secrets, retries and erasure."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"

_TIME = sa.DateTime(timezone=True)


def upgrade() -> None:
    _checkpoints()
    _credentials()
    _after_the_end()


def _checkpoints() -> None:
    losses = sa.Column("losses", sa.SmallInteger, nullable=False, server_default="0")
    op.add_column("queue", losses, schema="ledger")
    in_queue = sa.ForeignKey("ledger.queue.seq", ondelete="CASCADE")
    op.create_table(
        "checkpoints",
        sa.Column("seq", sa.BigInteger, in_queue, primary_key=True),
        sa.Column("part", sa.Integer, primary_key=True),
        sa.Column("lineage", sa.Text, nullable=False),
        sa.Column("text", sa.LargeBinary, nullable=False),
        sa.Column("token_ids", sa.LargeBinary, nullable=False),
        schema="ledger",
    )


def _credentials() -> None:
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("hash", sa.LargeBinary, nullable=False, unique=True),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("admin", sa.Boolean, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("hint", sa.Text, nullable=False),
        sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now()),
        sa.Column("revoked_at", _TIME),
        schema="ledger",
    )
    table = "webhook_secrets"
    op.add_column(table, sa.Column("expires_at", _TIME), schema="ledger")
    op.drop_constraint(f"{table}_pk", table, schema="ledger")
    op.create_primary_key(f"{table}_pk", table, ["tenant", "secret"], schema="ledger")
    op.create_index(
        f"{table}_current",
        table,
        ["tenant"],
        schema="ledger",
        unique=True,
        postgresql_where=sa.text("expires_at IS NULL"),
    )


def _after_the_end() -> None:
    op.add_column("requests", sa.Column("expires_in", sa.Double), schema="ledger")
    op.execute(
        "UPDATE ledger.requests r SET expires_in = extract(epoch FROM q.expires_at - r.created_at) "
        "FROM ledger.queue q WHERE q.seq = r.seq AND q.expires_at IS NOT NULL"
    )
    op.add_column("requests", sa.Column("retry_of", sa.Uuid), schema="ledger")
    op.create_index("results_by_age", "results", ["finished_at"], schema="ledger")
    op.create_index("outbox_by_request", "outbox", ["seq"], schema="ledger")
    op.create_table(
        "tombstones",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("kept_until", _TIME, nullable=False),
        sa.Column("seq", sa.BigInteger),
        sa.CheckConstraint("kind IN ('cancelled', 'erased')", name="kind"),
        sa.Index("tombstones_by_age", "kept_until"),
        schema="ledger",
    )
