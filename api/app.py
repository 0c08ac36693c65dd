"""Put the routes together, and serve them."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from importlib.metadata import version
from typing import Any

import structlog
import uvicorn
from fastapi import FastAPI

from queue_service.api import pause_routes, request_routes, schemas, secret_routes, service_routes
from queue_service.api.auth import OPEN_PATHS, Gate
from queue_service.api.keyring import open_keyring
from queue_service.api.replies import handle_errors
from queue_service.api.services import open_services
from queue_service.settings import Settings

log = structlog.get_logger()


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        first_time = self.openapi_schema is None
        document = super().openapi()
        if first_time:
            schema = schemas.submit_schema()
            document["components"]["schemas"] |= schema.pop("$defs")
            content = {"schema": schema, "example": {"prompt": "Why is the sky blue?"}}
            body = {"required": True, "content": {"application/json": content}}
            document["paths"][request_routes.router.prefix]["post"]["requestBody"] = body
            _describe_keys(document)
        return document


def _describe_keys(document: dict[str, Any]) -> None:
    origin = "From `queue-service keys create`. Ignored where the settings say `auth: none`."
    scheme = {"type": "http", "scheme": "bearer", "description": origin}
    document["components"]["securitySchemes"] = {"apiKey": scheme}
    for path in document["paths"].keys() - OPEN_PATHS:
        for operation in document["paths"][path].values():
            operation["security"] = [{"apiKey": []}]


def create_app(settings: Settings) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        keyring = nullcontext() if settings.auth == "none" else open_keyring(settings.postgres)
        async with keyring as app.state.keyring, open_services(settings) as app.state.services:
            yield

    app = _App(
        title="queue-service",
        version=version("queue-service"),
        lifespan=lifespan,
        redoc_url=None,
        swagger_ui_oauth2_redirect_url=None,
        responses={code: {"model": schemas.ErrorReply} for code in ("4XX", "5XX")},
    )
    app.include_router(request_routes.router)
    app.include_router(pause_routes.router)
    app.include_router(secret_routes.router)
    app.include_router(service_routes.router)
    app.add_middleware(Gate)
    handle_errors(app)
    return app


class Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self._app = create_app(settings)
        config = uvicorn.Config(
            self._app,
            log_level="warning",
            access_log=False,
            server_header=False,
            lifespan="on",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=10,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("the API is stopping")
        self._app.state.services.waiters.dismiss()
        await super().shutdown(sockets)
