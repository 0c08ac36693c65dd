"""The calls that a job makes. Each is safe to repeat, and is repeated through an outage."""

import functools
import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from typing import IO, Any

import httpx
import orjson

from queue_service.protocol import ids
from queue_service.sdk.calls import Call, is_final
from queue_service.sdk.errors import NotFoundError, UnavailableError
from queue_service.sdk.operations import Operations, path_of

OUTAGE_SECONDS = 600
WINDOW = "365d"
_TRANSFER_SECONDS = 300
"""Of silence, within an upload or a download."""


class Remote:
    def __init__(self, url: str, api_key: str | None, on_trouble: Callable[[str], None]) -> None:
        self._operations = Operations(url, api_key, OUTAGE_SECONDS)
        self._http = httpx.Client(**self._operations.http_options(), timeout=30)
        self._on_trouble = on_trouble

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **params: Any) -> dict[str, Any]:
        return self._document(self._send("GET", path, params=params))

    def models(self) -> list[str]:
        return [model["id"] for model in self.get("/v1/models")["data"]]

    def upload(self, file: IO[bytes], key: str) -> str:
        # The client's own default is JSON, which httpx would not replace.
        form = f"multipart/form-data; boundary={secrets.token_hex(16)}"
        reply = self._send(
            "POST",
            "/v1/files",
            data={"purpose": "batch"},
            files={"file": (_file_name(key), file, "application/jsonl")},
            headers={"Content-Type": form, "Idempotency-Key": key},
            timeout=_TRANSFER_SECONDS,
        )
        return str(self._document(reply)["id"])

    def uploads(self, key: str) -> list[str]:
        """The files of an upload whose reply was lost."""
        listed = self.get("/v1/files", purpose="batch", limit=1000)["data"]
        return [file["id"] for file in listed if file["filename"] == _file_name(key)]

    def delete_file(self, file_id: str) -> None:
        with suppress(NotFoundError):
            self._document(self._send("DELETE", f"/v1/files/{file_id}"))

    def create_batch(self, file_id: str, key: str) -> str:
        return str(self._document(self._send("POST", "/v1/batches", **_order(file_id, key)))["id"])

    def create_batch_once(self, file_id: str, key: str) -> str | None:
        """One short try, for a command that is stopping."""
        with suppress(httpx.RequestError):
            reply = self._http.post("/v1/batches", **_order(file_id, key), timeout=5)
            return str(reply.json()["id"]) if reply.is_success else None
        return None

    def batch(self, batch_id: str) -> dict[str, Any] | None:
        with suppress(NotFoundError):
            return self.get(f"/v1/batches/{batch_id}")
        return None

    def cancel_batch(self, batch_id: str) -> None:
        reply = self._send("POST", f"/v1/batches/{batch_id}/cancel")
        if reply.status_code not in (404, 409):
            self._document(reply)

    def cancel_line(self, batch_id: str, line: int) -> str:
        """The line's status, which is `pending` while the service has not read as far as it."""
        reply = self._send("POST", f"{path_of(ids.from_line(batch_id, line))}/cancel")
        return "pending" if reply.status_code == 404 else str(self._document(reply)["status"])

    def results(self, batch_id: str, after: int) -> Generator[tuple[dict[str, Any], bytes]]:
        """Each result after a line, parsed and as it came. A broken stream is taken up again."""
        moved_at = time.monotonic()
        while True:
            reply = self._send(
                "GET",
                f"/v1/batches/{batch_id}/results",
                stream=True,
                params={"after": after},
                timeout=_TRANSFER_SECONDS,
            )
            if not reply.is_success:
                self._document(reply)
            try:
                with closing(reply):
                    for line in _lines(reply.iter_bytes()):
                        result = orjson.loads(line)
                        yield result, line
                        after, moved_at = result["line"], time.monotonic()
                return
            except httpx.RequestError as error:
                if time.monotonic() > moved_at + OUTAGE_SECONDS:
                    raise UnavailableError(f"The results keep breaking off: {error}.") from None
                time.sleep(0.2)

    def _send(self, method: str, path: str, stream: bool = False, **parts: Any) -> httpx.Response:
        build = functools.partial(self._http.build_request, method, path, **parts)
        # The SDK's own rules decide how long to pause, and when to give up.
        retries = self._operations.call(Call(method, path))
        next(retries)
        while True:
            reply: httpx.Response | httpx.RequestError
            try:
                reply = self._http.send(build(), stream=stream)
                self._operations.has_answered = True
                if not reply.is_success:
                    reply.read()
                if is_final(reply):
                    return reply
            except httpx.RequestError as error:
                reply = error
            pause = retries.send(reply)
            assert not isinstance(pause, Call)
            if self._operations.has_answered:
                self._on_trouble(self._trouble(reply))
            time.sleep(pause)
            next(retries)

    def _trouble(self, reply: httpx.Response | httpx.RequestError) -> str:
        is_reply = isinstance(reply, httpx.Response)
        cause = self._operations.give_up(reply) if is_reply else "The service does not answer."
        return f"{cause} Trying again for up to {OUTAGE_SECONDS // 60} minutes."

    def _document(self, reply: httpx.Response) -> dict[str, Any]:
        return dict(self._operations.read(reply))


def _order(file_id: str, key: str) -> dict[str, Any]:
    asked = {"input_file_id": file_id, "endpoint": "any", "completion_window": WINDOW}
    return {"json": asked, "headers": {"Idempotency-Key": key}}


def _file_name(key: str) -> str:
    return f"run-{key}.jsonl"


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Not httpx's `iter_lines`, which decodes, and breaks at Unicode's other line ends."""
    begun: list[bytes] = []
    for chunk in chunks:
        *whole, rest = chunk.split(b"\n")
        if whole:
            whole[0], begun = b"".join([*begun, whole[0]]), []
            yield from filter(None, whole)
        begun.append(rest)
    if any(begun):
        raise httpx.ReadError("the last line is not whole")
