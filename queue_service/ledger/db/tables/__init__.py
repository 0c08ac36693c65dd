"""The ledger's tables. Wide rows are written once; only narrow ones are updated."""

from queue_service.ledger.db.tables import (
    access,
    batches,
    files,
    fleet,
    history,
    queue,
    requests,
    tenants,
    usage,
)
from queue_service.ledger.db.tables.base import SCHEMA, metadata

__all__ = [
    "SCHEMA",
    "access",
    "batches",
    "files",
    "fleet",
    "history",
    "metadata",
    "queue",
    "requests",
    "tenants",
    "usage",
]
