"""The ledger: the service's state in Postgres, and the only package that queries it.

- `db/`: connections, notifications, table definitions and the migration runner.
- `queue/`: a request's state changes, in order: `admission`, `claims`, `checkpoints`, `completion`,
  `outbox`.
- `requests/`: reading, searching, cancelling and erasing requests.
- `batches/` and `files/`: batches, and their input and output files.
- `fleet/`: the leader's lock, the fleet's plan, and what replicas share.
- `stats/`: measurements for scaling and monitoring.
- `tenants/`: budgets and rate limits.
- `auth/`: API keys, signing secrets and the audit list.

SQLAlchemy only describes the tables for Alembic. Statements are plain SQL, sent through asyncpg.
CONTRIBUTING.md says how to add a column.
"""
