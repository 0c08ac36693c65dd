"""Submit one request, and hold the call until it ends. Work that nobody awaits is cancelled."""

import time
from contextlib import suppress
from typing import Any

from fastapi import Request
from starlette.requests import ClientDisconnect

from queue_service.api.http import sse
from queue_service.api.http.replies import OUTAGES
from queue_service.api.services import Services
from queue_service.base.event_loop import wait_for
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.status import END_STATES
from queue_service.telemetry.tracing import Family

MAX_CALL_SECONDS = 3600
"""The longest that a synchronous call waits."""
OUTAGE_REST_SECONDS = 0.5

_RECHECK_SECONDS = 60


async def submit_one(
    services: Services, tenant: str, document: Any, family: Family
) -> dict[str, Any]:
    """Return the status once Kafka has the request, or raise `RefusedError`."""
    if services.waiters.dismissed:
        raise _stopping()
    [outcome] = await services.submission.submit(tenant, [document], family=family)
    if isinstance(outcome, RefusedError):
        raise outcome
    return outcome


async def wait_for_end(
    services: Services, request: Request, tenant: str, request_id: str, *, cancel_if_left: bool
) -> dict[str, Any]:
    """The final status of a request that was just submitted. The call's body must have been read.

    It waits through outages. It raises `ClientDisconnect` if the caller hangs up, and
    `RefusedError` if the request is erased, the process stops or `MAX_CALL_SECONDS` pass.
    """
    try:
        return await sse.unless_left(request.receive, _final_status(services, tenant, request_id))
    except (ClientDisconnect, RefusedError):
        if cancel_if_left:
            await services.orphans.cancel(tenant, request_id)
        raise


def cut_short(services: Services, request_id: str) -> RefusedError:
    """The error for a wait that ended before its request did."""
    if services.waiters.dismissed:
        return _stopping()
    message = (
        f"{request_id} did not end in {MAX_CALL_SECONDS} seconds, the longest that a call waits. "
        "Submit such work to /v1/requests or /v1/batches."
    )
    return RefusedError("request_timeout", message, http_status=504)


def _stopping() -> RefusedError:
    return RefusedError("unavailable", "This API process is stopping. Try again.", http_status=503)


async def _final_status(services: Services, tenant: str, request_id: str) -> dict[str, Any]:
    until = time.monotonic() + MAX_CALL_SECONDS
    # The first read skips the barrier, which costs a call to Kafka and would say `pending`.
    status: dict[str, Any] | None
    read = services.lookup.in_ledger
    with services.waiters.watch(request_id) as ended:
        while True:
            ended.clear()
            status, rest = None, OUTAGE_REST_SECONDS
            with suppress(*OUTAGES):
                status, rest = await read(tenant, request_id), _RECHECK_SECONDS
            if status and status["status"] in END_STATES:
                return status
            if services.waiters.dismissed or (left := until - time.monotonic()) <= 0:
                raise cut_short(services, request_id)
            await wait_for(ended, min(rest, left))
            read = services.lookup.status
