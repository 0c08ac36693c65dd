"""Add the fleet's plans, and each request's trace."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("requests", sa.Column("trace", sa.Text), schema="ledger")
    op.create_table(
        "plans",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("decided_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("figures", sa.LargeBinary, nullable=False),
        schema="ledger",
    )
