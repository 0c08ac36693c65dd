"""Let a cancel or an erase reach the lines of a batch that are not admitted yet."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.create_table(
        "line_filters",
        sa.Column("batch_id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, primary_key=True),
        sa.Column("labels", sa.ARRAY(sa.Uuid), primary_key=True),
        schema="ledger",
    )
    is_erased = sa.Column("is_erased", sa.Boolean, nullable=False, server_default=sa.false())
    op.add_column("batches", is_erased, schema="ledger")
