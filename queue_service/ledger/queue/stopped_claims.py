"""Count the tokens of a request that is cancelled, expires or is erased while it runs.

The statement that stops it counts the tokens that its replica had last saved, and leaves a row with
the claim's token. The replica then reports its whole count. That deletes the row and adds the
difference, in one statement, so a repeat adds nothing. A claim that was lost with its lease leaves
no row, so work that is done again is not counted twice.
"""

from collections.abc import Mapping

from queue_service.ledger.db.database import Database, columns
from queue_service.ledger.queue.batch_counts import count_lines
from queue_service.ledger.queue.usage import meter
from queue_service.protocol.usage import Usage

SAVED_USAGE = "ARRAY[input_tokens, 0, output_tokens, 0]"
"""SQL for the usage in a row of the queue."""

_REPORT = f"""
    WITH rest AS (
        DELETE FROM ledger.stopped_claims s
        USING unnest($1::bigint[], $2::int[], $3::int[], $4::int[], $5::int[])
              AS g (claim, input, cached, output, reasoning)
        WHERE s.claim = g.claim
        RETURNING tenant, model, batch_id, account, false AS has_deadline, NULL AS status, ARRAY[
            greatest(input - input_tokens, 0), cached,
            greatest(output - output_tokens, 0), reasoning
        ] AS usage
    ), tallied AS ({count_lines("rest", after="rest")} RETURNING batch_id)
    {meter("rest", after="tallied")}
"""

_DELETE_OLD = "DELETE FROM ledger.stopped_claims WHERE stopped_at < now() - interval '1 day'"


def note(rows: str) -> str:
    """SQL that records the running requests among `rows`, which have the columns of `meter`."""
    return f"""
        INSERT INTO ledger.stopped_claims
               (claim, input_tokens, output_tokens, tenant, model, batch_id, account)
        SELECT claim, usage[1], usage[3], tenant, model, batch_id, account FROM {rows}
        WHERE claim IS NOT NULL
    """


async def report(database: Database, used: Mapping[int, Usage]) -> None:
    """Add the final usage of claims, by token. Claims that were not stopped are ignored."""
    if used:
        await database.fetch(_REPORT, *columns((token, *its) for token, its in used.items()))


async def delete_old(database: Database) -> None:
    """Delete the rows that no replica has reported within a day."""
    await database.fetch(_DELETE_OLD)
