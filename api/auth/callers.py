"""Identify the caller of each HTTP call, and the route dependencies that expose the result."""

import re
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from queue_service.api.auth.keyring import Keyring
from queue_service.api.http.replies import outage_reply, refusal_reply
from queue_service.base import wording
from queue_service.ledger.auth.keys import Caller, hashed
from queue_service.ledger.db.database import LedgerUnavailableError
from queue_service.protocol.envelope import RefusedError
from queue_service.settings.sources import DEFAULT_TENANT

OPEN_PATHS = frozenset({"/", "/healthz", "/readyz", "/metrics", "/docs", "/openapi.json"})
ASSETS = "/assets/"
"""Every other path needs an API key, so a new route is protected by default."""

_ANYONE = Caller(DEFAULT_TENANT, admin=True)
_EVENTS = re.compile(r"/v1/requests/[^/]+/events")


class AuthMiddleware:
    """Authenticates a call before routing, so an unauthenticated call's body is never read."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        handler = self._app
        if (
            scope["type"] != "lifespan"
            and scope["path"] not in OPEN_PATHS
            and not scope["path"].startswith(ASSETS)
            and not _has_token(scope)
        ):
            state, headers = scope["app"].state, Headers(scope=scope)
            try:
                if state.keyring is None and scope.get("method") not in ("GET", "HEAD"):
                    _check_origin(headers, state.allow_origins)
                scope["auth"] = await _identify(state.keyring, headers)
            except RefusedError as refusal:
                handler = refusal_reply(refusal)
            except LedgerUnavailableError as outage:
                handler = outage_reply(outage)
        await handler(scope, receive, send)


def _has_token(scope: Scope) -> bool:
    """Whether this is a call to the events route with a token, which that route verifies itself.

    No caller is set for such a call, so any other route would fail rather than serve it.
    """
    is_for_events = scope.get("method") == "GET" and _EVENTS.fullmatch(scope["path"])
    return bool(is_for_events) and "token" in QueryParams(scope["query_string"])


def _check_origin(headers: Headers, allowed: list[str]) -> None:
    """Refuse cross-origin writes under `auth: none`.

    A browser lets any page send a POST without a preflight, and no API key would stop it.
    """
    origin = headers.get("origin")
    if origin is None or origin.partition("://")[2] == headers.get("host"):
        return
    if {origin, "*"}.isdisjoint(allowed):
        message = f"The origin {wording.quoted(origin)} is not in the setting cors.allow_origins."
        raise RefusedError("origin_not_allowed", message, http_status=403)


def _secret(headers: Headers) -> str:
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "").strip()


async def _identify(keyring: Keyring | None, headers: Headers) -> Caller:
    if keyring is None:  # `auth: none`
        return _ANYONE
    if not (secret := _secret(headers)):
        message = (
            "This call needs an API key, as `Authorization: Bearer KEY`; the SDK and the commands "
            "read QS_API_KEY. The operator makes one with `queue-service keys create`."
        )
        raise RefusedError("missing_api_key", message, http_status=401)
    if (caller := await keyring.find(secret)) is None:
        raise unknown_key()
    return caller


def unknown_key() -> RefusedError:
    message = "The API key is unknown, has expired or has been revoked."
    return RefusedError("invalid_api_key", message, http_status=401)


def key_hash(request: Request) -> bytes:
    """The hash of the call's API key. It is empty with `auth: none`."""
    return hashed(_secret(request.headers)) if request.app.state.keyring else b""


def is_admin(request: Request) -> bool:
    """Whether a call to an open path carries an admin key.

    This reads only the cache, so unauthenticated callers can't cause Postgres queries.
    """
    keyring: Keyring | None = request.app.state.keyring
    caller = keyring.cached(key_hash(request)) if keyring else _ANYONE
    return caller is not None and caller.admin


async def _tenant(request: Request) -> str:
    caller: Caller = request.auth
    return caller.tenant


async def _require_admin(request: Request) -> None:
    caller: Caller = request.auth
    if not caller.admin:
        message = "This route needs an admin key: `queue-service keys create TENANT --admin`."
        raise RefusedError("admin_required", message, http_status=403)


Tenant = Annotated[str, Depends(_tenant)]
ADMIN_ONLY = Depends(_require_admin)
