"""The simulated engine behind vLLM's HTTP interface, for tests and benchmarks of its clients.

python -m queue_service.engines.simulated.server --port 9000 --args '{"slots": 64}'
"""

import argparse
import asyncio
import signal
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import asdict, replace
from typing import Any, TypeGuard

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from queue_service.base import strict_json
from queue_service.base.validation import describe
from queue_service.engines import parameters
from queue_service.engines.protocol import (
    Answer,
    Attempt,
    BadRequestError,
    Checkpoint,
    Delta,
    EngineDeadError,
    EngineError,
    Restart,
)
from queue_service.engines.resuming import is_resumable
from queue_service.engines.simulated import SimulatedEngine, vocabulary
from queue_service.engines.simulated.chunks import ChunkEncoder, without_checkpoint
from queue_service.protocol.bodies import BODIES, COMPLETIONS, RESPONSES, endpoint_of
from queue_service.protocol.body_fields import Object
from queue_service.settings.engines import SimulatedArgs

MAX_BODY_BYTES = 64 << 20
# OpenAI's and vLLM's default, which a client has to work around.
COMPLETION_MAX_TOKENS = 16
# Routers add the last two to every completion.
_IGNORED_FIELDS = (
    *("include_reasoning", "add_special_tokens"),
    *("no_stop_trim", "return_hidden_states"),
)


@asynccontextmanager
async def serve(
    args: SimulatedArgs, *, model: str = "simulated", port: int = 0, socket: str | None = None
) -> AsyncIterator[str]:
    """Serve on loopback or on a Unix socket. Yields the base URL, or the socket's path."""
    engine = SimulatedEngine(args)
    await engine.start()
    app = _Routes(engine, model, args).app()
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        if socket:
            await web.UnixSite(runner, socket, backlog=4096).start()
        else:
            await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()
        yield socket or f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await engine.stop()
        await runner.cleanup()


class _Routes:
    """The parts of vLLM's HTTP API that the engines use, and an optional concurrency limit."""

    def __init__(self, engine: SimulatedEngine, model: str, args: SimulatedArgs) -> None:
        self._engine = engine
        self._model = model
        self._context = args.longest_request
        self._settings = args.server
        self._in_flight = 0

    def app(self) -> web.Application:
        middlewares = [_reply_to_errors, self._limit]
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=middlewares)
        app.add_routes(web.post(url, self._run) for url in (*BODIES, "/score") if url != RESPONSES)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        app.router.add_get("/load", self._load)
        app.router.add_get("/totals", self._totals)
        if self._settings.metrics:
            app.router.add_get("/metrics", self._metrics)
        return app

    async def _run(self, request: web.Request) -> web.StreamResponse:
        body = await _read_object(request)
        with_ids = bool(body.pop("return_token_ids", None))
        attempt = _attempt(endpoint_of(request.path), body, self._model)
        if attempt.body["model"] != self._model:
            message = f"The model `{attempt.body['model']}` does not exist."
            return _json({"error": {"message": message, "code": "model_not_found"}}, 404)
        async with aclosing(self._engine.run(attempt)) as events:
            if attempt.body.get("stream"):
                return await _stream(request, ChunkEncoder(attempt, with_ids=with_ids), events)
            answers = [event.response async for event in events if isinstance(event, Answer)]
            return _json(without_checkpoint(attempt, answers[0]))

    async def _tokenize(self, request: web.Request) -> web.Response:
        tokens = vocabulary.encode(str((await _read_object(request)).get("prompt", "")))
        return _json({"count": len(tokens), "max_model_len": self._context, "tokens": tokens})

    async def _detokenize(self, request: web.Request) -> web.Response:
        tokens = (await _read_object(request)).get("tokens")
        if not _are_token_ids(tokens):
            raise BadRequestError("invalid_request", "`tokens` must be a list of token ids.")
        return _json({"prompt": vocabulary.decode(tokens)})

    async def _models(self, _: web.Request) -> web.Response:
        card = {"id": self._model, "object": "model", "created": 0, "owned_by": "vllm"}
        return _json({"object": "list", "data": [card | {"max_model_len": self._context}]})

    async def _health(self, _: web.Request) -> web.Response:
        await self._engine.load()
        return web.Response()

    @web.middleware
    async def _limit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        limit, seconds = self._settings.max_requests, self._settings.retry_after
        if limit is None or endpoint_of(request.path) not in BODIES:
            return await handler(request)
        if self._in_flight >= limit:
            error = {"message": f"The server takes {limit} requests at once.", "code": 429}
            headers = {} if seconds is None else {"Retry-After": str(seconds)}
            return web.json_response({"error": error}, status=429, headers=headers)
        self._in_flight += 1
        try:
            return await handler(request)
        finally:
            self._in_flight -= 1

    async def _load(self, _: web.Request) -> web.Response:
        """Report the load to benchmarks, even if /metrics is off. Replicas don't call this."""
        return web.json_response(asdict(await self._engine.load()))

    async def _totals(self, _: web.Request) -> web.Response:
        """Report the work done to benchmarks."""
        if totals := self._engine.totals:
            return web.json_response(asdict(totals))
        message = "Totals are kept only with `kv_tokens` or `batch_token_seconds`."
        return _json({"error": {"message": message, "code": 404}}, 404)

    async def _metrics(self, _: web.Request) -> web.Response:
        load = await self._engine.load()
        values = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            "kv_cache_usage_perc": load.cache_usage,
            "num_preemptions_total": load.preemptions,
            "generation_tokens_total": load.progress,
        }
        lines = [f"vllm:{name} {value}\n" for name, value in values.items() if value is not None]
        return web.Response(text="".join(lines))


