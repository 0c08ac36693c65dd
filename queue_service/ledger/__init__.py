"""The ledger: the only truth about requests, and the only place with SQL.

In the order of a request's life: `admission`, `claims`, `checkpoints`, `endings` (and
`cancelling`), `outbox`, `forgetting`. `statuses` and `fleet` only read. SQLAlchemy describes the
tables for Alembic; the statements go straight to asyncpg.
"""
