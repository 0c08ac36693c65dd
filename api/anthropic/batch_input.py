"""Turn the body of a message batch into a batch's file, one request at a time."""

import hashlib
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

import ijson
import orjson
from fastapi import Request

from queue_service.acceptance.rules import choose_model
from queue_service.api.anthropic.schemas import BatchItem
from queue_service.api.anthropic.to_chat import message_envelope
from queue_service.api.http.incoming import check_document, next_chunk
from queue_service.api.openai.file_uploads import new_file
from queue_service.api.services import Services
from queue_service.base import memory, strict_json, wording
from queue_service.base.event_loop import cooperative
from queue_service.ledger.batches.batches import BatchRecord
from queue_service.ledger.files import files
from queue_service.protocol.envelope import RefusedError, check_size
from queue_service.protocol.json_lines import as_line
from queue_service.protocol.limits import MAX_REQUEST_BYTES
from queue_service.storage.outages import retry_transfer

MAX_REQUESTS, MAX_BYTES = 100_000, 256 << 20

_OPENING = [("start_map", None), ("map_key", "requests"), ("start_array", None)]
_DEPTH_CHANGES = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


class Contents(NamedTuple):
    """What is needed of a message batch's body later on. The batch's metadata keeps it."""

    requests: int
    with_thinking: bool

    def metadata(self) -> bytes:
        return orjson.dumps({"requests": str(self.requests), "thinking": str(self.with_thinking)})

    @classmethod
    def of(cls, batch: BatchRecord) -> Self:
        metadata = orjson.loads(batch.metadata or b"")
        return cls(int(metadata["requests"]), metadata["thinking"] == str(True))


class StoredBody(NamedTuple):
    """A message batch's body, once it is a file."""

    file_id: str
    fingerprint: bytes
    contents: Contents


async def store(request: Request, services: Services, tenant: str) -> StoredBody:
    """Write the requests to a new file. A faulty request refuses them all."""
    custom_ids, digest, with_thinking = set[str](), hashlib.sha256(), False
    async with new_file(services, tenant, "requests") as draft:
        async for item in _items(request):
            line, asked = _line(item, custom_ids, services, tenant)
            with_thinking |= asked.params.shows_thinking
            digest.update(line)
            await draft.write(line)
        if not custom_ids:
            raise _not_a_batch()
        await draft.finish()
        await retry_transfer(partial(_publish, services, draft.id))
    return StoredBody(draft.id, digest.digest(), Contents(len(custom_ids), with_thinking))


async def _publish(services: Services, file_id: str) -> None:
    name, seconds = "message_batch.jsonl", services.settings.retention.files
    await files.publish(services.database, file_id, purpose="batch", filename=name, seconds=seconds)


def _line(
    item: Any, custom_ids: set[str], services: Services, tenant: str
) -> tuple[bytes, BatchItem]:
    if (index := len(custom_ids)) == MAX_REQUESTS:
        raise _too_large(f"{MAX_REQUESTS:,} requests")
    try:
        asked = check_document(BatchItem, item)
        if asked.custom_id in custom_ids:
            message = f"custom_id: {wording.quoted(asked.custom_id)} is used twice."
            raise RefusedError("duplicate_custom_id", message)
        choose_model(asked.params.model, tenant, services.settings)
        line = strict_json.dumps(message_envelope(asked.params) | {"custom_id": asked.custom_id})
        check_size(len(line))
    except RefusedError as refusal:
        message, status = f"requests[{index}]: {refusal}", refusal.http_status
        raise RefusedError(refusal.code, message, param="requests", http_status=status) from None
    custom_ids.add(asked.custom_id)
    return as_line(line), asked


async def _items(request: Request) -> AsyncIterator[Any]:
    _check_total(int(request.headers.get("content-length", 0)))
    events, items, chunks = ijson.sendable_list(), _ItemBuilder(), request.stream()
    # The faster backends replace half a surrogate pair with "?", where we must refuse it.
    parser = ijson.get_backend("python").basic_parse_coro(events, use_float=True)
    total = of_item = 0
    try:
        while chunk := await next_chunk(chunks):
            _check_total(total := total + len(chunk))
            check_size(of_item - memory.MEDIUM_BYTES)
            if (of_item := of_item + len(chunk)) > memory.MEDIUM_BYTES:
                await memory.reserve("body", MAX_REQUEST_BYTES)
            parser.send(chunk)
            async for item in cooperative(items.take(events)):
                yield item
                of_item = len(chunk)
            events.clear()
        parser.close()
    except (ijson.JSONError, json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = wording.printable(str(error).partition("\n")[0][: wording.MAX_QUOTED])
        raise RefusedError("invalid_json", f"The body is not JSON: {cause}") from None
    finally:
        # Left to the garbage collector, an unfinished parser would print a traceback.
        with suppress(ijson.JSONError, ValueError):
            parser.close()


class _ItemBuilder:
    """Builds the items of `requests` from the parser's events, within the limits of a request."""

    def __init__(self) -> None:
        self._expected = list(_OPENING)
        self._builder = ijson.ObjectBuilder()
        self._depth = self._events = 0

    def take(self, events: list[tuple[str, Any]]) -> Iterator[Any]:
        for event in events:
            if self._expected:
                if event != self._expected.pop(0):
                    raise _not_a_batch()
            elif event[0] == "end_array" and not self._depth:
                self._expected = [("end_map", None)]
            elif self._add(*event):
                yield self._builder.value
                self._builder, self._events = ijson.ObjectBuilder(), 0

    def _add(self, kind: str, value: Any) -> bool:
        """Return whether the item is whole."""
        self._depth += _DEPTH_CHANGES.get(kind, 0)
        self._events += 1
        if self._depth > strict_json.MAX_DEPTH or self._events > strict_json.MAX_VALUES:
            raise RefusedError(
                "invalid_request", "A request is nested too deeply, or has too many values."
            )
        self._builder.event(kind, value)
        return not self._depth


def _check_total(size: int) -> None:
    if size > MAX_BYTES:
        raise _too_large(f"{MAX_BYTES >> 20} MiB")


def _too_large(limit: str) -> RefusedError:
    message = f"The batch is over the limit of {limit}. /v1/batches takes larger ones."
    return RefusedError("request_too_large", message, http_status=413)


def _not_a_batch() -> RefusedError:
    message = 'The body must be {"requests": [{"custom_id": …, "params": …}, …]}, and nothing else.'
    return RefusedError("invalid_request", message, param="requests")
