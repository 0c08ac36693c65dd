"""Let an admin act on another tenant's work with `tenant=`, and record what admins do."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from queue_service.api.http.replies import outage_reply, refusal_reply
from queue_service.api.reads.tenants import check_tenant
from queue_service.api.services import Services
from queue_service.base import wording
from queue_service.ledger.auth import audit
from queue_service.ledger.auth.keys import Caller
from queue_service.ledger.db.database import LedgerUnavailableError
from queue_service.protocol.envelope import RefusedError

_FILTER_BY_TENANT = ("/v1/usage", "/v1/keys", "/v1/audit")
"""These routes read `tenant` themselves."""
_OF_A_TENANT = re.compile(r"/v1/(requests|batches|messages/batches|files|responses)(?P<rest>/.+)?")
_MAX_PATH_CHARACTERS = 200


@dataclass(slots=True)
class Audited:
    """An action's entry in the audit list. Changes to it are stored along with the outcome."""

    id: int
    tenant: str | None
    details: dict[str, Any]


def takes_tenant(method: str, path: str) -> bool:
    """Whether a route takes `tenant=`. Those that create work, files or tokens don't."""
    match = _OF_A_TENANT.fullmatch(path)
    return bool(match and (match["rest"] or method == "GET")) and not path.endswith("/token")


async def record(request: Request, tenant: str | None, details: dict[str, Any]) -> Audited:
    """Add the call to the audit list. Do this before acting."""
    path = wording.printable(request.scope["path"][:_MAX_PATH_CHARACTERS])
    database, action = request.app.state.services.database, f"{request.method} {path}"
    entry_id = await audit.begin(database, request.auth.key_id, action, tenant, details)
    request.scope["audited"] = entry = Audited(entry_id, tenant, details)
    return entry


def add_details(request: Request, details: dict[str, Any]) -> None:
    """Add to the call's entry in the audit list, if it has one."""
    if entry := request.scope.get("audited"):
        entry.details |= details


async def act_for(request: Request, tenant: str, details: dict[str, Any]) -> None:
    """Make this the call's tenant. Another than the key's own needs an admin, and is recorded."""
    caller: Caller = request.auth
    if tenant == caller.tenant:
        return
    if not caller.admin:
        message = "Only an admin key can act on the work of another tenant."
        raise RefusedError("admin_required", message, param="tenant", http_status=403)
    if "audited" in request.scope:
        raise _given_twice()
    services: Services = request.app.state.services
    await check_tenant(tenant, services.settings, services.database)
    await record(request, tenant, details)
    request.scope["auth"] = replace(caller, tenant=tenant)


class AdminMiddleware:
    """Applies `tenant=` before routing, and stores the outcome of each recorded action."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if "auth" not in scope:
            return await self._app(scope, receive, send)

        async def send_after_recording(message: Message) -> None:
            if "status" in message and (entry := scope.get("audited")):
                database = scope["app"].state.services.database
                with suppress(LedgerUnavailableError):
                    await audit.finish(
                        database, entry.id, entry.tenant, message["status"], entry.details
                    )
            await send(message)

        handler = self._app
        if b"tenant" in scope["query_string"] and scope["path"] not in _FILTER_BY_TENANT:
            try:
                await _apply_query(Request(scope))
            except RefusedError as refusal:
                handler = refusal_reply(refusal)
            except LedgerUnavailableError as outage:
                handler = outage_reply(outage)
        return await handler(scope, receive, send_after_recording)


async def _apply_query(request: Request) -> None:
    """Take `tenant` out of the query, so that the route sees a call by that tenant."""
    names = set(request.query_params.getlist("tenant"))
    if len(names) > 1:
        raise _given_twice()
    if names - {request.auth.tenant} and not takes_tenant(request.method, request.scope["path"]):
        message = "This route takes no `tenant` in its query. It acts for the API key's tenant."
        raise RefusedError("invalid_request", message, param="tenant")
    rest = [pair for pair in request.query_params.multi_items() if pair[0] != "tenant"]
    for name in names:
        await act_for(request, name, _as_details(rest))
    request.scope["query_string"] = urlencode(rest).encode()


def _as_details(query: list[tuple[str, str]]) -> dict[str, Any]:
    """A parameter that is repeated, such as `status`, becomes a list."""
    values = defaultdict(list)
    for name, value in query:
        values[name].append(value)
    return {name: its if len(its) > 1 else its[0] for name, its in values.items()}


def _given_twice() -> RefusedError:
    message = "'tenant' is given twice, and takes one value."
    return RefusedError("invalid_request", message, param="tenant")
