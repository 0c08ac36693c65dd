"""The routes under /v1/keys."""

from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import AfterValidator, BaseModel, Field

from queue_service.api import admins
from queue_service.api.auth.callers import ADMIN_ONLY
from queue_service.api.http.incoming import openapi_body, read_model
from queue_service.api.http.schemas import KnownParameters
from queue_service.api.services import ServicesDep
from queue_service.ledger.auth import keys
from queue_service.protocol.admin import Key, NewKey
from queue_service.protocol.body_fields import Strict
from queue_service.protocol.envelope import Label, RefusedError
from queue_service.settings.durations import Retention
from queue_service.settings.models import Name

router = APIRouter(prefix="/v1/keys", tags=["admin"], dependencies=[ADMIN_ONLY])


class KeyBody(Strict):
    """The key to create."""

    tenant: Name = Field(description="Its owner, which need not be in the settings.")
    admin: bool = Field(False, description="Let it act on every tenant, and create keys.")
    name: Annotated[str, AfterValidator(keys.check_name)] | None = Field(
        None, description="A note on what the key is for."
    )
    expires_in: Retention | None = Field(
        None, description="Seconds, or a duration such as `90d`. By default it never expires."
    )


class KeyQuery(KnownParameters):
    """The query of `GET /v1/keys`."""

    tenant: Label | None = Field(None, description="Only this tenant's keys.")


class Keys(BaseModel):
    """A list of keys."""

    object: Literal["list"] = "list"
    data: list[Key]


@router.post("", openapi_extra=openapi_body(KeyBody))
async def create_key(request: Request, response: Response, services: ServicesDep) -> NewKey:
    """Create an API key.

    Only its hash is stored, so the secret is in this reply alone. Needs an admin key.
    """
    asked = await read_model(request, KeyBody)
    options = asked.model_dump(exclude={"tenant"})
    entry = await admins.record(request, asked.tenant, options)
    try:
        secret, key = await keys.create(services.database, asked.tenant, **options)
    except keys.TooManyKeysError as error:
        raise RefusedError("too_many_keys", str(error), http_status=409) from None
    entry.details["id"] = key.id
    response.headers["Cache-Control"] = "no-store"
    return NewKey(key=secret, **asdict(key))


@router.get("")
async def list_keys(query: Annotated[KeyQuery, Query()], services: ServicesDep) -> Keys:
    """List API keys.

    Returns them oldest first, including revoked and expired ones. Needs an admin key.
    """
    found = await keys.listed(services.database, query.tenant)
    return Keys(data=[Key(**asdict(key)) for key in found])


@router.delete("/{key_id}")
async def revoke_key(key_id: str, request: Request, services: ServicesDep) -> Key:
    """Revoke an API key.

    Its requests belong to the tenant, and are not affected. Needs an admin key.
    """
    # Anything but an id may be a secret, which must reach neither the audit list nor the reply.
    if keys.is_id(key_id):
        entry = await admins.record(request, None, {})
        if key := await keys.revoke(services.database, key_id):
            entry.tenant = key.tenant
            return Key(**asdict(key))
    message = "There is no key with this id. GET /v1/keys lists the ids."
    raise RefusedError("key_not_found", message, http_status=404)
