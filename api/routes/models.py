"""The routes under /v1/models. Anthropic's clients share their paths, and get their own format."""

import hashlib

from fastapi import APIRouter, Request, Response

from queue_service.acceptance.rules import choose_model
from queue_service.api.anthropic import models as anthropic_models
from queue_service.api.anthropic.errors import is_anthropic
from queue_service.api.auth.callers import Tenant
from queue_service.api.http import schemas
from queue_service.api.http.replies import reply
from queue_service.api.services import ServicesDep
from queue_service.protocol.status import SIMULATED
from queue_service.settings import Settings
from queue_service.settings.models import Target

router = APIRouter(prefix="/v1/models", tags=["service"])


@router.get("", response_model=schemas.Models)
async def list_models(request: Request, services: ServicesDep, tenant: Tenant) -> Response:
    """List models.

    Returns the models, aliases and adapters that the key's tenant may use, in OpenAI's format. With
    the header `anthropic-version`, they are in Anthropic's.
    """
    settings = services.settings
    names = list(settings.targets_for(tenant))
    if is_anthropic(request.scope):
        return reply(anthropic_models.page(names))
    return reply(schemas.Models(data=[_model(n, tenant, settings) for n in names]).model_dump())


@router.get("/{name:path}", response_model=schemas.Model)
async def get_model(name: str, request: Request, services: ServicesDep, tenant: Tenant) -> Response:
    """Get a model.

    Returns one item of the list of models, or 404.
    """
    model = _model(name, tenant, services.settings)
    return reply(anthropic_models.info(name) if is_anthropic(request.scope) else model.model_dump())


def _model(name: str, tenant: str, settings: Settings) -> schemas.Model:
    target = choose_model(name, tenant, settings)
    is_default = name == target.name and target == settings.default_target(tenant)
    return schemas.Model(id=name, is_default=is_default, fingerprint=_fingerprint(target, settings))


def _fingerprint(target: Target, settings: Settings) -> str:
    pools = settings.pools(target.model)
    if all(pool.engine.type == "simulated" and not pool.revision for pool in pools):
        return SIMULATED
    weights = sorted({(pool.weights or "", pool.revision or "") for pool in pools})
    adapters = [str(p.adapters[target.name]) for p in pools if target.name in p.adapters]
    return hashlib.sha256(repr([*weights, *sorted(set(adapters))]).encode()).hexdigest()[:16]
