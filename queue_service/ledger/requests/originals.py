"""Read the original envelopes of requests, so that they can be retried."""

from dataclasses import dataclass
from typing import Any

import orjson

from queue_service.base import memory
from queue_service.ledger.db.database import GROUP_BYTES, Database, fits
from queue_service.protocol import ids

ENVELOPE_COLUMNS = ("url", "body", "metadata", "custom_id", "priority", "expires_in", "webhook")

_GROUP = f"""
    SELECT * FROM (
        SELECT seq, id, retry_of, {", ".join(ENVELOPE_COLUMNS)}, {fits("body", "seq")} AS fits,
               (SELECT true FROM ledger.results WHERE seq = r.seq) AS has_ended,
               (SELECT id FROM ledger.requests WHERE retry_of = r.id
                ORDER BY retry_of, seq LIMIT 1) AS first_retry
        FROM ledger.requests r WHERE seq = ANY ($1)
    ) sized WHERE fits ORDER BY seq
"""

_SIZES = """
    SELECT coalesce(sum(octet_length(body)), 0)::bigint, coalesce(max(octet_length(body)), 0)
    FROM ledger.requests WHERE seq = ANY ($1)
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Original:
    """A request's envelope and retry links."""

    seq: int
    id: str
    retry_of: str | None
    first_retry: str | None
    has_ended: bool
    envelope: dict[str, Any]


async def read_group(database: Database, seqs: list[int]) -> list[Original]:
    """Return the oldest of these requests that still exist, up to `GROUP_BYTES` of bodies."""
    [(total, largest)] = await database.fetch(_SIZES, seqs)
    await memory.reserve("envelope", min(total, GROUP_BYTES + largest))
    return [
        Original(
            seq=row["seq"],
            id=ids.from_hex(row["id"].hex),
            retry_of=row["retry_of"] and ids.from_hex(row["retry_of"].hex),
            first_retry=row["first_retry"] and ids.from_hex(row["first_retry"].hex),
            has_ended=bool(row["has_ended"]),
            envelope=to_envelope(row),
        )
        for row in await database.fetch(_GROUP, seqs)
    ]


def to_envelope(row: Any) -> dict[str, Any]:
    """Build the envelope from a row that has `ENVELOPE_COLUMNS`."""
    asked = {name: row[name] for name in ENVELOPE_COLUMNS if row[name] is not None}
    return asked | {name: orjson.loads(asked[name]) for name in ("body", "metadata") & asked.keys()}
