"""A running request's output so far, stored in parts so that each write adds only what is new."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from queue_service.ledger.db.database import Database, columns
from queue_service.ledger.db.notifier import OUTPUT, notify_requests
from queue_service.ledger.db.planning import index_lookup
from queue_service.protocol.usage import NO_USAGE, Usage

TEXT_ONLY = ""
"""The model fingerprint of text saved only for streaming. Generation can't resume from it.

Such parts come last, unless they are empty.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputPart:
    """One part of the output, or several joined, which then have the last one's number."""

    number: int
    model_fingerprint: str
    """Identifies the weights. Only a replica with the same fingerprint can resume from here."""
    text: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class CheckpointWrite:
    """A part to save under a claim."""

    seq: int
    token: int
    part: OutputPart
    is_first: bool
    """Whether the output starts with this part. Earlier parts belong to a discarded answer."""
    drops_text_only: bool = False
    """Whether this part starts an attempt's output, and so replaces any `TEXT_ONLY` parts."""
    is_watched: bool = False
    is_progress: bool = True
    """Whether it resets the request's count of lost replicas."""
    used: Usage = NO_USAGE
    """The request's tokens so far, which are counted if it is stopped."""


_WATCHED = "ledger.requests WHERE seq = ANY (ARRAY(SELECT seq FROM fenced WHERE is_watched))"

# The update is the fence: it locks the claim until the part is visible to the next holder.
_SAVE = f"""
    WITH fenced AS (
        UPDATE ledger.queue q
        SET losses = CASE WHEN g.is_progress THEN 0 ELSE q.losses END,
            input_tokens = g.input, output_tokens = g.output
        FROM unnest($1::bigint[], $2::bigint[], $3::bool[], $4::bool[], $5::bool[], $6::bool[],
                    $7::int[], $8::text[], $9::bytea[], $10::bytea[], $11::int[], $12::int[])
             AS g (seq, token, is_first, drops, is_watched, is_progress,
                   part, lineage, text, token_ids, input, output)
        WHERE {index_lookup("q.seq", "g.seq")} AND q.claim = g.token
        RETURNING g.*
    ), discarded AS (
        DELETE FROM ledger.checkpoints c USING fenced f
        WHERE (f.is_first OR f.drops) AND {index_lookup("c.seq", "f.seq")}
          AND c.part < f.part AND (f.is_first OR c.lineage = '{TEXT_ONLY}')
    ), stored AS (
        INSERT INTO ledger.checkpoints (seq, part, lineage, text, token_ids)
        SELECT seq, part, lineage, text, token_ids FROM fenced
        ON CONFLICT (seq, part) DO NOTHING
    )
    {notify_requests(OUTPUT, _WATCHED)}
"""


def joined(seq: str, unless: str = "false") -> str:
    """SQL for one row, the input of `read`, with all resumable output of the request `seq`."""
    resumable = f"FILTER (WHERE lineage <> '{TEXT_ONLY}')"
    return f"""
        SELECT max(part) AS part, max(lineage) AS lineage,
               coalesce(string_agg(text, '' ORDER BY part) {resumable}, '') AS text,
               string_agg(token_ids, '' ORDER BY part) AS token_ids
        FROM ledger.checkpoints WHERE seq = {seq} AND NOT {unless}
    """


def read(
    part: int | None, model_fingerprint: str, text: bytes, token_ids: bytes
) -> OutputPart | None:
    if part is None:
        return None
    numbers = struct.unpack(f"<{len(token_ids) // 4}I", token_ids)
    words = text.decode(errors="surrogatepass")
    return OutputPart(
        number=part, model_fingerprint=model_fingerprint, text=words, token_ids=numbers
    )


async def save(database: Database, writes: Sequence[CheckpointWrite]) -> None:
    """Store the parts that pass the fence, at most one per request. Idempotent."""
    if writes:
        rows = (
            (
                a.seq,
                a.token,
                *_flags(a),
                *_encode(a.part),
                a.used.input_tokens,
                a.used.output_tokens,
            )
            for a in writes
        )
        await database.fetch(_SAVE, *columns(rows), keep_plan=True)


def _flags(write: CheckpointWrite) -> tuple[bool, ...]:
    return write.is_first, write.drops_text_only, write.is_watched, write.is_progress


def _encode(part: OutputPart) -> tuple[int, str, bytes, bytes]:
    token_ids = struct.pack(f"<{len(part.token_ids)}I", *part.token_ids)
    return part.number, part.model_fingerprint, part.text.encode(errors="surrogatepass"), token_ids
