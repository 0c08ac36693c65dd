"""The route that lists what admins have done."""

from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from queue_service.api.auth.callers import ADMIN_ONLY
from queue_service.api.http.schemas import KnownParameters
from queue_service.api.services import ServicesDep
from queue_service.ledger.auth import audit
from queue_service.protocol.admin import AuditEntry
from queue_service.protocol.envelope import Label
from queue_service.protocol.limits import MAX_PAGE_ITEMS

router = APIRouter(tags=["admin"], dependencies=[ADMIN_ONLY])


class AuditQuery(KnownParameters):
    """The query of `GET /v1/audit`."""

    tenant: Label | None = Field(None, description="Only actions on this tenant.")
    after: int | None = Field(None, ge=0, lt=2**63, description="The previous page's `last_id`.")
    limit: int = Field(100, ge=1, le=MAX_PAGE_ITEMS, description="The most entries in a page.")


class AuditPage(BaseModel):
    """A page of the audit list."""

    object: Literal["list"] = "list"
    data: list[AuditEntry]
    last_id: int | None
    has_more: bool


@router.get("/v1/audit")
async def list_audit(query: Annotated[AuditQuery, Query()], services: ServicesDep) -> AuditPage:
    """List admins' actions.

    Returns, newest first, each call on another tenant's work, each pause and resume by an admin,
    and each key that was created or revoked. Needs an admin key.
    """
    found = await audit.page(services.database, query.tenant, query.after, query.limit + 1)
    data = [AuditEntry(**asdict(entry)) for entry in found[: query.limit]]
    return AuditPage(
        data=data, last_id=data[-1].id if data else None, has_more=len(found) > len(data)
    )
