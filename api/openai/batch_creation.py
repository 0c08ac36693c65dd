"""Create a batch, for every route that does."""

from dataclasses import replace

from fastapi import Request

from queue_service.acceptance.rules import check_webhook
from queue_service.api.http.incoming import sender_of
from queue_service.api.openai.batch_schemas import to_seconds
from queue_service.api.services import Services
from queue_service.base import wording
from queue_service.ledger.batches import batches
from queue_service.ledger.batches.batches import BatchReport, BatchSpec
from queue_service.ledger.files import files
from queue_service.protocol.envelope import RefusedError
from queue_service.telemetry import tracing
from queue_service.telemetry.tracing import Span


async def create_once(services: Services, spec: BatchSpec, request: Request) -> BatchReport:
    """Create the batch, or return the one that this idempotency key already created.

    The lookup comes first, because the input file may have been deleted since.
    """
    report = await batches.find(services.database, spec.tenant, spec.id)
    if report is None:
        about = tracing.base_attributes(spec.id, spec.tenant)
        span = Span.begin("accept", sender_of(request).trace_group.parent, about)
        report = await _create(
            services, replace(spec, trace=span.traceparent, key_id=request.auth.key_id)
        )
        span.end()
    if report.batch.fingerprint != spec.fingerprint:
        message = f"This idempotency key belongs to {spec.id}, which has another body."
        raise RefusedError("idempotency_conflict", message, http_status=409)
    return report


async def _create(services: Services, spec: BatchSpec) -> BatchReport:
    if refusal := services.limits.budget_refusal(spec.tenant):
        raise refusal
    check_webhook(spec.webhook, services.settings)
    await _check_file(services, spec.tenant, spec.input_file_id, "batch")
    if spec.only_file_id:
        await _check_file(services, spec.tenant, spec.only_file_id, "batch_output")
    try:
        return await batches.create(services.database, spec, to_seconds(spec.completion_window))
    except batches.TooManyBatchesError:
        message = f"A tenant can have {batches.MAX_OPEN_BATCHES:,} batches that have not ended."
        raise RefusedError("too_many_batches", message, http_status=429) from None


async def _check_file(services: Services, tenant: str, file_id: str, purpose: str) -> None:
    named = wording.quoted(file_id)
    if (file := await files.find(services.database, tenant, file_id)) is None:
        message = f"There is no file {named}. It may have expired, or been deleted."
        raise RefusedError("file_not_found", message, param="input_file_id", http_status=404)
    if file.purpose != purpose:
        message = f"The file {named} has the purpose {file.purpose!r}, and not {purpose!r}."
        raise RefusedError("invalid_request", message, param="input_file_id")
