"""A running request's output so far, kept in parts, so that no write repeats an earlier one."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from queue_service.ledger.database import Database, columns


@dataclass(frozen=True, slots=True, kw_only=True)
class Part:
    """Some output, or several parts joined, which then have the number of the last."""

    number: int
    lineage: str
    """Stands for the weights. Only a replica of the same lineage can go on from here."""
    text: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Addition:
    seq: int
    token: int
    part: Part
    is_first: bool
    """Whether the output starts with this part. Any earlier ones are of a discarded answer."""


# The update is the fence: it holds the claim in place until the part is there for the next holder.
_SAVE = """
    WITH fenced AS (
        UPDATE ledger.queue q SET losses = 0
        FROM unnest($1::bigint[], $2::bigint[], $3::bool[], $4::int[], $5::text[], $6::bytea[],
                    $7::bytea[]) AS g (seq, token, is_first, part, lineage, text, token_ids)
        WHERE q.seq = ANY ($1) AND q.seq = g.seq AND q.claim = g.token
        RETURNING g.*
    ), discarded AS (
        DELETE FROM ledger.checkpoints c USING fenced f
        WHERE c.seq = ANY ($1) AND c.seq = f.seq AND f.is_first AND c.part < f.part
    )
    INSERT INTO ledger.checkpoints (seq, part, lineage, text, token_ids)
    SELECT seq, part, lineage, text, token_ids FROM fenced
    ON CONFLICT (seq, part) DO NOTHING
"""


def joined(seq: str) -> str:
    """SQL for one row, which `read` takes, with all the parts of the request `seq`."""
    return f"""
        SELECT max(part) AS part, min(lineage) AS lineage,
               string_agg(text, '' ORDER BY part) AS text,
               string_agg(token_ids, '' ORDER BY part) AS token_ids
        FROM ledger.checkpoints WHERE seq = {seq}
    """


def read(part: int | None, lineage: str, text: bytes, token_ids: bytes) -> Part | None:
    if part is None:
        return None
    numbers = struct.unpack(f"<{len(token_ids) // 4}I", token_ids)
    words = text.decode(errors="surrogatepass")
    return Part(number=part, lineage=lineage, text=words, token_ids=numbers)


async def save(database: Database, additions: Sequence[Addition]) -> None:
    """Store the parts that pass the fence, at most one a request. A repeat changes nothing."""
    if additions:
        rows = ((a.seq, a.token, a.is_first, *_encode(a.part)) for a in additions)
        await database.fetch(_SAVE, *columns(rows))


def _encode(part: Part) -> tuple[int, str, bytes, bytes]:
    token_ids = struct.pack(f"<{len(part.token_ids)}I", *part.token_ids)
    return part.number, part.lineage, part.text.encode(errors="surrogatepass"), token_ids
