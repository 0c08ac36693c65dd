"""Build the FastAPI application and serve it with uvicorn.

To add a route, write it in a module of `api/routes/`. If the module is new, add its router to
`ROUTERS` below. CONTRIBUTING.md has the details.
"""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import structlog
import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from queue_service.api import openapi
from queue_service.api.admins import AdminMiddleware
from queue_service.api.anthropic import message_batch_routes, message_routes
from queue_service.api.anthropic.errors import ErrorShapeMiddleware
from queue_service.api.auth.callers import AuthMiddleware
from queue_service.api.auth.keyring import open_keyring
from queue_service.api.dashboard import routes as dashboard_routes
from queue_service.api.http import schemas
from queue_service.api.http.back_pressure import BackPressureMiddleware
from queue_service.api.http.connections import StallTimeoutProtocol
from queue_service.api.http.rate_headers import RATE_HEADERS, RateHeadersMiddleware
from queue_service.api.http.replies import handle_errors
from queue_service.api.monitoring.http_metrics import HttpMetrics
from queue_service.api.openai import batch_routes, file_routes, response_routes, sync_routes
from queue_service.api.routes import (
    audit,
    bulk,
    health,
    keys,
    models,
    monitoring,
    pauses,
    requests,
    streams,
    tenants,
    usage,
    webhook_secrets,
)
from queue_service.api.services import open_services
from queue_service.api.streaming.streams import MAX_STREAMS
from queue_service.base import process
from queue_service.base.memory import MemoryBudgets
from queue_service.base.process import allow_open_files
from queue_service.settings.live import LiveSettings

ROUTERS = (
    # The service's own routes, in api/routes/.
    requests.router,
    bulk.router,
    streams.router,
    pauses.router,
    webhook_secrets.router,
    models.router,
    health.router,
    monitoring.router,
    usage.router,
    tenants.router,
    keys.router,
    audit.router,
    # OpenAI's routes, in api/openai/.
    file_routes.router,
    batch_routes.router,
    response_routes.router,
    sync_routes.router,
    # Anthropic's routes, in api/anthropic/.
    message_routes.router,
    message_batch_routes.router,
    # The dashboard and the API reference.
    dashboard_routes.router,
)

_OPEN_FILES = 65_536
_EXPOSED_HEADERS = (
    *("Location", "Retry-After", "WWW-Authenticate", "x-should-retry", "x-request-id"),
    *("Content-Disposition", "Content-Range", "ETag", "request-id", *RATE_HEADERS),
)

log = structlog.get_logger()


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Put CORS outermost: a preflight has no API key, and a page must be able to read a 500."""
        inner = ErrorShapeMiddleware(super().build_middleware_stack())
        stack: ASGIApp = self.state.http_metrics.wrap(inner)
        if not (origins := self.state.allow_origins):
            return stack
        return CORSMiddleware(
            stack,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network="*" not in origins,
            expose_headers=_EXPOSED_HEADERS,
        )

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            openapi.complete(super().openapi())
        return super().openapi()


def create_app(live: LiveSettings) -> FastAPI:
    settings, budgets = live.current, MemoryBudgets()

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        keys = nullcontext() if settings.auth == "none" else open_keyring(settings.postgres)
        async with keys as keyring, open_services(live, budgets, keyring) as services:
            app.state.keyring, app.state.services = keyring, services
            yield

    app = _App(
        title="queue-service",
        version=version("queue-service"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        responses={code: {"model": schemas.ErrorReply} for code in ("4XX", "5XX")},
    )
    app.state.allow_origins = settings.cors.allow_origins
    app.state.http_metrics = HttpMetrics()
    for router in ROUTERS:
        app.include_router(router)
    app.add_middleware(BackPressureMiddleware, budgets)
    app.add_middleware(RateHeadersMiddleware)
    app.add_middleware(AdminMiddleware)
    app.add_middleware(AuthMiddleware)
    handle_errors(app)
    return app


def _allow_many_connections() -> None:
    if (limit := allow_open_files(_OPEN_FILES)) < MAX_STREAMS:
        log.warning("the open-file limit caps connections; raise `ulimit -Hn`", limit=limit)


class Server(uvicorn.Server):
    """The uvicorn server. On shutdown it first ends long polls and event streams."""

    def __init__(self, live: LiveSettings) -> None:
        _allow_many_connections()
        self._app = create_app(live)
        config = uvicorn.Config(
            self._app,
            log_level="warning",
            access_log=False,
            server_header=False,
            lifespan="on",
            http=StallTimeoutProtocol,
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)
        process.tune_gc()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("the API is stopping")
        self._app.state.services.waiters.stop()
        self._app.state.services.poller.stop()
        await super().shutdown(sockets)
