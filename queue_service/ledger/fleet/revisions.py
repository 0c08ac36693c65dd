"""The commit that each model's branch or tag resolved to when its first replica started."""

from typing import NamedTuple

from queue_service.ledger.db.database import Database


class Key(NamedTuple):
    """The settings that identify a pin. If any changes, the commit is resolved again."""

    model: str
    weights: str
    revision: str


_READ = """
    SELECT commit_hash FROM ledger.pinned_revisions
    WHERE model = $1 AND weights = $2 AND revision = $3
"""

_PIN = """
    INSERT INTO ledger.pinned_revisions AS p (model, weights, revision, commit_hash)
    VALUES ($1, $2, $3, $4)
    ON CONFLICT (model, weights, revision) DO UPDATE SET commit_hash = p.commit_hash
    RETURNING commit_hash
"""


async def read(database: Database, key: Key) -> str | None:
    return next((commit for (commit,) in await database.fetch(_READ, *key)), None)


async def pin(database: Database, key: Key, commit: str) -> str:
    """Pin a commit and return it, or return the one that another replica pinned first."""
    [(pinned,)] = await database.fetch(_PIN, *key, commit)
    return str(pinned)
