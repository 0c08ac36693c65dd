"""Divide the queue into flows, and add pauses, the index of metadata, and what watching needs."""

import sqlalchemy as sa
from alembic import op

from queue_service.ledger.queue.labels import labels_of

revision = "0003"
down_revision = "0002"

_TIME = sa.DateTime(timezone=True)
_READY = sa.text("claim IS NULL AND retry_at IS NULL")


def upgrade() -> None:
    _origins()
    _flows()
    _queue()
    _counters()
    _controls()
    _labels()
    _results()
    _watching()


def _origins() -> None:
    in_array = sa.Column("in_array", sa.Boolean, nullable=False, server_default=sa.false())
    for column in (in_array, sa.Column("source", sa.Text), sa.Column("batch_id", sa.Text)):
        op.add_column("requests", column, schema="ledger")
    for index, name in (("requests_by_batch", "batch_id"), ("requests_by_original", "retry_of")):
        is_set = sa.text(f"{name} IS NOT NULL")
        op.create_index(index, "requests", [name, "seq"], schema="ledger", postgresql_where=is_set)


def _flows() -> None:
    op.execute("CREATE SEQUENCE ledger.flow_ids")
    key = ("model", "tenant", "priority", "in_array", "source", "batch_id")
    op.create_table(
        "flows",
        sa.Column("id", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("head", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("tenant", sa.Text, nullable=False),
        sa.Column("priority", sa.SmallInteger, nullable=False),
        sa.Column("in_array", sa.Boolean, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("batch_id", sa.Text, nullable=False),
        sa.UniqueConstraint(*key),
        schema="ledger",
    )
    op.execute(f"""
        INSERT INTO ledger.flows (id, {", ".join(key)})
        SELECT nextval('ledger.flow_ids'), q.model, r.tenant, q.priority, false, '', ''
        FROM ledger.queue q JOIN ledger.requests r USING (seq)
        GROUP BY q.model, r.tenant, q.priority
    """)


def _queue() -> None:
    op.drop_index("queue_ready", "queue", schema="ledger")
    op.alter_column("queue", "rank", type_=sa.BigInteger, schema="ledger")
    op.add_column("queue", sa.Column("flow", sa.BigInteger), schema="ledger")
    is_fresh = sa.Column("is_fresh", sa.Boolean, nullable=False, server_default=sa.true())
    op.add_column("queue", is_fresh, schema="ledger")
    op.execute("""
        UPDATE ledger.queue q SET flow = placed.flow, rank = placed.rank, is_fresh = attempts = 0
        FROM (
            SELECT q.seq, f.id AS flow,
                   row_number() OVER (PARTITION BY f.id ORDER BY q.rank) - 1 AS rank
            FROM ledger.queue q JOIN ledger.requests r USING (seq) JOIN ledger.flows f
              ON (f.model, f.tenant, f.priority) = (q.model, r.tenant, q.priority)
        ) placed
        WHERE q.seq = placed.seq
    """)
    op.alter_column("queue", "flow", nullable=False, schema="ledger")
    op.drop_column("queue", "priority", schema="ledger")
    order = ["flow", "is_fresh", "rank"]
    op.create_index("queue_ready", "queue", order, schema="ledger", postgresql_where=_READY)


def _counters() -> None:
    op.drop_table("counters", schema="ledger")
    counts = ("admitted", "unfinished", "served", "tokens")
    op.create_table(
        "counters",
        sa.Column("flow", sa.BigInteger, primary_key=True),
        sa.Column("shard", sa.SmallInteger, primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        schema="ledger",
    )
    op.execute("""
        INSERT INTO ledger.counters
        SELECT flow, 0, count(*), count(*), 0, 0 FROM ledger.queue GROUP BY flow
    """)


def _controls() -> None:
    op.create_table(
        "weights",
        sa.Column("tenant", sa.Text, primary_key=True),
        sa.Column("weight", sa.Double, nullable=False),
        sa.CheckConstraint("weight > 0", name="positive"),
        schema="ledger",
    )
    op.create_table(
        "pauses",
        *(sa.Column(n, sa.Text, primary_key=True) for n in ("tenant", "model", "source")),
        sa.Column("batch_id", sa.Text, primary_key=True),
        sa.Column("by_admin", sa.Boolean, primary_key=True),
        sa.Column("created_at", _TIME, nullable=False, server_default=sa.func.now()),
        schema="ledger",
    )


def _labels() -> None:
    of_request = sa.ForeignKey("ledger.requests.seq", ondelete="CASCADE")
    labels = op.create_table(
        "labels",
        sa.Column("label", sa.Uuid, primary_key=True),
        sa.Column("seq", sa.BigInteger, of_request, primary_key=True),
        sa.Index("labels_by_request", "seq"),
        schema="ledger",
    )
    group = sa.text("""
        SELECT seq, tenant, metadata FROM ledger.requests
        WHERE seq > :after AND metadata IS NOT NULL ORDER BY seq LIMIT 1000
    """)
    after = 0
    while rows := op.get_bind().execute(group, {"after": after}).all():
        found = [{"label": x, "seq": r.seq} for r in rows for x in labels_of(r.tenant, r.metadata)]
        op.bulk_insert(labels, found)
        after = rows[-1].seq


def _results() -> None:
    op.drop_index("results_unusual", "results", schema="ledger")
    op.add_column("results", sa.Column("tenant", sa.Text), schema="ledger")
    op.execute(
        "UPDATE ledger.results x SET tenant = r.tenant FROM ledger.requests r WHERE r.seq = x.seq"
    )
    op.alter_column("results", "tenant", nullable=False, schema="ledger")
    op.create_index("results_by_state", "results", ["tenant", "status", "seq"], schema="ledger")


def _watching() -> None:
    op.create_table(
        "watches",
        sa.Column("seq", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("until", _TIME, nullable=False),
        schema="ledger",
    )
    op.create_table(
        "signing_keys",
        sa.Column("purpose", sa.Text, primary_key=True),
        sa.Column("secret", sa.LargeBinary, nullable=False),
        schema="ledger",
    )
    op.create_table(
        "outlooks",
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("measured_at", _TIME, nullable=False),
        sa.Column("figures", sa.LargeBinary, nullable=False),
        schema="ledger",
    )
