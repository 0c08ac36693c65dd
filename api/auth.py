"""Who is calling."""

from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from queue_service.api.keyring import Keyring
from queue_service.api.replies import outage_reply, refusal_reply
from queue_service.envelope import RefusedError
from queue_service.ledger.database import LedgerUnavailableError
from queue_service.ledger.keys import Caller
from queue_service.settings.service import DEFAULT_TENANT

OPEN_PATHS = frozenset({"/healthz", "/readyz", "/docs", "/openapi.json"})
"""Every other path needs a key, so a new route can't forget to ask for one."""

_ANYONE = Caller(DEFAULT_TENANT, admin=True)


class Gate:
    """Stands before the routes, so that nothing of a stranger's call is read but its headers."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._app
        if scope["type"] != "lifespan" and scope["path"] not in OPEN_PATHS:
            try:
                scope["auth"] = await _identify(scope["app"].state.keyring, Headers(scope=scope))
            except RefusedError as refusal:
                answer = refusal_reply(refusal)
            except LedgerUnavailableError as outage:
                answer = outage_reply(outage)
        await answer(scope, receive, send)


async def _identify(keyring: Keyring | None, headers: Headers) -> Caller:
    if keyring is None:  # `auth: none`
        return _ANYONE
    scheme, _, secret = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secret.strip():
        message = (
            "This call needs an API key, as `Authorization: Bearer KEY`; the SDK and the commands "
            "read QS_API_KEY. The operator makes one with `queue-service keys create`."
        )
        raise RefusedError("missing_api_key", message, http_status=401)
    if (caller := await keyring.find(secret.strip())) is None:
        message = "The API key is not one of this service's, or has been revoked."
        raise RefusedError("invalid_api_key", message, http_status=401)
    return caller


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
