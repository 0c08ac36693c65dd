"""Reserve an idempotency key for its body while the request is on Kafka."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    now = sa.func.now()
    op.create_table(
        "key_reservations",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        sa.Column("reserved_at", sa.DateTime(timezone=True), nullable=False, server_default=now),
        schema="ledger",
        prefixes=["UNLOGGED"],
    )
