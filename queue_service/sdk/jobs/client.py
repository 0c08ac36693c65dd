"""The HTTP calls that a job makes."""

import functools
import secrets
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import IO, Any

import httpx
import orjson

from queue_service.protocol import ids
from queue_service.protocol.admin import TenantState
from queue_service.protocol.limits import MAX_PAGE_ITEMS
from queue_service.protocol.status import Status
from queue_service.sdk.calls import Call, RetryingCaller, is_final, path_of
from queue_service.sdk.errors import APIError, NotFoundError, UnavailableError
from queue_service.sdk.jobs.summary import Spending

OUTAGE_SECONDS = 600
WINDOW = "365d"
_TRANSFER_SECONDS = 300
"""The longest silence allowed during an upload or a download."""


class JobClient:
    """The API client for a job. Every call is idempotent, and is retried during an outage."""

    def __init__(self, url: str, api_key: str | None, on_retry: Callable[[str], None]) -> None:
        self._caller = RetryingCaller(url, api_key, OUTAGE_SECONDS)
        self._http = httpx.Client(**self._caller.http_options(), timeout=30)
        self._on_retry = on_retry

    def close(self) -> None:
        self._http.close()

    def get(self, path: str, **params: Any) -> dict[str, Any]:
        return self._document(self._send("GET", path, params=params))

    def models(self) -> dict[str | None, str | None]:
        """Each model's fingerprint, if the service gives one. None stands for the default model."""
        listed = self.get("/v1/models")["data"]
        found = {model["id"]: model.get("fingerprint") for model in listed}
        # A service that doesn't name its default model may still have one.
        default = next((model["id"] for model in listed if model.get("is_default", True)), None)
        return found if default is None else found | {None: found[default]}

    def tenant(self) -> TenantState | None:
        """The limits of the key's own tenant, if they can be read."""
        with suppress(APIError):
            tenants = self.get("/v1/tenants")["data"]
            if len(tenants) > 1:  # An admin key gets them all, and only its requests name its own.
                own = {each["tenant"] for each in self.get("/v1/requests", limit=1)["data"]}
                tenants = [each for each in tenants if each["name"] in own]
            return next(map(TenantState.model_validate, tenants), None)
        return None

    def upload(self, file: IO[bytes], key: str) -> str:
        # The client's own default is JSON, which httpx would not replace.
        content_type = f"multipart/form-data; boundary={secrets.token_hex(16)}"
        reply = self._send(
            "POST",
            "/v1/files",
            data={"purpose": "batch"},
            files={"file": (_file_name(key), file, "application/jsonl")},
            headers={"Content-Type": content_type, "Idempotency-Key": key},
            timeout=_TRANSFER_SECONDS,
        )
        return str(self._document(reply)["id"])

    def uploads(self, key: str) -> list[str]:
        """Find the files of an upload whose reply was lost."""
        listed = self.get("/v1/files", purpose="batch", limit=1000)["data"]
        return [file["id"] for file in listed if file["filename"] == _file_name(key)]

    def delete_file(self, file_id: str) -> None:
        with suppress(NotFoundError):
            self._document(self._send("DELETE", f"/v1/files/{file_id}"))

    def create_batch(self, file_id: str, key: str) -> str:
        return str(
            self._document(self._send("POST", "/v1/batches", **_batch_request(file_id, key)))["id"]
        )

    def create_batch_once(self, file_id: str, key: str) -> str | None:
        """Try once, with a short timeout. For use while the command is stopping."""
        with suppress(httpx.RequestError):
            reply = self._http.post("/v1/batches", **_batch_request(file_id, key), timeout=5)
            return str(reply.json()["id"]) if reply.is_success else None
        return None

    def batch(self, batch_id: str) -> dict[str, Any] | None:
        with suppress(NotFoundError):
            return self.get(f"/v1/batches/{batch_id}")
        return None

    def spending(self, batch: dict[str, Any]) -> Spending:
        """The tokens of a batch that has ended, and what the service has booked for them."""
        usage, booked = batch["usage"], {}
        since = datetime.fromtimestamp(batch["created_at"], UTC).isoformat()
        # A gateway may pass only OpenAI's routes, and the answers matter more than their cost.
        with suppress(APIError):
            booked = self.get("/v1/usage", batch=batch["id"], since=since)["total"]
        return Spending(
            usage["input_tokens"],
            usage["output_tokens"],
            booked.get("cost"),
            booked.get("unpriced_tokens", 0),
        )

    def statuses(self, batch_id: str) -> Iterator[Status]:
        query: dict[str, Any] = {"batch": batch_id, "limit": MAX_PAGE_ITEMS}
        while True:
            page = self.get("/v1/requests", **query)
            yield from map(Status.model_validate, page["data"])
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]

    def cancel_batch(self, batch_id: str) -> None:
        reply = self._send("POST", f"/v1/batches/{batch_id}/cancel")
        if reply.status_code not in (404, 409):
            self._document(reply)

    def cancel_line(self, batch_id: str, line: int) -> str:
        """Cancel a line and return its status: `pending` if the service hasn't read it yet."""
        reply = self._send("POST", f"{path_of(ids.from_line(batch_id, line))}/cancel")
        return "pending" if reply.status_code == 404 else str(self._document(reply)["status"])

    def results(self, batch_id: str, after: int) -> Generator[tuple[dict[str, Any], bytes]]:
        """Yield each result after a line, both parsed and raw. A broken stream is resumed."""
        received_at = time.monotonic()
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
                        after, received_at = result["line"], time.monotonic()
                return
            except httpx.RequestError as error:
                if time.monotonic() > received_at + OUTAGE_SECONDS:
                    raise UnavailableError(f"Can't download the results: {error}.") from None
                time.sleep(0.2)

    def _send(self, method: str, path: str, stream: bool = False, **parts: Any) -> httpx.Response:
        build = functools.partial(self._http.build_request, method, path, **parts)
        # The SDK's own rules decide how long to pause, and when to give up.
        retries = self._caller.send(Call(method, path))
        next(retries)
        while True:
            reply: httpx.Response | httpx.RequestError
            try:
                reply = self._http.send(build(), stream=stream)
                self._caller.has_answered = True
                if not reply.is_success:
                    reply.read()
                if is_final(reply):
                    return reply
            except httpx.RequestError as error:
                reply = error
            pause = retries.send(reply)
            assert not isinstance(pause, Call)
            if self._caller.has_answered:
                self._on_retry(self._retry_message(reply))
            time.sleep(pause)
            next(retries)

    def _retry_message(self, reply: httpx.Response | httpx.RequestError) -> str:
        is_reply = isinstance(reply, httpx.Response)
        cause = self._caller.give_up(reply) if is_reply else "The service is not responding."
        return f"{cause} Trying again for up to {OUTAGE_SECONDS // 60} minutes."

    def _document(self, reply: httpx.Response) -> dict[str, Any]:
        return dict(self._caller.read(reply))


def _batch_request(file_id: str, key: str) -> dict[str, Any]:
    body = {"input_file_id": file_id, "endpoint": "any", "completion_window": WINDOW}
    return {"json": body, "headers": {"Idempotency-Key": key}}


def _file_name(key: str) -> str:
    return f"run-{key}.jsonl"


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Split at newlines only. httpx's `iter_lines` decodes, and also splits at Unicode breaks."""
    partial: list[bytes] = []
    for chunk in chunks:
        *complete, rest = chunk.split(b"\n")
        if complete:
            complete[0], partial = b"".join([*partial, complete[0]]), []
            yield from filter(None, complete)
        partial.append(rest)
    if any(partial):
        raise httpx.ReadError("the last line is incomplete")
