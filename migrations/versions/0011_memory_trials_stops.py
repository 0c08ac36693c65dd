"""Add what bounds a replica's memory, shares a server in trials, and counts stopped requests."""

import sqlalchemy as sa
from alembic import op

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.add_column("requests", sa.Column("footprint", sa.Integer), schema="ledger")
    counts = {"strikes": sa.SmallInteger, "input_tokens": sa.Integer, "output_tokens": sa.Integer}
    for name, kind in counts.items():
        column: sa.Column[int] = sa.Column(name, kind, nullable=False, server_default="0")
        op.add_column("queue", column, schema="ledger")
    op.add_column("replicas", sa.Column("server", sa.Text), schema="ledger")
    for name in ("ticket", "yields_to"):
        op.add_column("replicas", sa.Column(name, sa.BigInteger), schema="ledger")
    op.create_table(
        "stopped_claims",
        sa.Column("claim", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column(
            "stopped_at", sa.DateTime(timezone=True), nullable=False, server_default=sa.func.now()
        ),
        *(
            sa.Column(name, sa.Integer, nullable=False)
            for name in ("input_tokens", "output_tokens")
        ),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("tenant", "model")),
        sa.Column("batch_id", sa.Text),
        schema="ledger",
    )
