"""A validated request, in the form that is written to the ledger."""

from dataclasses import dataclass
from datetime import datetime

from queue_service.protocol.envelope import RefusedError


# Not frozen, like the other per-request classes, because freezing triples the cost of creating one.
@dataclass(slots=True, kw_only=True)
class Request:
    """A request on its way to the ledger. `body` and `metadata` are JSON."""

    id: str
    tenant: str
    created_at: datetime
    fingerprint: bytes
    model: str | None = None
    base_model: str | None = None
    """If `model` is an adapter, the model whose queue the request joins."""
    url: str | None = None
    body: bytes | None = None
    custom_id: str | None = None
    priority: int = 0
    expires_in: float | None = None
    webhook: str | None = None
    metadata: bytes | None = None
    retry_of: str | None = None
    in_array: bool = False
    job: str | None = None
    """The name that the arrays of one job share."""
    source: str | None = None
    batch_id: str | None = None
    keeps_order: bool = False
    """Whether it must not be reordered for the sake of a prefix cache."""
    results_topic: str | None = None
    return_address: bytes | None = None
    """The key and headers for its record on `results_topic`."""
    is_background: bool = False
    trace: str | None = None
    """The `traceparent` of its spans."""
    account: str | None = None
    """Whom its usage is charged to. See `protocol.accounts`."""
    refusal: RefusedError | None = None
    """Set if the request is invalid, in which case it enters the ledger as `failed`."""
