"""What each method of the SDK sends, as operations that either client can run."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from queue_service.protocol.status import Status
from queue_service.sdk import envelopes
from queue_service.sdk.calls import Call, Operation, RetryingCaller, path_of
from queue_service.sdk.errors import (
    ConflictError,
    RequestFailedError,
    UnavailableError,
    WaitTimeoutError,
)
from queue_service.sdk.output_types import OutputType

S = TypeVar("S", bound=Status)

_WAIT_SECONDS = 30

log = logging.getLogger("queue_service")


class Operations(RetryingCaller):
    """The API's routes as operations, which do no I/O themselves."""

    def submit(
        self, envelope: Mapping[str, Any], path: str = "/v1/requests", wait: float = 0
    ) -> Operation[Status]:
        key = envelope["idempotency_key"]
        call = Call("POST", path, envelopes.encode(envelope), is_traced=True)
        call = replace(call, has_new_key=isinstance(key, envelopes.FreshKey))
        if wait:
            call = replace(call, params={"wait": f"{wait:.3f}"}, timeout=call.timeout + wait)
        try:
            document = yield from self.call(call)
        except UnavailableError as error:
            raise maybe_submitted(str(error), key) from None
        return Status.model_validate(document)

    def run(self, envelope: Mapping[str, Any], timeout: float | None) -> Operation[Status]:
        """Submit a request and wait for it to end. A quick one takes a single call."""
        began = time.monotonic()
        wait = _WAIT_SECONDS if timeout is None else max(0, min(_WAIT_SECONDS, timeout))
        first = yield from self.submit(envelope, wait=wait)
        if first.ended:
            return first
        return check_fingerprint(
            (yield from self.wait(first.id, timeout, began)), first.fingerprint
        )

    def run_prompt(
        self, prompt: envelopes.Prompt | None, fields: dict[str, Any], timeout: float | None
    ) -> Operation[Status]:
        """Like `run`, but from the arguments of a client's `run`, and raise unless it succeeds."""
        if prompt is not None and "prompt" in fields:
            raise TypeError(
                f"run got a {type(prompt).__name__} and a `prompt`. Give one prompt, or a "
                "DataFrame or an Arrow Table with a `prompt` for its rows."
            )
        prompt, output = fields.pop("prompt", prompt), OutputType.of(fields.pop("output", None))
        status = yield from self.run(envelopes.build(prompt, fields, output), timeout)
        return require_success(output.parse(status) if output else status)

    def submit_array(
        self, encoded: list[bytes], *, job: str, is_traced: bool
    ) -> Operation[list[dict[str, Any]]]:
        body = b"[%b]" % b",".join(encoded)
        call = Call("POST", "/v1/requests", body, params={"job": job}, is_traced=is_traced)
        document = yield from self.call(call)
        return list(document["data"])

    def status(self, request_id: str, until: float | None = None) -> Operation[Status]:
        call = Call("GET", path_of(request_id))
        return Status.model_validate((yield from self.call(call, until)))

    def results(self, request_ids: list[str]) -> Operation[list[Status]]:
        """Return those that have ended. It is tried only once."""
        call = Call("POST", "/v1/requests/results", envelopes.encode({"ids": request_ids}))
        document = yield from self.call(call, time.monotonic())
        return [Status.model_validate(status) for status in document["data"]]

    def wait(
        self, request_id: str, timeout: float | None, began: float | None = None
    ) -> Operation[Status]:
        """Long-poll until the request ends. With a timeout, outages are retried until then."""
        until = math.inf if timeout is None else (began or time.monotonic()) + timeout
        reported = None
        while True:
            wait = max(0, min(_WAIT_SECONDS, until - time.monotonic()))
            call = Call(
                "GET", path_of(request_id), params={"wait": f"{wait:.3f}"}, timeout=wait + 10
            )
            try:
                document = yield from self.call(call, None if timeout is None else until)
            except UnavailableError as error:
                if timeout is None:
                    raise UnavailableError(f"{error} {_how_to_resume(request_id)}") from None
                raise _timed_out(str(error), request_id) from None
            status = Status.model_validate(document)
            if status.ended:
                return status
            if time.monotonic() >= until:
                state = f"The request is still {status.status} after {timeout} s."
                raise _timed_out(f"{state} {status.paused_reason or ''}".strip(), request_id)
            # A spent budget can hold a request for weeks, which would look like a hang.
            if status.paused_reason not in (None, reported):
                reported = status.paused_reason
                log.warning("Still waiting for %s. %s", request_id, reported)

    def cancel(self, request_id: str) -> Operation[Status]:
        call = Call("POST", f"{path_of(request_id)}/cancel")
        return Status.model_validate((yield from self.call(call)))

    def retry(self, request_id: str, changes: dict[str, Any]) -> Operation[Status]:
        return self.submit(envelopes.with_key(changes), f"{path_of(request_id)}/retry")

    def redeliver(self, request_id: str) -> Operation[Status]:
        call = Call("POST", f"{path_of(request_id)}/redeliver")
        return Status.model_validate((yield from self.call(call)))

    def erase(self, request_id: str) -> Operation[None]:
        yield from self.call(Call("DELETE", path_of(request_id)))

    def get(self, path: str, query: Mapping[str, Any] | None = None) -> Operation[dict[str, Any]]:
        return dict((yield from self.call(Call("GET", path, params=query))))

    def post(self, path: str, body: Mapping[str, Any]) -> Operation[dict[str, Any]]:
        """POST a call that is safe to repeat."""
        return dict((yield from self.call(Call("POST", path, envelopes.encode(body)))))

    def batches(self, after: str | None) -> Operation[dict[str, Any]]:
        return self.get("/v1/batches", {"limit": 100} | ({"after": after} if after else {}))

    def get_batch(self, batch_id: str) -> Operation[dict[str, Any]]:
        return self.get(path_of(batch_id, "batches"))

    def cancel_batch(self, batch_id: str) -> Operation[dict[str, Any]]:
        return self.post(f"{path_of(batch_id, 'batches')}/cancel", {})

    def fleet(self) -> Operation[dict[str, Any]]:
        return self.get("/v1/fleet")

    def webhook_secret(self) -> Operation[str]:
        return str((yield from self.call(Call("GET", "/v1/webhooks/secrets")))["data"][0])

    def rotate_webhook_secret(self, grace: float | None) -> Operation[str]:
        body = envelopes.encode({} if grace is None else {"grace": grace})
        call = Call("POST", "/v1/webhooks/secrets/rotate", body, is_safe_to_repeat=False)
        try:
            return str((yield from self.call(call))["data"][0])
        except UnavailableError as error:
            advice = "The secret may have changed: read webhook_secret() before you rotate again."
            raise UnavailableError(f"{error} {advice}") from None


def check_fingerprint(status: Status, fingerprint: str | None) -> Status:
    """Raise if the request has another body than the one that was submitted.

    While Postgres is down, the API accepts a submit even if its idempotency key is taken.
    """
    if fingerprint and status.fingerprint and status.fingerprint != fingerprint:
        message = f"This idempotency key belongs to {status.id}, which has another body."
        raise ConflictError(
            message, status_code=409, code="idempotency_conflict", param="idempotency_key"
        )
    return status


def require_success(status: S) -> S:
    if status.status != "succeeded":
        raise RequestFailedError(status)
    return status


def maybe_submitted(cause: str, key: str) -> UnavailableError:
    """The error for a submit whose outcome is unknown. It carries the key for a safe repeat."""
    error = UnavailableError(f"{cause} To repeat this submit safely, pass idempotency_key={key!r}.")
    error.idempotency_key = str(key)  # A plain string, since it is no `FreshKey` any more.
    return error


def _timed_out(cause: str, request_id: str) -> WaitTimeoutError:
    error = WaitTimeoutError(f"{cause} {_how_to_resume(request_id)}")
    error.request_id = request_id
    return error


def _how_to_resume(request_id: str) -> str:
    return f"Nothing is lost: wait again with client.get({request_id!r}).result()."
