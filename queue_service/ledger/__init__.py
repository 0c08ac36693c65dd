"""The ledger: the service's state in Postgres, and the only package that contains SQL.

- `db/`: connections, notifications, table definitions and the migration runner.
- `queue/`: a request's state changes, in order: `admission`, `claims`, `checkpoints`, `completion`,
  `outbox`.
- `requests/`: reading, searching, cancelling and erasing requests.
- `batches/` and `files/`: batches, and their input and output files.
- `fleet/`: the leader's lock, the fleet's plan, and what replicas share.
- `stats/`: measurements for scaling and monitoring.
- `auth/`: API keys and signing secrets.

SQLAlchemy only describes the tables for Alembic. Statements are plain SQL, sent through asyncpg.

To add a column:

1. Add it to its table in `db/tables/`.
2. Add a migration in `migrations/versions/`, and set `SCHEMA_VERSION` in `db/database.py` to its
   number. Make the column nullable or give it a default, because the previous release keeps running
   during an upgrade. If it can hold user content, also `SET STATISTICS 0` on it.
3. Use it in the statements. A request's column is written in `queue/admission.py`, a result's in
   `queue/completion.py`, and both are read in `queue/status_rows.py`.
4. Run `tests/ledger/db`, which compares the migrated schema with the table definitions.
"""
