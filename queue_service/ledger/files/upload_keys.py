"""Idempotency keys of uploads. A file id contains a timestamp, so it can't derive from a key."""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from queue_service.ledger.db.database import Database, Fetcher
from queue_service.ledger.files import files

_REMEMBER = """
    INSERT INTO ledger.upload_keys (key, file_id, fingerprint) VALUES ($1, $2, $3)
    ON CONFLICT (key) DO UPDATE SET file_id = $2, fingerprint = $3
"""


@dataclass(frozen=True, slots=True)
class KeyedUpload:
    """The upload that holds an idempotency key."""

    file: files.File
    fingerprint: str


async def find(through: Fetcher, tenant: str, key: bytes) -> KeyedUpload | None:
    """Return the upload that has this key. A key is free again once its file is gone."""
    statement = "SELECT file_id, fingerprint FROM ledger.upload_keys WHERE key = $1"
    for file_id, fingerprint in await through.fetch(statement, _hashed(tenant, key)):
        if file := await files.find(through, tenant, file_id):
            return KeyedUpload(file, fingerprint)
    return None


async def publish_once(
    database: Database,
    tenant: str,
    key: bytes,
    fingerprint: str,
    publish: Callable[[Fetcher], Awaitable[files.File]],
) -> KeyedUpload:
    """Publish a draft unless another upload has the key. Return the upload that has it."""
    hashed = _hashed(tenant, key)
    async with database.transaction(lock=int.from_bytes(hashed[:7])) as connection:
        if first := await find(connection, tenant, key):
            return first
        file = await publish(connection)
        await connection.execute(_REMEMBER, hashed, file.id, fingerprint)
    return KeyedUpload(file, fingerprint)


def _hashed(tenant: str, key: bytes) -> bytes:
    return hashlib.sha256(tenant.encode() + b"\0" + key).digest()
