"""Keep users' content and secrets out of pg_statistic, where an erasure does not reach them."""

from alembic import op

revision = "0010"
down_revision = "0009"

_COLUMNS = {
    "requests": {
        **dict.fromkeys(("fingerprint", "metadata", "body", "return_address"), "bytea"),
        **dict.fromkeys(("custom_id", "webhook"), "text"),
    },
    "results": {"response": "bytea", "error_message": "text"},
    "labels": {"label": "uuid"},
    "checkpoints": {"text": "bytea", "token_ids": "bytea"},
    "key_reservations": {"fingerprint": "bytea"},
    "batches": {"fingerprint": "bytea", "metadata": "bytea", "errors": "bytea", "webhook": "text"},
    "line_filters": {"labels": "uuid[]"},
    "files": {"filename": "text"},
    "file_parts": {"data": "bytea"},
    "upload_keys": {"fingerprint": "text"},
    "replicas": {"error": "text"},
    "webhook_secrets": {"secret": "text"},
    "signing_keys": {"secret": "bytea"},
}


def upgrade() -> None:
    # All locks come first, so that a deadlock with the running service undoes no long work.
    op.execute(f"LOCK TABLE {', '.join(f'ledger.{table}' for table in _COLUMNS)}")
    for table, columns in _COLUMNS.items():
        # Giving a column its own type again drops its statistics. That needs no superuser, and
        # rewrites no row.
        changes = (
            f"ALTER {name} TYPE {kind}, ALTER {name} SET STATISTICS 0"
            for name, kind in columns.items()
        )
        op.execute(f"ALTER TABLE ledger.{table} {', '.join(changes)}")
    # A change of type also resets this.
    op.execute("ALTER TABLE ledger.file_parts ALTER data SET STORAGE EXTERNAL")
