"""Add the commit that all replicas of a model load."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"


def upgrade() -> None:
    op.create_table(
        "pinned_revisions",
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("model", "weights", "revision")),
        sa.Column("commit_hash", sa.Text, nullable=False),
        schema="ledger",
    )
