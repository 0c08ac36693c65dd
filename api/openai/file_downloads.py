"""Send the content of a file, or a range of it."""

import re
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from urllib.parse import quote

import structlog
from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from queue_service.api.http.connections import cancel_on_disconnect
from queue_service.api.http.replies import error_document, reply, unavailable_log
from queue_service.ledger.db.database import LedgerUnavailableError
from queue_service.ledger.files.files import File, FileGoneError
from queue_service.protocol.envelope import RefusedError
from queue_service.storage.outages import OtherStoreError, StorageUnavailableError
from queue_service.storage.store import FileStore

MEDIA_TYPE = "application/octet-stream"

_SLICE_BYTES = 256 << 10
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})", re.IGNORECASE)

log = structlog.get_logger()


@contextmanager
def storage_refusals() -> Iterator[None]:
    """Turn storage errors into refusals.

    Only the log gets the cause: it names buckets and hosts.
    """
    try:
        yield
    except FileGoneError as error:
        raise RefusedError("file_not_found", str(error), http_status=404) from None
    except StorageUnavailableError as error:
        unavailable_log.warning(error)
        message = "The object store is unavailable. Try again: an idempotency key makes that safe."
        if isinstance(error, OtherStoreError):
            message = "The file is in an object store that the setting files.url no longer names."
        raise RefusedError("unavailable", message, http_status=503) from None


def download(store: FileStore, tenant: str, file: File, asked: Mapping[str, str]) -> Response:
    headers = {
        "Accept-Ranges": "bytes",
        "Cache-Control": "private, no-transform",
        "Content-Disposition": _disposition(file),
        "ETag": f'"{file.id}"',
        "X-Content-Type-Options": "nosniff",
    }
    is_same = asked.get("if-range", headers["ETag"]) == headers["ETag"]
    span = _span(asked.get("range", ""), file.size) if is_same else None
    if span is None:
        return _Content(store, tenant, file.id, range(file.size), 200, headers)
    if not span:
        message = f"The range is beyond the file's {file.size} bytes."
        refusal = error_document(RefusedError("invalid_range", message))
        return reply(refusal, 416, {"Content-Range": f"bytes */{file.size}"})
    headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{file.size}"
    return _Content(store, tenant, file.id, span, 206, headers)


def _span(header: str, size: int) -> range | None:
    """Parse a Range header. None unless it is one valid range: HTTP then allows a whole reply."""
    match = _RANGE.fullmatch(header)
    first, last = match.groups() if match else ("", "")
    if not first:
        return range(max(size - int(last), 0), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


def _disposition(file: File) -> str:
    """The file name loses its path and control characters, since a client may save under it."""
    last = re.split(r"[/\\]", file.filename)[-1]
    name = "".join(c if c.isprintable() else "_" for c in last).lstrip(". ") or file.id
    plain = re.sub(r"[^A-Za-z0-9._ -]", "_", name)
    return f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(name, safe='')}"


class _Content(Response):
    """Streams a file's bytes. An error before the first byte becomes a normal error reply."""

    media_type = MEDIA_TYPE

    def __init__(
        self,
        store: FileStore,
        tenant: str,
        file_id: str,
        span: range,
        status: int,
        headers: dict[str, str],
    ) -> None:
        super().__init__(None, status, headers | {"Content-Length": str(len(span))})
        self._store = store
        self._tenant = tenant
        self._file_id = file_id
        self._span = span

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await cancel_on_disconnect(receive, self._respond(send))

    async def _respond(self, send: Send) -> None:
        async with self._store.transfers.place(self._tenant), aclosing(self._slices()) as slices:
            with storage_refusals():
                body = await anext(slices, b"")
            start = {"status": self.status_code, "headers": self.raw_headers}
            await send({"type": "http.response.start", **start})
            try:
                while body:
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                    body = await anext(slices, b"")
            except (FileGoneError, LedgerUnavailableError) as error:
                # Uvicorn closes the connection of an unfinished reply, so the client notices.
                log.warning("a download was aborted", file=self._file_id, cause=str(error))
                return
            await send({"type": "http.response.body", "body": b"", "more_body": False})

    async def _slices(self) -> AsyncGenerator[bytes]:
        left = len(self._span)
        async with aclosing(self._store.read(self._file_id, self._span.start)) as parts:
            while left > 0 and (part := (await anext(parts, b""))[:left]):
                left -= len(part)
                for start in range(0, len(part), _SLICE_BYTES):
                    yield part[start : start + _SLICE_BYTES]
