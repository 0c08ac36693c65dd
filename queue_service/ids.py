"""Request ids: `req_` and 128 bits in hex."""

import hashlib
import re
import secrets
from uuid import UUID

_PREFIX = "req_"
PATTERN = r"^req_[0-9a-f]{32}$"


def fresh() -> str:
    return _PREFIX + secrets.token_hex(16)


def from_key(tenant: str, idempotency_key: str) -> str:
    """The same for every sender, so that a key is one request however it arrives."""
    return _derive(b"key", tenant.encode(), idempotency_key.encode())


def from_record(topic: str, partition: int, offset: int, timestamp: int, value: bytes) -> str:
    """The time and content keep a topic that is made anew from colliding with the old one."""
    return _derive(b"record", f"{topic}/{partition}/{offset}/{timestamp}".encode(), value)


def is_id(text: str) -> bool:
    return re.fullmatch(PATTERN, text) is not None


def to_uuid(request_id: str) -> UUID:
    return UUID(request_id.removeprefix(_PREFIX))


def from_hex(digits: str) -> str:
    return _PREFIX + digits


def _derive(*parts: bytes) -> str:
    return _PREFIX + hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
