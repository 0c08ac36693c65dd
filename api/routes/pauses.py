"""The routes that pause and resume work."""

from fastapi import APIRouter, Request

from queue_service.api.http.incoming import openapi_body, read_model
from queue_service.api.http.schemas import PauseBody, Pauses
from queue_service.api.reads.batches import find_batch
from queue_service.api.services import Services, ServicesDep
from queue_service.base import wording
from queue_service.ledger.auth.keys import Caller
from queue_service.ledger.queue import pauses
from queue_service.ledger.queue.pauses import Scope
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.limits import MAX_PAUSES
from queue_service.protocol.pauses import Pause, Resumption
from queue_service.settings.sources import DEFAULT_TENANT

router = APIRouter(prefix="/v1", tags=["pauses"])

_MOST_NAMED = 3


@router.post("/pause", openapi_extra=openapi_body(PauseBody))
async def pause(request: Request, services: ServicesDep) -> Pause:
    """Pause work.

    Matching requests are still accepted, but don't start. Running requests finish.
    """
    caller: Caller = request.auth
    scope = _scope(await read_model(request, PauseBody), caller)
    await _check_names(scope, services)
    try:
        return await pauses.pause(services.database, scope, by_admin=caller.admin)
    except pauses.TooManyPausesError:
        message = f"A tenant can have {MAX_PAUSES} pauses. Resume one, or use a wider pause."
        raise RefusedError("too_many_pauses", message, http_status=409) from None


@router.post("/resume", openapi_extra=openapi_body(PauseBody))
async def resume(request: Request, services: ServicesDep) -> Resumption:
    """Resume work.

    Removes the pause that was created with exactly these fields. The reply lists any other pauses
    that still hold the same work.
    """
    caller: Caller = request.auth
    scope = _scope(await read_model(request, PauseBody), caller)
    lifted = await pauses.resume(services.database, scope, by_admin=caller.admin)
    others = await pauses.overlapping(services.database, scope)
    if not lifted and not any(_has_scope(other, scope) for other in others):
        await _check_names(scope, services)
    return Resumption(lifted=lifted, still_paused=others, message=_outcome(lifted, others))


@router.get("/pauses")
async def list_pauses(request: Request, services: ServicesDep) -> Pauses:
    """List pauses.

    Returns the pauses that affect the key's tenant, oldest first. An admin key gets those of all
    tenants.
    """
    caller: Caller = request.auth
    scope = Scope("" if caller.admin else caller.tenant)
    return Pauses(data=await pauses.overlapping(services.database, scope))


def _scope(body: PauseBody, caller: Caller) -> Scope:
    if not caller.admin and body.tenant not in (None, caller.tenant):
        message = "Only an admin key can pause or resume the work of another tenant."
        raise RefusedError("admin_required", message, param="tenant", http_status=403)
    # A pause on all tenants is visible to all of them, so it must not name a batch.
    implied = "" if caller.admin and body.batch is None else caller.tenant
    return Scope(body.tenant or implied, body.model or "", body.source or "", body.batch or "")


def _has_scope(pause: Pause, scope: Scope) -> bool:
    names = (pause.tenant, pause.model, pause.source, pause.batch)
    return tuple(name or "" for name in names) == scope


async def _check_names(scope: Scope, services: Services) -> None:
    """Refuse unknown names: a misspelt one would silently pause nothing."""
    settings = services.settings
    _check("model", scope.model, set(settings.model_names))
    # Another tenant's topic is treated as if it did not exist.
    sources = {source.topic for source in settings.sources if scope.tenant in ("", source.tenant)}
    _check("source", scope.source, sources | {settings.kafka.requests_topic})
    named = {DEFAULT_TENANT, *settings.tenants, *(source.tenant for source in settings.sources)}
    if scope.tenant and scope.tenant not in named:
        _check("tenant", scope.tenant, named | await pauses.tenants(services.database))
    if scope.batch_id:
        await find_batch(services.database, scope.tenant, scope.batch_id)


def _check(kind: str, name: str, known: set[str]) -> None:
    if name and name not in known:
        message = wording.unknown(kind, name, known)
        raise RefusedError(f"{kind}_not_found", message, param=kind, http_status=404)


def _outcome(lifted: list[Pause], others: list[Pause]) -> str:
    done = f"Resumed {lifted[0].subject}." if lifted else "No pause was lifted."
    if not others:
        return done if lifted else f"{done} This work was not paused."
    named = [p.subject + (" (by an admin)" if p.by_admin else "") for p in others[:_MOST_NAMED]]
    more = [f"and {len(others) - len(named)} more"] if len(others) > len(named) else []
    return f"{done} Still paused: {'; '.join(named + more)}."
