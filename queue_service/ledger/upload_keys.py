"""The idempotency keys of uploads.

A file's id holds its time, so it can't be derived from a key as other ids are. A key is a row of
`files` that has no tenant and no content, and so the sweep takes it when its file expires. Its
`filename` is the file's id, and its `purpose` the upload's fingerprint.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from queue_service.ledger import files
from queue_service.ledger.database import Database

_REMEMBER = """
INSERT INTO ledger.files (id, tenant, filename, purpose, expires_at) VALUES ($1, '', $2, $3, $4)
ON CONFLICT (id) DO UPDATE SET filename = $2, purpose = $3, expires_at = $4
"""


@dataclass(frozen=True, slots=True)
class Taken:
    file: files.File
    fingerprint: str


async def find(through: files.Fetcher, tenant: str, key: bytes) -> Taken | None:
    """The upload that has a key. The key is free again once the file has gone."""
    statement = "SELECT filename, purpose FROM ledger.files WHERE id = $1"
    for file_id, fingerprint in await through.fetch(statement, _row_id(tenant, key)):
        if file := await files.find(through, tenant, file_id):
            return Taken(file, fingerprint)
    return None


async def once(
    database: Database,
    tenant: str,
    key: bytes,
    fingerprint: str,
    publish: Callable[[files.Fetcher], Awaitable[files.File]],
) -> Taken:
    """Publish a draft, unless another upload has taken the key. Return the one that has it."""
    row_id = _row_id(tenant, key)
    async with database.transaction(lock=int(row_id[-15:], 16)) as connection:
        if first := await find(connection, tenant, key):
            return first
        file = await publish(connection)
        await connection.execute(_REMEMBER, row_id, file.id, fingerprint, file.expires_at)
    return Taken(file, fingerprint)


def _row_id(tenant: str, key: bytes) -> str:
    return "key-" + hashlib.sha256(tenant.encode() + b"\0" + key).hexdigest()