@web.middleware
async def _reply_to_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except EngineError as error:
        document = _error(error)
        return _json(document, document["error"]["code"])


async def _read_object(request: web.Request) -> Object:
    with suppress(orjson.JSONDecodeError):
        if isinstance(body := orjson.loads(await request.read()), dict):
            return body
    raise BadRequestError("invalid_request", "The body is not a JSON object.")


def _attempt(url: str, body: Object, model: str) -> Attempt:
    tenant = str(body.pop("cache_salt", ""))
    for name in _IGNORED_FIELDS:
        body.pop(name, None)
    earlier_output = _split_earlier_output(body) if url == COMPLETIONS else ()
    try:
        BODIES[url].model_validate(body)
    except ValidationError as error:
        raise BadRequestError("invalid_request", describe(error.errors()[0], body)) from None
    body["model"] = body.get("model") or model
    if url == COMPLETIONS:
        requested = body.get("max_tokens")
        body["max_tokens"] = (COMPLETION_MAX_TOKENS if requested is None else requested) + len(
            earlier_output
        )
    attempt = Attempt(uuid.uuid4().hex, tenant, url, body)
    if not earlier_output:
        return attempt
    if not is_resumable(url, body) or parameters.stop_strings(body):
        message = "This server can continue its own output only with plain sampling and no `stop`."
        raise BadRequestError("unsupported_parameter", message)
    return replace(
        attempt, checkpoint=Checkpoint(vocabulary.decode_words(earlier_output), earlier_output)
    )


def _split_earlier_output(body: Object) -> tuple[int, ...]:
    """Remove and return any tokens of the model's own output that end a prompt of token ids."""
    tokens = body.get("prompt")
    if not _are_token_ids(tokens):
        return ()
    end = len(tokens)
    while end and vocabulary.is_word(tokens[end - 1]):
        end -= 1
    body["prompt"] = vocabulary.decode(tokens[:end])
    return tuple(tokens[end:])


def _are_token_ids(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(token) is int and token >= 0 for token in value)


async def _stream(
    request: web.Request, chunks: ChunkEncoder, events: AsyncGenerator[Restart | Delta | Answer]
) -> web.StreamResponse:
    # Wait for the first event, so that an early error gets its own HTTP status.
    event = await anext(events)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    with suppress(ConnectionError):
        await response.prepare(request)
        try:
            while not isinstance(event, Answer):
                if isinstance(event, Delta) and (some := chunks.encode_delta(event)):
                    await response.write(b"".join(map(_event, some)))
                event = await anext(events)
            last = chunks.encode_answer(event.response)
        except EngineError as error:
            last = [_error(error)]
        await response.write_eof(b"".join(map(_event, last)) + b"data: [DONE]\n\n")
    return response


def _error(error: EngineError) -> Object:
    statuses: dict[type, int] = {BadRequestError: 400, EngineDeadError: 503}
    return {"error": {"message": str(error), "code": statuses.get(type(error), 500)}}


def _event(document: Object) -> bytes:
    return b"data: " + orjson.dumps(document) + b"\n\n"


def _json(document: Object, status: int = 200) -> web.Response:
    body = strict_json.dumps(document)
    return web.Response(body=body, status=status, content_type="application/json")


async def _serve_until_signalled(options: argparse.Namespace) -> None:
    signalled = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    args = SimulatedArgs.model_validate_json(options.args)
    async with serve(args, model=options.model, port=options.port, socket=options.uds) as address:
        print(address, flush=True)
        await signalled.wait()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Serve the simulated engine. Prints its address.")
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1; by default a free one")
    parser.add_argument("--uds", help="a Unix socket to serve on instead")
    parser.add_argument("--model", default="simulated", help="the model's name")
    parser.add_argument("--args", default="{}", help="the simulated engine's args, as JSON")
    try:
        asyncio.run(_serve_until_signalled(parser.parse_args(argv)))
    except (ValidationError, EngineDeadError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
