"""Request ids are `req_` and 128 bits in hex. Batch ids are `batch_` and 96 bits."""

import hashlib
import re
import secrets
from uuid import UUID

_PREFIX = "req_"
PATTERN = r"^req_[0-9a-f]{32}$"

_BATCH_PREFIX = "batch_"
LAST_LINE = 2**32 - 1


def fresh() -> str:
    """A new random request id."""
    return _PREFIX + secrets.token_hex(16)


def from_key(tenant: str, idempotency_key: str) -> str:
    """The id for an idempotency key. It is the same whether the request comes by HTTP or Kafka."""
    return _derive(b"key", tenant.encode(), idempotency_key.encode())


def from_record(topic: str, partition: int, offset: int, timestamp: int, value: bytes) -> str:
    """The id for a Kafka record. Its time and value prevent collisions if a topic is recreated."""
    return _derive(b"record", f"{topic}/{partition}/{offset}/{timestamp}".encode(), value)


def fresh_batch() -> str:
    return _BATCH_PREFIX + secrets.token_hex(12)


def batch_from_key(tenant: str, idempotency_key: bytes) -> str:
    return _BATCH_PREFIX + _derive(b"batch", tenant.encode(), idempotency_key)[-24:]


def from_line(batch_id: str, line: int) -> str:
    """The batch's 96 bits followed by the line number, so that ids sort in the file's order."""
    return f"{_PREFIX}{batch_id.removeprefix(_BATCH_PREFIX)}{line:08x}"


def line_of(request_id: UUID) -> int:
    return request_id.int & LAST_LINE


def is_batch_id(text: str) -> bool:
    return re.fullmatch(r"batch_[0-9a-f]{24}", text) is not None


def is_id(text: str) -> bool:
    return re.fullmatch(PATTERN, text) is not None


def to_uuid(request_id: str) -> UUID:
    return UUID(request_id.removeprefix(_PREFIX))


def to_hex(request_id: str) -> str:
    """The id's hex digits. asyncpg accepts them as a UUID, which is faster than building one."""
    return request_id.removeprefix(_PREFIX)


def from_hex(digits: str) -> str:
    return _PREFIX + digits


def _derive(*parts: bytes) -> str:
    return _PREFIX + hashlib.sha256(b"\0".join(parts)).hexdigest()[:32]
