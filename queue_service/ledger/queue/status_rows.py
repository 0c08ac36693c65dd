"""The columns that make up a request's status, and how a row of them becomes that status."""

from typing import Any

import orjson

from queue_service.protocol import bodies, ids
from queue_service.protocol.responses import from_chat
from queue_service.protocol.status import status_document, timestamp

ALL_BUT_RESPONSE = """
    r.id, r.tenant, r.model, r.custom_id, r.metadata, r.priority, r.created_at, r.retry_of,
    r.batch_id, r.url, r.fingerprint,
    coalesce(x.status, CASE WHEN q.claim IS NULL THEN 'queued' ELSE 'running' END) AS status,
    coalesce(x.attempts, q.attempts) AS attempts,
    coalesce(x.started_at, q.started_at) AS started_at,
    x.finished_at, x.revision, x.error_code, x.error_message
"""


COLUMNS = f"{ALL_BUT_RESPONSE}, x.response"


TABLES = """
    ledger.requests r
    LEFT JOIN LATERAL (SELECT * FROM ledger.results WHERE seq = r.seq LIMIT 1) x ON true
    LEFT JOIN LATERAL (
        SELECT * FROM ledger.queue WHERE seq = r.seq AND x.seq IS NULL LIMIT 1
    ) q ON true
"""


def to_status(row: Any) -> dict[str, Any]:
    """Build the status from a row that has `COLUMNS`."""
    status = status_document(
        id=ids.from_hex(row["id"].hex),
        status=row["status"],
        tenant=row["tenant"],
        model=row["model"],
        revision=row["revision"],
        custom_id=row["custom_id"],
        batch_id=row["batch_id"],
        retry_of=row["retry_of"] and ids.from_hex(row["retry_of"].hex),
        metadata=orjson.loads(row["metadata"] or b"{}"),
        fingerprint=row["fingerprint"].hex() or None,
        priority=row["priority"],
        attempts=row["attempts"],
        created_at=timestamp(row["created_at"]),
        started_at=timestamp(row["started_at"]),
        finished_at=timestamp(row["finished_at"]),
        error=row["error_code"] and {"code": row["error_code"], "message": row["error_message"]},
    )
    if row["response"] is not None:
        status |= _answer_fields(row)
    return status


def _answer_fields(row: Any) -> dict[str, Any]:
    response = orjson.loads(row["response"])
    if row["url"] == bodies.RESPONSES:
        # The replica didn't know when the request was accepted.
        response["created_at"] = int(row["created_at"].timestamp())
        return from_chat.summary(response) | {"response": response}
    # The response may come from any server, so any field may be missing or of another type.
    choice = _get(response, "choices", 0)
    text = _get(choice, "message", "content") if _get(choice, "message") else _get(choice, "text")
    reason, usage = _get(choice, "finish_reason"), response.get("usage")
    return {
        "text": text if isinstance(text, str) else None,
        "finish_reason": reason if isinstance(reason, str) else None,
        "usage": usage if isinstance(usage, dict) else None,
        "response": response,
    }


def _get(document: Any, *steps: str | int) -> Any:
    try:
        for step in steps:
            document = document[step]
    except (LookupError, TypeError):
        return None
    return document
