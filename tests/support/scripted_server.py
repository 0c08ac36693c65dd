"""An OpenAI-compatible server whose replies a test scripts, and stream events for it to send."""

import asyncio
import json

from aiohttp import web

from tests.support.attempts import model, started

USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}
DONE = b"data: [DONE]\n\n"


class ScriptedServer:
    """Replies on each route as the test specifies, and records the requests."""

    def __init__(self):
        self.routes = {}
        self.requests = []
        self.bodies = []
        self.lists("theirs")
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)

    async def start(self):
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}/v1"

    async def stop(self):
        if self._runner.sites:
            await self._runner.cleanup()

    def lists(self, *names, **card):
        self.replies({"data": [{"id": name, **card} for name in names]}, path="/v1/models")

    def replies(self, document, status=200, headers=None, path="/v1/chat/completions"):
        async def reply(_):
            if isinstance(document, str):
                return web.Response(text=document, status=status, headers=headers)
            return web.json_response(document, status=status, headers=headers)

        self.routes[path] = reply

    def streams(self, pieces, then="end", path="/v1/chat/completions"):
        async def reply(request):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            for piece in pieces:
                await response.write(piece)
                await asyncio.sleep(0)
            if then == "cut":
                request.transport.close()
            while then == "ping":
                await response.write(b": ping\n\n")
                await asyncio.sleep(0.01)
            return response

        self.routes[path] = reply

    async def _handle(self, request):
        self.requests.append(request)
        if request.method == "POST":
            self.bodies.append(await request.json())
        if request.path not in self.routes:
            return web.json_response({"detail": "Not Found"}, status=404)
        return await self.routes[request.path](request)


def engine_on(server, weights=None, **options):
    """Start an `openai` engine that uses the server."""
    return started(model({"type": "openai", "base_url": server.url, **options}, weights=weights))


def event(document):
    return f"data: {json.dumps(document, ensure_ascii=False)}\n\n".encode()


def chunk(finish_reason=None, index=0, logprobs=None, **delta):
    choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
    return event({"id": "1", "created": 1, "model": "theirs", "choices": [choice]})


HELLO = [chunk(role="assistant", content="Hé"), chunk("stop", content="llo")]
END = [event({"choices": [], "usage": USAGE}), DONE]
