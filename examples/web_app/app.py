"""A page that shows an answer as it is generated, and a backend that gets the result by webhook."""

import argparse
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import Body, FastAPI, HTTPException, Request
from fastapi.responses import FileResponse

from queue_service import AsyncClient, InvalidWebhookError, QueueServiceError, verify_webhook

MAX_RESULTS = 1000
MAX_WEBHOOK_BYTES = 1 << 20

results: dict[str, dict[str, Any]] = {}
"""The results that webhooks have delivered, by request id. A real app would use a database."""


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with AsyncClient() as app.state.queue:  # It reads QS_URL and QS_API_KEY.
        app.state.secret = await app.state.queue.webhook_secret()
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/ask")
async def ask(prompt: Annotated[str, Body(embed=True, min_length=1, max_length=4000)]) -> dict:
    """The page gets a URL that reads this one request, and never the API key."""
    try:
        handle = await app.state.queue.submit(
            prompt, max_tokens=200, expires_in=600, webhook=f"{app.state.url}/webhook"
        )
        return {"id": handle.id, "events_url": await handle.events_url(expires_in=900)}
    except QueueServiceError as error:
        raise HTTPException(502, str(error)) from None


@app.post("/webhook", status_code=204)
async def receive_webhook(request: Request) -> None:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_WEBHOOK_BYTES:
            raise HTTPException(413)
    try:
        status = verify_webhook(body, request.headers, app.state.secret)["data"]
    except InvalidWebhookError as error:
        raise HTTPException(400, str(error)) from None
    # An event can arrive twice. Storing it by request id makes that harmless.
    results[status["id"]] = {name: status[name] for name in ("status", "text", "usage")}
    if len(results) > MAX_RESULTS:
        del results[next(iter(results))]


@app.get("/results/{request_id}")
async def get_result(request_id: str) -> dict | None:
    """Null until the webhook has come."""
    return results.get(request_id)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8080, help="0 takes a free one")
    listener = socket.create_server(("127.0.0.1", parser.parse_args().port))
    app.state.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    print(f"Open {app.state.url}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
