"""One HTTP call to the service: its URL and key, its retries, and how its reply is interpreted.

An operation does no I/O. It is a generator that yields calls to make and seconds to sleep, and is
sent each result. So the blocking and the asyncio client share all retry and error handling.
"""

import math
import os
import ssl
import time
from collections.abc import Generator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from queue_service.base.backoff import backoff
from queue_service.protocol import traceparent
from queue_service.protocol.failures import BUDGET_SPENT, QUEUE_FULL, RATE_LIMITED
from queue_service.sdk.errors import (
    APIError,
    QueueServiceError,
    RateLimitError,
    UnavailableError,
    api_error,
)

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
_CALL_SECONDS = 30
_FIRST_CONTACT_SECONDS = 5
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout)


@dataclass(frozen=True, slots=True)
class Call:
    """An HTTP call that an operation asks the client to make."""

    method: str
    path: str
    content: bytes | None = None
    params: Mapping[str, Any] | None = None
    timeout: float = _CALL_SECONDS
    is_safe_to_repeat: bool = True
    is_traced: bool = False
    """Whether what it submits joins the application's OpenTelemetry trace, if it has one."""
    has_new_key: bool = False
    """Whether its idempotency key has never been sent, so that the service need not look it up."""

    def to_request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        if http.is_closed:
            raise QueueServiceError("This client is closed. For a new handle: Client().get(id).")
        parts: dict[str, Any] = {"content": self.content, "params": self.params, "headers": {}}
        if self.is_traced and (parent := traceparent.of_application()):
            parts["headers"][traceparent.HEADER] = parent
        if self.has_new_key:
            parts["headers"]["Idempotency-Key-Is-New"] = "true"
        try:
            return http.build_request(self.method, self.path, timeout=self.timeout, **parts)
        except (httpx.InvalidURL, UnicodeEncodeError) as error:
            raise api_error(400, f"That can't go in a URL: {error}.", "invalid_request") from None


CallResult = httpx.Response | httpx.RequestError | None
Operation = Generator[Call | float, CallResult, T]


class RetryingCaller:
    """Holds the service's URL and API key, retries calls, and raises for error replies."""

    def __init__(self, url: str | None, api_key: str | None, retry_for: float) -> None:
        self.url = _clean_url(url or os.environ.get("QS_URL") or DEFAULT_URL)
        self.api_key = _clean_key(api_key or os.environ.get("QS_API_KEY") or "")
        self._retry_for = retry_for
        self._tenant: str | None = None
        self.has_answered = False

    def for_tenant(self, tenant: str | None) -> Self:
        """A caller whose calls act on this tenant's work."""
        if tenant is None:
            return self
        other = copy(self)
        other._tenant = tenant
        return other

    def with_tenant(self, call: Call) -> Call:
        if self._tenant is None:
            return call
        return replace(call, params={**(call.params or {}), "tenant": self._tenant})

    def http_options(self) -> dict[str, Any]:
        headers = {"Content-Type": "application/json", "User-Agent": "queue-service"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        # Skip the environment's proxy for loopback. Don't limit the pool: waits are long, so a few
        # of them would block every other call.
        url = httpx.URL(self.url)
        direct = _is_loopback(url.host)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=100)
        # Loading certificates takes longer than a call, so plain HTTP gets an empty context.
        verify = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if url.scheme == "http" else True
        options = {"base_url": self.url, "headers": headers, "limits": limits}
        return options | {"trust_env": not direct, "verify": verify}

    def call(self, call: Call, until: float | None = None) -> Operation[Any]:
        """Make a call, and return the JSON of its reply."""
        return self.read((yield from self.send(call, until)))

    def send(self, call: Call, until: float | None = None) -> Operation[httpx.Response]:
        """Return a call's final reply, retrying transient errors unless a repeat could do harm."""
        failures, first_failure = 0, math.inf
        while True:
            reply = yield self.with_tenant(call)
            if isinstance(reply, httpx.Response):
                self.has_answered = True
                if is_final(reply):
                    return reply
            failures, first_failure = failures + 1, min(first_failure, time.monotonic())
            left = (until or first_failure + self.retry_seconds(reply)) - time.monotonic()
            may_repeat = call.is_safe_to_repeat or isinstance(reply, _NEVER_SENT)
            if left <= _seconds_over_rate(reply) or not may_repeat:
                raise self.give_up(reply)
            call = replace(call, has_new_key=False)
            yield min(max(backoff(failures, first=0.1, cap=4), _retry_after(reply)), left)

    def retry_seconds(self, reply: CallResult) -> float:
        """How long to retry. A service that has never answered is probably not started at all."""
        if isinstance(reply, httpx.ConnectError) and not self.has_answered:
            return min(self._retry_for, _FIRST_CONTACT_SECONDS)
        return self._retry_for

    def read(self, reply: httpx.Response) -> Any:
        """Return a reply's JSON, or raise the `APIError` that it stands for."""
        if reply.is_success and (document := _json(reply)):
            return document
        raise self.refusal(reply)

    def refusal(self, reply: httpx.Response) -> APIError:
        """The error for a final reply that is not the expected one."""
        unexpected = (
            f"{self._shown_url} gave HTTP {reply.status_code}, not a reply of queue-service."
        )
        error = _error(reply) or {
            "message": f"{unexpected} Check the URL, or QS_URL.",
            "code": "unexpected_reply",
        }
        message = str(error["message"])
        if reply.status_code in (401, 403) and "QS_API_KEY" not in message:
            message += f" {'Check' if self.api_key else 'Set'} QS_API_KEY, or pass `api_key`."
        return api_error(reply.status_code, message, error.get("code", ""), error.get("param"))

    def give_up(self, reply: CallResult) -> QueueServiceError:
        """The error to raise once the retries have run out."""
        if isinstance(reply, httpx.Response):
            error = _error(reply)
            if error.get("code") == QUEUE_FULL:
                waited = f"It was still full after {self._retry_for:g} s (retry_for)."
                return api_error(reply.status_code, f"{error['message']} {waited}", QUEUE_FULL)
            if error.get("code") == RATE_LIMITED:
                seconds = _retry_after(reply)
                late = (
                    f"That is {seconds:,.0f} s, and ends after retry_for ({self._retry_for:g} s)."
                )
                return RateLimitError(f"{error['message']} {late}", retry_after=seconds)
            said = f": {error['message']}" if error else "."
            return UnavailableError(
                f"{self._shown_url} keeps returning HTTP {reply.status_code}{said}"
            )
        return UnavailableError(
            f"Can't reach {self._shown_url} ({str(reply) or type(reply).__name__}). "
            "Start it with `queue-service dev`, or set QS_URL to where it runs."
        )

    @property
    def _shown_url(self) -> str:
        return str(httpx.URL(self.url).copy_with(userinfo=b""))


