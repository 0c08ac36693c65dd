"""The routes that pause and resume work."""

from fastapi import APIRouter, Request

from queue_service.api import admins
from queue_service.api.http.incoming import openapi_body, read_model
from queue_service.api.http.schemas import PauseBody, Pauses
from queue_service.api.reads.batches import find_batch
from queue_service.api.reads.models import known_targets
from queue_service.api.reads.tenants import check_tenant
from queue_service.api.services import Services, ServicesDep
from queue_service.base import wording
from queue_service.ledger.auth.keys import Caller
from queue_service.ledger.queue import pauses
from queue_service.ledger.queue.pauses import Scope
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.limits import MAX_PAUSES
from queue_service.protocol.pauses import Pause, Resumption
from queue_service.settings import Settings

router = APIRouter(prefix="/v1", tags=["pauses"])

_MOST_NAMED = 3


@router.post("/pause", openapi_extra=openapi_body(PauseBody))
async def pause(request: Request, services: ServicesDep) -> Pause:
    """Pause work.

    Matching requests are still accepted, but don't start. Running requests finish.
    """
    caller: Caller = request.auth
    scope = await _read_scope(request, services)
    await _check_names(scope, caller, services)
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
    scope = await _read_scope(request, services)
    lifted = await pauses.resume(services.database, scope, by_admin=caller.admin)
    others = await _visible(scope, caller, services)
    if not lifted and not any(_has_scope(other, scope) for other in others):
        await _check_names(scope, caller, services)
    return Resumption(lifted=lifted, still_paused=others, message=_outcome(lifted, others))


@router.get("/pauses")
async def list_pauses(request: Request, services: ServicesDep) -> Pauses:
    """List pauses.

    Returns the pauses that affect the key's tenant, oldest first. An admin key gets those of all
    tenants.
    """
    caller: Caller = request.auth
    scope = Scope("" if caller.admin else caller.tenant)
    return Pauses(data=await _visible(scope, caller, services))


async def _visible(scope: Scope, caller: Caller, services: Services) -> list[Pause]:
    """The pauses that overlap the scope, except on models that don't exist for the caller."""
    # A pause on an adapter's model holds the adapter's requests too, so it is shown.
    used = {target.model for target in known_targets(caller, services.settings).values()}
    hidden = set(services.settings.model_names) - used
    found = await pauses.overlapping(services.database, scope)
    return [each for each in found if each.model not in hidden or each.tenant]


async def _read_scope(request: Request, services: Services) -> Scope:
    """Return the work that the call names. An admin's call goes into the audit list."""
    caller: Caller = request.auth
    body = await read_model(request, PauseBody)
    if not caller.admin and body.tenant not in (None, caller.tenant):
        message = "Only an admin key can pause or resume the work of another tenant."
        raise RefusedError("admin_required", message, param="tenant", http_status=403)
    # A pause on all tenants is visible to all of them, so it must not name a batch.
    implied = "" if caller.admin and body.batch is None else caller.tenant
    model = _model(body.model, caller, services.settings) if body.model else ""
    scope = Scope(body.tenant or implied, model, body.source or "", body.batch or "")
    if caller.admin:
        asked = body.model_dump(exclude_defaults=True, exclude={"tenant"})
        await admins.record(request, scope.tenant or None, asked)
    return scope


def _model(name: str, caller: Caller, settings: Settings) -> str:
    known = known_targets(caller, settings)
    if (target := known.get(name)) and target.is_adapter:
        its_model = f"its model {target.model!r}" if target.model in known else "its model"
        message = f"model: {name!r} is an adapter, which is paused with {its_model}."
        raise RefusedError("invalid_request", message, param="model")
    return target.model if target else name


def _has_scope(pause: Pause, scope: Scope) -> bool:
    names = (pause.tenant, pause.model, pause.source, pause.batch)
    return tuple(name or "" for name in names) == scope


async def _check_names(scope: Scope, caller: Caller, services: Services) -> None:
    """Refuse unknown names: a misspelt one would silently pause nothing."""
    settings = services.settings
    models = {t.name for t in known_targets(caller, settings).values() if not t.is_adapter}
    _check("model", scope.model, models)
    # Another tenant's topic is treated as if it did not exist.
    sources = {source.topic for source in settings.sources if scope.tenant in ("", source.tenant)}
    _check("source", scope.source, sources | {settings.kafka.requests_topic})
    if scope.tenant:
        await check_tenant(scope.tenant, settings, services.database)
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
