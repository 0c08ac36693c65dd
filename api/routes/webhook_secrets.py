"""The routes under /v1/webhooks/secrets."""

from fastapi import APIRouter, Request, Response

from queue_service.api.auth.callers import Tenant
from queue_service.api.http import schemas
from queue_service.api.http.incoming import openapi_body, read_model
from queue_service.api.http.replies import reply
from queue_service.api.services import ServicesDep
from queue_service.ledger.auth.webhook_secrets import rotate, webhook_secrets
from queue_service.protocol.envelope import RefusedError

DEFAULT_GRACE_SECONDS = 24 * 3600

router = APIRouter(prefix="/v1/webhooks/secrets", tags=["webhooks"])


@router.get("", response_model=schemas.Secrets)
async def get_webhook_secrets(services: ServicesDep, tenant: Tenant) -> Response:
    """List webhook secrets.

    Returns the secrets that sign the tenant's webhooks. Any one of them verifies a delivery.
    """
    found = await webhook_secrets(services.database, services.settings, [tenant])
    return _secrets_reply(found[tenant])


@router.post(
    "/rotate",
    response_model=schemas.Secrets,
    openapi_extra=openapi_body(schemas.Rotation, required=False),
)
async def rotate_webhook_secret(
    request: Request, services: ServicesDep, tenant: Tenant
) -> Response:
    """Rotate the webhook secret.

    Creates a new secret, which is first in the reply. The old secrets also keep signing for `grace`
    seconds.
    """
    asked = await read_model(request, schemas.Rotation)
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
