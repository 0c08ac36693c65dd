"""A queue for LLM inference: `submit(prompt)` now, and collect the answer when it is ready."""

from queue_service.protocol.admin import AuditEntry, Key, NewKey, TenantState
from queue_service.protocol.pauses import Pause, Resumption
from queue_service.protocol.selector import BulkResult, Skipped
from queue_service.protocol.status import Failure, Status
from queue_service.sdk.async_client import AsyncClient
from queue_service.sdk.client import Client, submit
from queue_service.sdk.errors import (
    APIError,
    AuthenticationError,
    BudgetSpentError,
    ConflictError,
    InvalidRequestError,
    InvalidWebhookError,
    NotFoundError,
    PermissionDeniedError,
    QueueFullError,
    QueueServiceError,
    RateLimitError,
    RequestFailedError,
    StreamResetError,
    UnavailableError,
    WaitTimeoutError,
)
from queue_service.sdk.handles import AsyncHandle, Handle
from queue_service.sdk.jobs.errors import JobError
from queue_service.sdk.jobs.summary import Estimate, JobSummary
from queue_service.sdk.output_types import TypedStatus
from queue_service.sdk.streaming import Event
from queue_service.sdk.table_jobs import AsyncTableJob, TableJob
from queue_service.sdk.webhooks import verify_webhook

__all__ = [
    "APIError",
    "AsyncClient",
    "AsyncHandle",
    "AsyncTableJob",
    "AuditEntry",
    "AuthenticationError",
    "BudgetSpentError",
    "BulkResult",
    "Client",
    "ConflictError",
    "Estimate",
    "Event",
    "Failure",
    "Handle",
    "InvalidRequestError",
    "InvalidWebhookError",
    "JobError",
    "JobSummary",
    "Key",
    "NewKey",
    "NotFoundError",
    "Pause",
    "PermissionDeniedError",
    "QueueFullError",
    "QueueServiceError",
    "RateLimitError",
    "RequestFailedError",
    "Resumption",
    "Skipped",
    "Status",
    "StreamResetError",
    "TableJob",
    "TenantState",
    "TypedStatus",
    "UnavailableError",
    "WaitTimeoutError",
    "submit",
    "verify_webhook",
]
