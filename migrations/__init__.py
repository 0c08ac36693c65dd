"""Alembic migrations of the ledger. `queue-service migrate` applies them."""
