"""The routes under /v1/webhooks/secrets."""

from fastapi import APIRouter, Request, Response
from pydantic import ValidationError

from queue_service.api import schemas
from queue_service.api.auth import Tenant
from queue_service.api.replies import reply
from queue_service.api.services import Using
from queue_service.envelope import RefusedError, parse_json
from queue_service.ledger.webhook_secrets import rotate, webhook_secrets
from queue_service.validation import describe, locate

DEFAULT_GRACE_SECONDS = 24 * 3600
_MAX_BODY_BYTES = 4096
_ROTATION = {"schema": schemas.Rotation.model_json_schema(), "example": {"grace": 3600}}

router = APIRouter(prefix="/v1/webhooks/secrets", tags=["webhooks"])


@router.get("", response_model=schemas.Secrets)
async def get_webhook_secrets(services: Using, tenant: Tenant) -> Response:
    """The secrets that sign the caller's webhooks. Any one of them verifies a delivery."""
    found = await webhook_secrets(services.database, services.settings, [tenant])
    return _secrets_reply(found[tenant])


@router.post(
    "/rotate",
    response_model=schemas.Secrets,
    openapi_extra={"requestBody": {"content": {"application/json": _ROTATION}}},
)
async def rotate_webhook_secret(request: Request, services: Using, tenant: Tenant) -> Response:
    """Make a new secret, which comes first in the reply. The old ones sign too, for `grace`."""
    asked = _parse_rotation(await _read_body(request))
    if services.settings.tenant(tenant).webhook_secrets:
        message = (
            f"This tenant's secrets are listed in the setting tenants.{tenant}.webhook_secrets, "
            "so the operator rotates them there."
        )
        raise RefusedError("secrets_in_settings", message, http_status=409)
    grace = DEFAULT_GRACE_SECONDS if asked.grace is None else asked.grace
    return _secrets_reply(await rotate(services.database, tenant, grace))


def _secrets_reply(secrets: list[str]) -> Response:
    return reply({"data": secrets}, headers={"Cache-Control": "no-store"})


async def _read_body(request: Request) -> bytes:
    """Not left to the framework, which reads any size, and takes `curl -d` for a form."""
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > _MAX_BODY_BYTES:
            message = f"The body is over this route's limit of {_MAX_BODY_BYTES} bytes."
            raise RefusedError("request_too_large", message, http_status=413)
    return body


def _parse_rotation(body: bytes) -> schemas.Rotation:
    document = parse_json(body.strip() or b"{}")
    if not isinstance(document, dict):
        raise RefusedError("invalid_request", 'The body is a JSON object such as {"grace": 3600}.')
    try:
        return schemas.Rotation.model_validate(document)
    except ValidationError as error:
        fault = error.errors()[0]
        place = locate(fault, document) or None
        raise RefusedError("invalid_request", describe(fault, document), param=place) from None
