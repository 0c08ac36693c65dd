"""Add what each tenant has used, and each batch's trace."""

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    shard = sa.Column("shard", sa.SmallInteger, primary_key=True)
    op.create_table("meters", *_key(), shard, *_counts(), schema="ledger")
    op.create_table(
        "usage",
        *_key(),
        *_counts(),
        sa.Column("cost", sa.Numeric),
        sa.Column("unpriced_tokens", sa.BigInteger, nullable=False),
        sa.Index("usage_by_age", "hour"),
        sa.Index("usage_by_batch", "batch_id", postgresql_where=sa.text("batch_id <> ''")),
        schema="ledger",
    )
    op.create_table("usage_totals", _name("tenant"), _name("model"), *_counts(), schema="ledger")
    op.add_column("batches", sa.Column("trace", sa.Text), schema="ledger")


def _name(column: str) -> sa.Column[str]:
    return sa.Column(column, sa.Text, primary_key=True)


def _key() -> list[sa.schema.SchemaItem]:
    hour = sa.Column("hour", sa.DateTime(timezone=True), primary_key=True)
    return [_name("tenant"), hour, _name("model"), _name("batch_id")]


def _counts() -> list[sa.Column[int]]:
    endings = ("succeeded", "failed", "cancelled", "expired")
    tokens = ("input_tokens", "cached_tokens", "output_tokens", "reasoning_tokens")
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in (*endings, *tokens)]
