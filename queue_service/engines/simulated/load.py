"""What the simulated server shows of its load, and how much it lets in."""

from dataclasses import asdict

from aiohttp import web
from aiohttp.typedefs import Handler

from queue_service.engines.protocol import Engine
from queue_service.protocol.bodies import BODIES
from queue_service.settings.engines import SimulatedServer


class Gate:
    def __init__(self, engine: Engine, settings: SimulatedServer) -> None:
        self._engine = engine
        self._settings = settings
        self._inside = 0

    def guard(self, app: web.Application) -> None:
        app.middlewares.append(self._limit)
        app.router.add_get("/load", self._load)
        if self._settings.metrics:
            app.router.add_get("/metrics", self._metrics)

    @web.middleware
    async def _limit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        limit, seconds = self._settings.max_requests, self._settings.retry_after
        if limit is None or request.path not in BODIES:
            return await handler(request)
        if self._inside >= limit:
            error = {"message": f"The server takes {limit} requests at once.", "code": 429}
            headers = {} if seconds is None else {"Retry-After": str(seconds)}
            return web.json_response({"error": error}, status=429, headers=headers)
        self._inside += 1
        try:
            return await handler(request)
        finally:
            self._inside -= 1

    async def _load(self, _: web.Request) -> web.Response:
        """For whoever measures. No replica reads it."""
        return web.json_response(asdict(await self._engine.load()))

    async def _metrics(self, _: web.Request) -> web.Response:
        load = await self._engine.load()
        figures = {
            "num_requests_running": load.running,
            "num_requests_waiting": load.waiting,
            "kv_cache_usage_perc": load.cache_usage,
            "num_preemptions_total": load.preemptions,
            "generation_tokens_total": load.progress,
        }
        lines = [f"vllm:{name} {value}\n" for name, value in figures.items() if value is not None]
        return web.Response(text="".join(lines))
