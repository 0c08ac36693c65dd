"""A request that has been checked, as the ledger takes it in."""

from dataclasses import dataclass
from datetime import datetime

from queue_service.protocol.envelope import RefusedError


# Not frozen, like the other classes of which each request makes one: that trebles their cost.
@dataclass(slots=True, kw_only=True)
class Request:
    """A request on its way to the ledger. `body` and `metadata` are JSON."""

    id: str
    tenant: str
    created_at: datetime
    fingerprint: bytes
    model: str | None = None
    url: str | None = None
    body: bytes | None = None
    custom_id: str | None = None
    priority: int = 0
    expires_in: float | None = None
    webhook: str | None = None
    metadata: bytes | None = None
    retry_of: str | None = None
    in_array: bool = False
    source: str | None = None
    batch_id: str | None = None
    results_topic: str | None = None
    return_address: bytes | None = None
    """The key and headers for its record on `results_topic`."""
    is_background: bool = False
    trace: str | None = None
    """The `traceparent` that its spans hang from."""
    refusal: RefusedError | None = None
    """Set where the request has a fault of its own, and so enters the ledger as `failed`."""
