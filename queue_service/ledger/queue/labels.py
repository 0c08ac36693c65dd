"""The metadata index. A label is a hash of a tenant, a key and a value."""

import hashlib
from typing import Any
from uuid import UUID

import orjson

from queue_service.protocol.limits import MAX_METADATA_KEYS
from queue_service.protocol.selector import as_text


def label(tenant: str, key: str, value: str) -> UUID:
    """Return a label. Labels are stored, so this hash must never change."""
    return UUID(bytes=hashlib.sha256(orjson.dumps([tenant, key, value])).digest()[:16])


def labels_of(tenant: str, metadata: bytes) -> list[UUID]:
    """Nulls, arrays and objects get no label. A whole float, such as 7.0, also gets that of 7."""
    entries: list[tuple[str, Any]] = list(orjson.loads(metadata).items())[:MAX_METADATA_KEYS]
    entries += [(k, str(int(v))) for k, v in entries if isinstance(v, float) and v.is_integer()]
    return [
        label(tenant, key, as_text(value))
        for key, value in entries
        if isinstance(value, str | int | float)
    ]
