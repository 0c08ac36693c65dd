"""Keys, tenants and the audit list, as the API returns them."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from queue_service.protocol.status import Reply


class Key(Reply):
    """An API key's record."""

    id: str
    tenant: str
    admin: bool
    name: str | None
    hint: str = Field(description="The key's last characters.")
    created_at: datetime
    expires_at: datetime | None
    revoked_at: datetime | None


class NewKey(Key):
    """A key that has just been made."""

    key: str = Field(repr=False, description="The secret, which can't be read again.")


class AuditEntry(Reply):
    """One action of an admin."""

    id: int
    at: datetime
    key_id: str | None = Field(description="Null for `queue-service keys`, and with `auth: none`.")
    key_name: str | None
    action: str = Field(description="The method and the path, or the command.")
    tenant: str | None = Field(description="The tenant that was acted on. Null for all.")
    status: int | None = Field(description="The HTTP status. Null if the outcome is unknown.")
    details: dict[str, Any] = Field(description="What was selected, and what came of it.")


class BudgetState(Reply):
    """A tenant's budget in its current period."""

    unit: Literal["tokens", "cost"]
    amount: float
    spent: float
    left: float
    resets_at: datetime


class TenantState(Reply):
    """A tenant's backlog, limits and keys."""

    name: str
    queued: int
    running: int
    paused: bool = Field(description="Whether a pause holds all its work.")
    weight: float
    share: float | None = Field(
        description="Its part of all tokens in this hour and the last, from 0 to 1. For admins."
    )
    models: list[str] | None = Field(description="Null if it may use all.")
    rate: str | None
    budget: BudgetState | None
    keys: int = Field(description="How many of its keys work.")
