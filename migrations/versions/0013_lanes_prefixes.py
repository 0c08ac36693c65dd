"""Divide flows into lanes, index queued prompts by prefix, and add each replica's capacity."""

import sqlalchemy as sa
from alembic import op

revision = "0013"
down_revision = "0012"


def upgrade() -> None:
    # All locks come first, so that a deadlock with the running service undoes no long work.
    op.execute("LOCK TABLE ledger.flows, ledger.queue, ledger.replicas")
    op.execute("""
        ALTER TABLE ledger.flows ALTER in_array DROP NOT NULL,
        ADD lane smallint, ADD by_prefix boolean NOT NULL DEFAULT false,
        ADD CONSTRAINT flows_lane_unique
            UNIQUE (model, tenant, priority, source, batch_id, lane, by_prefix)
    """)
    op.execute("UPDATE ledger.flows SET lane = CASE WHEN in_array THEN 256 ELSE 0 END")
    op.execute("ALTER TABLE ledger.queue ADD path bytea, ALTER path SET STATISTICS 0")
    is_ready = sa.text("path IS NOT NULL AND claim IS NULL AND retry_at IS NULL")
    op.create_index("queue_by_path", "queue", ["path"], schema="ledger", postgresql_where=is_ready)
    op.add_column("replicas", sa.Column("capacity", sa.Integer), schema="ledger")