def path_of(its_id: str, kind: str = "requests") -> str:
    # Escape dots too, so that an id of ".." can't become a path segment.
    return f"/v1/{kind}/" + (quote(its_id, safe="").replace(".", "%2E") or "%20")


def is_final(reply: httpx.Response) -> bool:
    """Whether the same call would get the same reply."""
    if reply.status_code == 429:
        return _error(reply).get("code") == BUDGET_SPENT
    return reply.status_code < 500 and reply.status_code != 408


def _json(reply: httpx.Response) -> dict[str, Any]:
    try:
        document = reply.json()
    except ValueError:
        return {}
    return document if isinstance(document, dict) else {}


def _error(reply: httpx.Response) -> dict[str, Any]:
    error = _json(reply).get("error")
    return error if isinstance(error, dict) and "message" in error else {}


def _retry_after(reply: CallResult) -> float:
    seconds = reply.headers.get("retry-after", "") if isinstance(reply, httpx.Response) else ""
    return float(seconds) if seconds.isdecimal() else 0


def _seconds_over_rate(reply: CallResult) -> float:
    """How long the tenant's rate will go on refusing the call. 0 after any other reply."""
    is_over = isinstance(reply, httpx.Response) and _error(reply).get("code") == RATE_LIMITED
    return _retry_after(reply) if is_over else 0


def _clean_url(url: str) -> str:
    """Also accept `host:port`, and a base URL that ends in /v1 as OpenAI's do."""
    url = url.strip().rstrip("/").removesuffix("/v1")
    url = url if "://" in url else f"http://{url}"
    try:
        parts = httpx.URL(url)
        if parts.scheme in ("http", "https") and parts.host and (parts.port or 0) < 2**16:
            return url
    except httpx.InvalidURL:
        pass
    raise QueueServiceError(f"The service's URL must look like {DEFAULT_URL}.")


def _clean_key(key: str) -> str:
    # Checked here, because httpx's error for an invalid character would quote the key.
    if (key := key.strip()).isascii() and key.isprintable():
        return key
    raise QueueServiceError("The API key has an invalid character. Check QS_API_KEY.")


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
