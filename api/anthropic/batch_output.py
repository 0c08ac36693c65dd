"""A batch and its results, in Anthropic's format."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import timedelta

import orjson

from queue_service.api.anthropic import from_chat
from queue_service.api.anthropic.batch_input import Contents
from queue_service.api.anthropic.errors import error_response
from queue_service.api.openai.file_downloads import storage_refusals
from queue_service.api.services import Services
from queue_service.ledger.batches import batch_lines
from queue_service.ledger.batches.batch_lines import EndedLine
from queue_service.ledger.batches.batches import BatchRecord, BatchReport
from queue_service.ledger.db.database import Database
from queue_service.ledger.queue import usage
from queue_service.protocol import failures
from queue_service.protocol.body_fields import Object
from queue_service.protocol.json_lines import as_line
from queue_service.protocol.status import timestamp

ID_PREFIX = "msg"
"""A message batch's id is this and its batch's id."""

_TYPES = {"failed": "errored", "cancelled": "canceled", "expired": "expired"}
_HOUR = timedelta(hours=1)


async def describe(database: Database, report: BatchReport) -> Object:
    batch, name = report.batch, ID_PREFIX + report.batch.id
    state = "ended" if batch.ended_at else "canceling" if batch.cancelling_at else "in_progress"
    counts = dict.fromkeys(["processing", "succeeded", *_TYPES.values()], 0)
    return {
        "id": name,
        "type": "message_batch",
        "processing_status": state,
        "request_counts": counts | await _counts(database, report),
        "created_at": timestamp(batch.created_at),
        "expires_at": timestamp(batch.expires_at),
        "cancel_initiated_at": timestamp(batch.cancelling_at),
        "ended_at": timestamp(batch.ended_at),
        "archived_at": None,
        # A path, since behind a proxy the service doesn't know the URL that clients use.
        "results_url": f"/v1/messages/batches/{name}/results" if batch.ended_at else None,
    }


async def _counts(database: Database, report: BatchReport) -> dict[str, int]:
    """As at Anthropic, every request counts as processing until the whole batch has ended."""
    batch = report.batch
    total = Contents.of(batch).requests
    if batch.ended_at is None:
        return {"processing": total}
    if not batch.total:
        return {_TYPES[batch.status]: total}
    stopped = {"canceled": 0, "expired": 0}
    if report.failed:
        since, until = batch.created_at - _HOUR, batch.ended_at + _HOUR
        question = usage.ReportQuery(
            group_by=(), tenant=batch.tenant, batch=batch.id, limit=1, since=since, until=until
        )
        ended, _ = await usage.report(database, question, {})
        stopped = {"canceled": ended["cancelled"] or 0, "expired": ended["expired"] or 0}
    return stopped | {
        "succeeded": report.completed,
        "errored": report.failed - sum(stopped.values()),
    }


async def results(services: Services, batch: BatchRecord) -> AsyncGenerator[bytes]:
    async with services.store.transfers.place(batch.tenant):
        pages = _ended(services.database, batch) if batch.total else _never_read(services, batch)
        async with aclosing(pages):
            async for page in pages:
                if page:
                    yield page
    yield b""


async def _ended(database: Database, batch: BatchRecord) -> AsyncGenerator[bytes]:
    with_thinking = Contents.of(batch).with_thinking
    line: int | None = 0
    while line is not None:
        ended, line = await batch_lines.ended_after(database, batch.id, line)
        yield b"".join(_line(each.custom_id, _result(each, with_thinking)) for each in ended)


def _result(ended: EndedLine, with_thinking: bool) -> Object:
    if ended.response is not None:
        response = orjson.loads(ended.response)
        message = from_chat.empty_message(ended.request_id, response["model"])
        return {
            "type": "succeeded",
            "message": message | from_chat.outcome(response, with_thinking=with_thinking),
        }
    return _unanswered(
        ended.status, ended.error_code or "", ended.error_message or "", ended.request_id
    )


def _unanswered(status: str, code: str, message: str, request_id: str | None = None) -> Object:
    if status != "failed":
        return {"type": _TYPES[status]}
    return {
        "type": "errored",
        "error": error_response(failures.http_status(code), code, message, request_id),
    }


async def _never_read(services: Services, batch: BatchRecord) -> AsyncGenerator[bytes]:
    """The results of a batch that ended before it had any request. Its file has their ids."""
    error = orjson.loads(batch.errors)[0] if batch.errors else {"code": "", "message": ""}
    result, rest = _unanswered(batch.status, error["code"], error["message"]), b""
    with storage_refusals():
        async with aclosing(services.store.read(batch.input_file_id)) as parts:
            async for part in parts:
                *lines, rest = (rest + part).split(b"\n")
                yield b"".join(_line(orjson.loads(line)["custom_id"], result) for line in lines)


def _line(custom_id: str | None, result: Object) -> bytes:
    return as_line(orjson.dumps({"custom_id": custom_id, "result": result}))
