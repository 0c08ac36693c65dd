"""Reserve an idempotency key for one body while its request is still on Kafka.

An API process reserves a key in the statement that looks it up, and writes to Kafka only if the key
is free or has the same body. So any process refuses a second body at once. The table is unlogged,
because the ledger keeps a key's first body whether or not it was reserved.
"""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple

from queue_service.base.memory import SMALL_BYTES
from queue_service.ledger.db.database import Database
from queue_service.ledger.requests import statuses
from queue_service.ledger.requests.statuses import KnownRequest
from queue_service.protocol import ids

_GROUP = 50_000
_SMALL_IN_ALL = f"{SMALL_BYTES} / cardinality($1::uuid[])"

# The update locks and returns a row that a concurrent call has inserted, which a SELECT would not
# see. Only such a row has an xmax. The order keeps two arrays from deadlocking.
_RESERVE = f"""
    WITH known AS MATERIALIZED ({statuses.known_sql(_SMALL_IN_ALL)}), reserved AS (
        INSERT INTO ledger.key_reservations AS r (id, fingerprint)
        SELECT * FROM unnest($1::uuid[], $3::bytea[]) AS g (id, fingerprint)
        WHERE id NOT IN (SELECT id FROM known) ORDER BY id
        ON CONFLICT (id) DO UPDATE SET reserved_at =
            CASE WHEN r.fingerprint = excluded.fingerprint THEN now() ELSE r.reserved_at END
        RETURNING id, fingerprint AS reserved_for, xmax <> 0 AS was_taken
    )
    SELECT * FROM known FULL JOIN (SELECT * FROM reserved WHERE was_taken) taken USING (id)
"""


def _delete(which: str) -> str:
    return f"""
        WITH gone AS (
            DELETE FROM ledger.key_reservations WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM ledger.key_reservations WHERE {which}
                LIMIT {_GROUP} FOR UPDATE SKIP LOCKED
            ))
            RETURNING true
        )
        SELECT count(*) FROM gone
    """


_RELEASE = _delete("id = ANY ($1)")
_RELEASE_OLD = _delete("reserved_at < $1")

_CUTOFF = """
    SELECT cutoff FROM (SELECT now() - $1 * interval '1 second') AS c (cutoff)
    WHERE EXISTS (SELECT FROM ledger.key_reservations WHERE reserved_at < cutoff)
"""


class KeysInUse(NamedTuple):
    """The ids that are already admitted or reserved."""

    known: dict[str, KnownRequest]
    reserved: dict[str, bytes]
    """The fingerprints of those that are reserved but not admitted yet."""


async def reserve(
    database: Database, tenant: str, fingerprints: Mapping[str, bytes], seconds: float
) -> KeysInUse:
    """Reserve each id that is free for the body with its fingerprint."""
    asked = (list(map(ids.to_hex, fingerprints)), tenant, list(fingerprints.values()))
    taken = KeysInUse({}, {})
    for row in await database.fetch(_RESERVE, *asked, seconds=seconds, keep_plan=True):
        if row["was_taken"]:
            taken.reserved[ids.from_hex(row["id"].hex)] = row["reserved_for"]
        else:
            taken.known[ids.from_hex(row["id"].hex)] = statuses.to_known(row)
    return taken._replace(known=await statuses.with_answers(database, tenant, taken.known))


async def release(database: Database, request_ids: Collection[str], seconds: float) -> None:
    await database.fetch(_RELEASE, list(map(ids.to_hex, request_ids)), seconds=seconds)


async def cutoff(database: Database, age: float) -> datetime | None:
    """Return the time `age` seconds ago, or None if no reservation is older."""
    rows = await database.fetch(_CUTOFF, age)
    return rows[0]["cutoff"] if rows else None


async def release_before(database: Database, time: datetime) -> None:
    while (await database.fetch(_RELEASE_OLD, time))[0]["count"] == _GROUP:
        pass
