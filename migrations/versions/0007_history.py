"""Add the recent past of each model's queue."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    sums = ("seconds", "queued", "running", "ready_replicas", "arriving", "ending", "tokens")
    op.create_table(
        "history",
        sa.Column("step", sa.Integer, primary_key=True),
        sa.Column("at", sa.DateTime(timezone=True), primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        *(sa.Column(name, sa.Double, nullable=False) for name in sums),
        schema="ledger",
    )
    op.create_table(
        "closed_flows",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("admitted", sa.BigInteger, nullable=False),
        schema="ledger",
    )
