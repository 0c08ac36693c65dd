"""What a request asked for."""

from typing import Any

from fastapi import APIRouter, Response

from queue_service.api.auth import Tenant
from queue_service.api.lookup import ErasedError
from queue_service.api.replies import reply
from queue_service.api.services import Using
from queue_service.envelope import RefusedError
from queue_service.ledger import statuses

router = APIRouter(prefix="/v1/requests", tags=["requests"])


@router.get("/{request_id}/envelope", response_model=dict[str, Any])
async def get_envelope(request_id: str, services: Using, tenant: Tenant) -> Response:
    """What was asked, in the nested spelling. One that failed on arrival has no `body`."""
    if (await services.lookup.brief_status(tenant, request_id))["status"] == "pending":
        message = f"{request_id} is not in the ledger yet. Ask again once it is queued."
        raise RefusedError("request_pending", message, http_status=409)
    if (envelope := await statuses.envelope(services.database, tenant, request_id)) is None:
        raise ErasedError(request_id)
    return reply(envelope)
