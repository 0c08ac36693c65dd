"""Build JSON replies, and turn every error into OpenAI's error format."""

from collections.abc import Mapping
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from queue_service.api.outage_log import OutageLog
from queue_service.base import wording
from queue_service.base.memory import MemoryBudgetError
from queue_service.kafka.errors import KafkaRefusedError, KafkaUnavailableError
from queue_service.ledger.db.database import LedgerRefusedError, LedgerUnavailableError
from queue_service.protocol.envelope import RefusedError
from queue_service.protocol.failures import BUDGET_SPENT, RATE_LIMITED, WORTH_WAITING

RETRY_AFTER = {"Retry-After": "1"}
OUTAGES = (KafkaUnavailableError, LedgerUnavailableError, MemoryBudgetError)

_OPENAI_TYPES = {BUDGET_SPENT: BUDGET_SPENT, RATE_LIMITED: "requests"}
_REFUSAL_HEADERS = {
    **dict.fromkeys(WORTH_WAITING, RETRY_AFTER),
    "unavailable": RETRY_AFTER,
    "too_many_streams": RETRY_AFTER,
    "missing_api_key": {"WWW-Authenticate": "Bearer"},
    "invalid_api_key": {"WWW-Authenticate": 'Bearer error="invalid_token"'},
    "invalid_token": {"WWW-Authenticate": 'Bearer error="invalid_token"'},
    "admin_required": {"WWW-Authenticate": 'Bearer error="insufficient_scope"'},
}

unavailable_log = OutageLog("answered 503")


def reply(document: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(document), status, headers, "application/json")


def error_document(error: RefusedError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.http_status < 500 else "server_error"
    kind = _OPENAI_TYPES.get(error.code, kind)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


def refusal_reply(error: RefusedError) -> Response:
    # Without x-should-retry, OpenAI's SDK would send a call that gets 409 three times.
    return _error(error, _REFUSAL_HEADERS.get(error.code, {"x-should-retry": "false"}))


def outage_reply(error: Exception) -> Response:
    return refusal_reply(outage_refusal(error))


def outage_refusal(error: Exception) -> RefusedError:
    """The 503 for an error in `OUTAGES`."""
    # Only the log gets the full cause, because it names hosts and roles.
    unavailable_log.warning(error)
    if isinstance(error, MemoryBudgetError):
        return RefusedError("unavailable", f"{error} Try again.", http_status=503)
    dependency = "Kafka" if isinstance(error, KafkaUnavailableError) else "Postgres"
    message = f"{dependency} is unavailable. Try again: an idempotency key makes that safe."
    if isinstance(error, LedgerRefusedError | KafkaRefusedError):
        message = f"{error.reason}. The service's log and `queue-service doctor` say more."
    return RefusedError("unavailable", message, http_status=503)


def handle_errors(app: FastAPI) -> None:
    @app.exception_handler(RefusedError)
    async def refused(_: Request, error: RefusedError) -> Response:
        return refusal_reply(error)

    @app.exception_handler(RequestValidationError)
    async def bad_parameter(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        name = wording.path(first["loc"][1:])
        message = first["msg"].removeprefix("Value error, ")
        message = f"{name}: {message}." if name else message
        return _error(RefusedError("invalid_request", message, param=name or None))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        asked = f"{request.method} {wording.quoted(request.scope['path'])}"
        message = f"{error.detail}: {asked}. /docs lists the routes."
        refusal = RefusedError("unknown_route", message, http_status=error.status_code)
        return _error(refusal, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def disconnected(*_: object) -> Response:
        return _error(RefusedError("invalid_request", "The client disconnected before the reply."))

    @app.exception_handler(KafkaUnavailableError)
    @app.exception_handler(LedgerUnavailableError)
    @app.exception_handler(MemoryBudgetError)
    async def unavailable(_: Request, error: Exception) -> Response:
        return outage_reply(error)

    @app.exception_handler(Exception)
    async def internal_error(*_: object) -> Response:
        message = "The service failed on this call. Its log has the cause."
        return _error(RefusedError("internal_error", message, http_status=500))


def _error(error: RefusedError, headers: Mapping[str, str] | None = None) -> Response:
    return reply(error_document(error), error.http_status, headers)
