"""The cursor of a bulk action. It holds all the state, so any API process can serve the next call.

It is not signed: whatever it holds, a call reaches only the caller's requests that match its
selector. Its digest catches a cursor sent with a different body, which would silently skip
requests.
"""

import base64
import hashlib
import struct
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from queue_service.ledger.requests.selection import SearchCutoff, SearchRange
from queue_service.protocol.envelope import RefusedError

KEY_BYTES = 16

_FORMAT = struct.Struct(f"!4q2?{KEY_BYTES}s")
_DIGEST_BYTES = 10
_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)


@dataclass(frozen=True, slots=True)
class Cursor:
    """Where a bulk action continues."""

    span: SearchRange
    intake_behind: bool
    key: bytes
    """The seed for the idempotency keys of retries."""


def write(cursor: Cursor, identity: bytes) -> str:
    span = cursor.span
    assert span.up_to is not None
    numbers = (span.low, span.high, span.up_to.seq, (span.up_to.time - _EPOCH) // _TICK)
    packed = _FORMAT.pack(*numbers, span.is_oldest_first, cursor.intake_behind, cursor.key)
    return base64.urlsafe_b64encode(_digest(packed, identity) + packed).decode()


def read(text: str, identity: bytes) -> Cursor:
    try:
        data = base64.urlsafe_b64decode(text)
        digest, packed = data[:_DIGEST_BYTES], data[_DIGEST_BYTES:]
        if digest == _digest(packed, identity):
            low, high, seq, ticks, is_oldest_first, intake_behind, key = _FORMAT.unpack(packed)
            moment = SearchCutoff(seq, _EPOCH + ticks * _TICK)
            span = SearchRange(low=low, high=high, is_oldest_first=is_oldest_first, up_to=moment)
            return Cursor(span, intake_behind, key)
    except (ValueError, OverflowError, struct.error):
        pass
    message = "cursor: not from this call. Send it with the same body as the call that gave it."
    raise RefusedError("invalid_cursor", message, param="cursor")


def _digest(packed: bytes, identity: bytes) -> bytes:
    return hashlib.sha256(packed + identity).digest()[:_DIGEST_BYTES]
